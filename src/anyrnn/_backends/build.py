"""Puts together the runner of a captured cell: a backend, and around it what the cell needs beside."""

import functools
import importlib.util
from collections.abc import Callable

import torch

from anyrnn._backends.cpu import pointwise
from anyrnn._backends.cpu.runner import CpuRunner
from anyrnn._backends.hoisted import HoistedRunner
from anyrnn._backends.noisy import NoisyRunner, StepwiseRunner
from anyrnn._backends.runner import Runner
from anyrnn._backends.staged import StagedRunner
from anyrnn._backends.triton import ops as triton_ops
from anyrnn._backends.triton.runner import TritonRunner
from anyrnn._backends.verified import VerifiedRunner
from anyrnn._capture.capture import Capture
from anyrnn._compiler.ir import Kind, Node
from anyrnn._compiler.partition import Sweep
from anyrnn._errors import NotFusable, first_line

# A launch at every step costs about what so many ops do in the loop.
MIN_OPS_FOR_STEPWISE = 30


def kernels(capture: Capture) -> Runner | str:
    """Or why there are none."""
    if "kernels" not in capture.runners:
        try:
            capture.runners.setdefault("kernels", (_for_gpu if capture.signature.on_gpu else _for_cpu)(capture))
        except NotFusable as refusal:
            capture.runners["kernels"] = str(refusal)
    found: Runner | str = capture.runners["kernels"]
    return found


def _for_cpu(capture: Capture) -> Runner:
    return _build(
        capture, pointwise.SUPPORT.has_kernel, lambda first, second: CpuRunner(first, second, capture.signature)
    )


def _for_gpu(capture: Capture) -> Runner:
    device = capture.signature.inputs[0].device
    if why := why_no_triton(device):
        raise NotFusable(why)
    runner = _build(capture, triton_ops.SUPPORT.has_kernel, lambda first, second: TritonRunner(first, second, device))
    return VerifiedRunner(runner, staged(capture, False), capture)


@functools.cache
def why_no_triton(device: torch.device) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "GPU kernels need Triton, which is not installed (pip install triton)"
    try:
        from anyrnn._backends.triton import jit
    except Exception as error:
        return f"Triton cannot be imported ({first_line(error)})"
    return jit.why_not(device)


def staged(capture: Capture, with_kernels: bool) -> Runner:
    if (name := "staged with kernels" if with_kernels else "staged") not in capture.runners:
        device = capture.signature.inputs[0].device
        runner = _build(
            capture, lambda _: True, lambda first, second: StagedRunner(first, second, device, with_kernels)
        )
        capture.runners.setdefault(name, runner)
    found: Runner = capture.runners[name]
    return found


def loses_to_loop(capture: Capture) -> str | None:
    """Why the reference loop would be faster."""
    shared, forward = _shared_noise(capture), capture.program.forward
    if not shared:
        return None
    ops = sum(node.op not in ("view", "input") for node in forward.row_values())
    if ops >= MIN_OPS_FOR_STEPWISE and not isinstance(kernels(capture), str):
        return None
    return (
        f"the noise at {shared[0].source} is shared by all rows and new at each step, so each step needs a launch of "
        "its own; draw it once for the sequence, as a parametrization does inside parametrize.cached()"
    )


def _shared_noise(capture: Capture) -> list[Node]:
    return [draw.node for draw in capture.program.step.noise if draw.node.kind is Kind.SHARED]


def _build(capture: Capture, runs: Callable[[Node], bool], backend: Callable[[Sweep, Sweep], Runner]) -> Runner:
    program, device = capture.program, capture.signature.inputs[0].device
    step, forward, backward = program.step, program.forward, program.backward()
    if step.context or not all(runs(node) for sweep in (forward, backward) for node in sweep.before + sweep.after):
        hoist = program.hoister(runs)
        core = backend(hoist(forward).core, hoist(backward).core)
        runner: Runner = HoistedRunner(core, hoist, forward, backward, device)
    else:
        runner = backend(forward, backward)
    if step.noise:
        runner = NoisyRunner(runner, step.noise, device)
    return StepwiseRunner(runner) if _shared_noise(capture) else runner

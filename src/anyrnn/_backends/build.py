"""Puts together the runner of a captured cell: a backend, and around it what the cell needs beside."""

from collections.abc import Callable

from anyrnn._backends.cpu.pointwise import has_kernel
from anyrnn._backends.cpu.runner import CpuRunner
from anyrnn._backends.hoisted import HoistedRunner
from anyrnn._backends.noisy import NoisyRunner, StepwiseRunner
from anyrnn._backends.runner import Runner
from anyrnn._backends.staged import StagedRunner
from anyrnn._capture.capture import Capture
from anyrnn._compiler.ir import Kind, Node
from anyrnn._compiler.partition import Sweep
from anyrnn._errors import NotFusable


def kernels(capture: Capture) -> Runner | str:
    """Or why there are none."""
    if "cpu" not in capture.runners:
        try:
            if (device := capture.signature.inputs[0].device).type != "cpu":
                raise NotFusable(f"its tensors are on {device}, and there are kernels only for the CPU")
            runner = _build(capture, has_kernel, lambda *sweeps: CpuRunner(sweeps[0], sweeps[1], capture.signature))
            capture.runners.setdefault("cpu", runner)
        except NotFusable as refusal:
            capture.runners["cpu"] = str(refusal)
    found: Runner | str = capture.runners["cpu"]
    return found


def staged(capture: Capture) -> Runner:
    if "staged" not in capture.runners:
        device = capture.signature.inputs[0].device
        runner = _build(capture, lambda _: True, lambda forward, backward: StagedRunner(forward, backward, device))
        capture.runners.setdefault("staged", runner)
    found: Runner = capture.runners["staged"]
    return found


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
    return StepwiseRunner(runner) if any(draw.node.kind is Kind.SHARED for draw in step.noise) else runner

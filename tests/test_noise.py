"""Cells that draw random numbers: under one seed, every backend draws what a plain loop does."""

import copy

import gpu
import pytest
import torch
import torch.nn.functional as F
from cells import Elman
from families import loop
from family_cells import FAMILIES
from oracle import COMPILED, assert_close, random_flags, scan, tensors
from torch import nn
from torch.nn.utils import parametrize

import anyrnn

STEPS, ROWS = 12, 5


def outcome(run, cell, x):
    """With what is drawn next, which shows that backward has drawn nothing."""
    x = x.to(next(cell.parameters()).dtype).detach().requires_grad_()
    torch.manual_seed(1)
    results = tensors(run(cell, x))
    between = torch.rand(3)
    upstream = [torch.randn(leaf.shape).to(leaf.dtype) for leaf in results]
    return [*results, between, *torch.autograd.grad(results, [x, *cell.parameters()], upstream), torch.rand(3)]


def assert_same_draws(cell, x, ours, theirs):
    for left, right in zip(outcome(ours, cell, x), outcome(theirs, copy.deepcopy(cell).double(), x), strict=True):
        assert_close(left, right)


def scanning(backend, **options):
    return lambda cell, x: scan(cell, x, backend=backend, **options)


def gpu_loop(**options):
    """A GPU has a generator of its own, whose numbers depend on the dtype."""
    return lambda cell, x: gpu.scan(cell.float(), x.float(), None, backend="reference", **options)


@pytest.mark.parametrize("backend", COMPILED)
@pytest.mark.parametrize("name", ["dropout", "zoneout", "dropconnect"])
def test_family(name, backend):
    family = FAMILIES[name](STEPS, ROWS, 19)
    cell, x = family.cell, family.x
    on_gpu = backend == "triton" and gpu.DEVICE.type != "cpu"
    if not on_gpu:
        assert_same_draws(cell, x, lambda *args: scanning(backend)(*args)[0], lambda *args: loop(*args, None))
    for options in ({"reverse": True}, random_flags(STEPS, ROWS), {"reverse": True, **random_flags(STEPS, ROWS)}):
        theirs = gpu_loop(**options) if on_gpu else scanning("reference", **options)
        assert_same_draws(cell, x, scanning(backend, **options), theirs)


def narrow(z):
    return z.detach().float()


NOISES = {
    "normal": lambda z: z + torch.randn_like(narrow(z)) * 0.1 + narrow(z).clone().normal_(1, 2) * torch.rand(len(z), 1),
    "from tensors": lambda z: z * torch.bernoulli(narrow(z).sigmoid()) + torch.normal(narrow(z), narrow(z).abs()),
    "integers": lambda z: z.gather(1, torch.randint(19, z.shape)) + torch.multinomial(narrow(z).softmax(1), 1) / 19,
    "unused, and for all rows": lambda z: (torch.rand_like(narrow(z)), z * torch.rand(19) + torch.randn(()))[1],
    "not row first": lambda z: (
        F.dropout(z.t().contiguous()).t() + F.dropout(z[:, :, None].expand(-1, -1, 2).mT * 1)[:, 0]
    ),
    "whole channels": lambda z: (
        F.dropout1d(z[:, :, None].expand(-1, -1, 2), 0.3).sum(2) + F.alpha_dropout(z, 0.2, True)
    ),
}


@pytest.mark.parametrize("name", NOISES)
def test_kinds_of_noise(name):
    flags = random_flags(STEPS, ROWS)
    cell, x = Elman(3, 19, NOISES[name]), torch.randn(STEPS, ROWS, 3)
    assert_same_draws(cell, x, scanning("fused", **flags), scanning("reference", **flags))


@pytest.mark.parametrize(("name", "memory"), [("dropout", "60kB"), ("dropconnect", "400kB")])
def test_noise_is_drawn_again_under_a_budget(name, memory):
    family, flags = FAMILIES[name](100, ROWS, 19), random_flags(100, ROWS)
    assert_same_draws(family.cell, family.x, scanning("fused", memory=memory, **flags), scanning("reference", **flags))
    keys = torch.randint(7, (300,))

    def events(**options):
        return lambda cell, x: anyrnn.Stateful(cell, **options).step(x.flatten(0, 1)[:300], keys=keys)

    for budget in (None, "1MB" if name == "dropconnect" else "120kB"):
        assert_same_draws(family.cell, family.x, events(backend="fused", memory=budget), events(backend="reference"))


@pytest.mark.parametrize("memory", [None, "60kB"])
@pytest.mark.filterwarnings("ignore:anyrnn runs the backward")
def test_a_second_derivative_sees_the_same_noise(memory):
    family = FAMILIES["dropout"](50, ROWS, 19)

    def slope(**options):
        def run(cell, x):
            return torch.autograd.grad(anyrnn.scan(cell, x, **options)[0].square().sum(), x, create_graph=True)

        return run

    assert_same_draws(family.cell, family.x, slope(backend="fused", memory=memory), slope(backend="reference"))


def test_the_numbers_do_not_depend_on_the_strides_of_x():
    family = FAMILIES["dropout"](STEPS, ROWS, 19)
    assert_same_draws(family.cell, family.x.mT.contiguous().mT, scanning("fused"), scanning("reference"))


def test_auto_leaves_a_small_cell_with_new_weights_at_each_step_to_the_loop():
    family = FAMILIES["dropconnect"](STEPS, ROWS, 19)
    with pytest.warns(UserWarning, match=r"shared by all rows .*parametrize\.cached"):
        anyrnn.scan(family.cell, family.x, lengths=[1] + [STEPS] * (ROWS - 1))


def test_check_passes_and_eval_draws_nothing():
    family = FAMILIES["dropout"](STEPS, ROWS, 19)
    assert max(anyrnn.check(family.cell, family.x, backend="fused").values()) < 1e-5
    before = torch.get_rng_state()
    anyrnn.scan(family.cell.eval(), family.x, backend="fused")
    assert torch.equal(before, torch.get_rng_state())


def test_cached_parametrizations_give_one_mask_for_the_sequence():
    def cached(run):
        def inside(cell, x):
            with parametrize.cached():
                return run(cell, x)

        return inside

    cell, x = nn.GRUCell(3, 19), torch.randn(STEPS, ROWS, 3)
    parametrize.register_parametrization(cell, "weight_hh", nn.Dropout(0.5))

    def by_hand(cell, x):
        h = None
        return torch.stack([h := cell(x_t, h) for x_t in x])

    for options in ({"backend": "fused"}, {"backend": "fused", "memory": "10kB"}, {"backend": "reference"}):
        assert_same_draws(cell, x, cached(lambda *args, own=options: anyrnn.scan(*args, **own)[0]), cached(by_hand))

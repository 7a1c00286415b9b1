"""A fused scan under the rest of autograd and torch."""

import copy

import pytest
import torch
from cells import Elman, LayerNormLSTM, Nested, sequence
from oracle import COMPILED, assert_close, gradients, random_flags, row_by_row, scan, tensors
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import anyrnn

GAIN = torch.ones(5)

compiled = pytest.mark.parametrize("backend", COMPILED)
quietly = pytest.mark.filterwarnings("ignore:anyrnn")


def same_as_reference(compute, backend, cell=None):
    """`compute(run, cell, x)` gives tensors, where `run(x)` gives `y`."""
    cell, flags = cell or LayerNormLSTM(7, 19), random_flags(6, 4)
    x = torch.randn(6, 4, 7, requires_grad=True)
    found, expected = (
        compute(lambda x, name=name: scan(cell, x, backend=name, **flags)[0], cell, x)
        for name in (backend, "reference")
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert theirs.any()
        assert_close(ours, theirs, tolerance=1e-4)


def all_grads(loss, cell, x, **options):
    return torch.autograd.grad(loss, [x, *cell.parameters()], **options)


@compiled
@pytest.mark.filterwarnings("ignore:anyrnn runs the backward")
def test_second_derivatives(backend):
    def penalty(run, cell, x):
        (slope,) = torch.autograd.grad(run(x).square().sum(), x, create_graph=True)
        return all_grads(slope.square().sum(), cell, x)

    same_as_reference(penalty, backend)


@pytest.mark.filterwarnings("ignore:anyrnn runs the backward")
def test_second_derivatives_are_of_the_cell_as_it_was():
    def penalty(run, cell, x):
        cell.shape.negative_slope = 0.1
        y = run(x)
        cell.shape.negative_slope = 0.7
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return all_grads(slope.square().sum(), cell, x)

    same_as_reference(penalty, "fused", Elman(7, 5, nn.LeakyReLU()))


@pytest.mark.filterwarnings("ignore:anyrnn runs the backward")
def test_second_derivatives_through_a_closure_over_the_cell():
    def penalty(run, cell, x):
        (slope,) = torch.autograd.grad(run(x).sum(), x, create_graph=True)
        return all_grads(slope.square().sum(), cell, x)

    cell = Elman(7, 5)
    cell.shape = lambda z: z * cell.from_h.bias
    same_as_reference(penalty, "fused", cell)


@pytest.mark.filterwarnings("ignore:anyrnn runs the backward")
def test_second_derivatives_are_those_of_the_call_or_refused(monkeypatch):
    x = torch.randn(4, 2, 3, requires_grad=True)
    y, _ = anyrnn.scan(Elman(shape=lambda z: z * GAIN), x, backend="fused")

    def second():
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x, retain_graph=True)[0]

    expected = second()
    monkeypatch.setitem(globals(), "GAIN", torch.full([5], 3.0))
    assert_close(second(), expected)
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    with pytest.raises(RuntimeError, match="has changed since scan was called"):
        second()


@pytest.mark.filterwarnings("ignore:anyrnn runs the backward")
def test_second_derivatives_with_a_learned_start_and_a_chain_of_calls():
    cell, grads = Nested(7, 19), []
    x, starts = sequence(cell, 4, 3, 7), torch.rand(4, 3) < 0.3
    for backend in ("fused", "reference"):
        _, state = scan(cell, x, starts=starts, backend=backend)
        y, _ = scan(cell, x, state, starts=starts, backend=backend)
        first = torch.autograd.grad(y["read"].square().sum(), list(cell.parameters()), create_graph=True)
        grads.append(
            [*first, *torch.autograd.grad(sum(grad.square().sum() for grad in first), list(cell.parameters()))]
        )
    for ours, theirs in zip(*grads):
        assert_close(ours, theirs)


@pytest.mark.filterwarnings("ignore:anyrnn runs the backward")
def test_gradcheck_in_float64():
    cell, flags = nn.GRUCell(2, 3).double(), random_flags(3, 2) | {"detach": None, "lengths": [3, 2]}
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(3, 2, 2), (2, 3)]]
    assert torch.autograd.gradcheck(lambda x, h: anyrnn.scan(cell, x, h, **flags), inputs, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(lambda x, h: anyrnn.scan(cell, x, h, **flags), inputs)


def dual(run, cell, x):
    with forward_ad.dual_level():
        return [forward_ad.unpack_dual(run(forward_ad.make_dual(x, torch.ones_like(x)))).tangent]


class Tagged(torch.Tensor):
    pass


TRANSFORMS = {
    "grad": lambda run, cell, x: [torch.func.grad(lambda x: run(x).square().sum())(x)],
    "jvp": lambda run, cell, x: torch.func.jvp(run, (x,), (torch.ones_like(x),)),
    "jvp without grad": lambda run, cell, x: torch.no_grad()(torch.func.jvp)(run, (x,), (torch.ones_like(x),)),
    "vmap": lambda run, cell, x: [torch.func.vmap(run)(torch.stack([x, -x]))],
    "dual": dual,
    "subclass": lambda run, cell, x: [run(x.as_subclass(Tagged))],
    "batched grads": lambda run, cell, x: torch.autograd.grad(
        run(x), x, torch.linspace(-1, 1, 912).view(2, 6, 4, 19), is_grads_batched=True
    ),
}


@quietly
@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("cell_type", [LayerNormLSTM, nn.GRUCell])
def test_transforms_give_what_the_loop_gives(name, cell_type):
    same_as_reference(TRANSFORMS[name], "auto", cell_type(7, 19))


@quietly
def test_meta_device():
    y, (h, _) = anyrnn.scan(nn.LSTMCell(3, 5, device="meta"), torch.empty(4, 2, 3, device="meta"), lengths=[4, 1])
    assert (y.shape, h.shape, y.is_meta) == ((4, 2, 5), (2, 5), True)


@compiled
def test_backward_twice(backend):
    def twice(run, cell, x):
        y = run(x)
        return *all_grads(y.square().sum(), cell, x, retain_graph=True), *all_grads(y.cos().sum(), cell, x)

    same_as_reference(twice, backend)


@compiled
@pytest.mark.parametrize(
    "loss",
    [
        torch.sum,
        lambda y: y.sum(0).square().sum(),
        lambda y: (y.sum(2) * torch.arange(4)).sum(),
        lambda y: (y.permute(2, 1, 0).contiguous() * torch.arange(6)).sum(),
        lambda y: y.mul_(3).square().sum(),
        lambda y: nn.functional.embedding(torch.arange(6), y.flatten(1), sparse=False).square().sum(),
    ],
)
def test_upstream_gradients_of_any_layout(backend, loss):
    same_as_reference(lambda run, cell, x: all_grads(loss(run(x)), cell, x), backend)


@compiled
def test_saved_tensor_hooks_that_change_strides(backend):
    def spread(tensor):
        return torch.stack([tensor, tensor], -1)[..., 1]

    def hooked(run, cell, x):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, spread):
            y = run(x)
        return all_grads(y.square().sum(), cell, x)

    # Not with LayerNorm: torch's own backward of it misreads such strides.
    same_as_reference(hooked, backend, nn.LSTMCell(7, 19))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_first_call_inside_a_checkpoint(reentrant):
    def checkpointed(run, cell, x):
        x.grad = None
        checkpoint(run, x, use_reentrant=reentrant).square().sum().backward()
        return [x.grad]

    same_as_reference(checkpointed, "fused", nn.LSTMCell(7, 13 + reentrant))


@pytest.mark.parametrize("threads", [(1, 2), (2, 1), (3, 2)])
@pytest.mark.parametrize("lengths", [None, [31, 4, 31, 0, 17, 30, 31]])
@pytest.mark.parametrize("dropout", [0, 0.3])
def test_a_checkpoint_that_runs_again_on_other_threads(threads, lengths, dropout, thread_count):
    cell, x, upstream = Elman(3, 5, nn.Dropout(dropout)), torch.randn(31, 7, 3), torch.randn(31, 7, 5)

    def run(cell, x, backend):
        torch.manual_seed(1)
        return anyrnn.scan(cell, x, lengths=lengths, backend=backend)[0]

    thread_count(threads[0])
    y = checkpoint(run, cell, x, "fused", use_reentrant=False)
    thread_count(threads[1])
    found = [torch.autograd.grad(y, cell.parameters(), upstream, retain_graph=True) for _ in range(2)]
    exact = copy.deepcopy(cell).double()
    expected = torch.autograd.grad(run(exact, x.double(), "reference"), exact.parameters(), upstream.double())
    for ours, theirs in zip(tensors(found), 2 * expected, strict=True):
        assert_close(ours, theirs)


def test_under_torch_compile():
    def through_compile(run, cell, x):
        y = torch.compile(lambda x: run(x.sin()) * 2, backend="aot_eager")(x)
        return y, *all_grads(y.square().sum(), cell, x)

    same_as_reference(through_compile, "fused", nn.LSTMCell(7, 12))


@compiled
def test_an_unused_output_gives_no_gradient_and_no_nan(backend):
    class Reporting(Elman):
        def __init__(self):
            super().__init__()
            self.read = nn.Linear(5, 1)

        def forward(self, x, h):
            h = torch.relu(self.mix(x, h))
            return {"h": h, "root": h.sqrt(), "read": self.read(h)}, h

    cell, x = Reporting(), torch.randn(5, 3, 3)
    for loss in (lambda y, h: y["h"].sum(), lambda y, h: h.sum()):
        found, expected = (
            torch.autograd.grad(loss(*scan(cell, x, backend=name)), list(cell.parameters()), allow_unused=True)
            for name in (backend, "reference")
        )
        assert [grad is None for grad in found] == [False] * 4 + [True] * 2
        for ours, theirs in zip(found, expected):
            assert_close(ours, theirs)


class Penalised(torch.autograd.Function):
    """Its backward does not turn zeros into zeros."""

    @staticmethod
    def forward(ctx, z):
        ctx.save_for_backward(z)
        return z.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad / grad.norm(dim=1, keepdim=True) + 0.1 * ctx.saved_tensors[0]


class Branching(Elman):
    returns_output = True

    def forward(self, x, state):
        h, slow, slower = state
        new = torch.tanh(self.mix(x, h) + slower)
        return Penalised.apply(self.from_h(h)), (Penalised.apply(new), Penalised.apply(new + slow), slow * new.sin())


@compiled
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("used", [[0], [1], [2], [3], [0, 3], [0, 1, 2, 3]])
def test_a_branch_is_entered_only_at_steps_where_its_result_is_used(backend, reverse, used):
    cell, x, flags = Branching(), torch.randn(7, 9, 3), random_flags(7, 9) | {"reverse": reverse}
    state, upstream = [torch.randn(9, 5) for _ in range(3)], [torch.randn(7, 9, 5), *torch.randn(3, 9, 5)]
    cell.initial_state = lambda n: (cell.from_h.bias.new_zeros(n, 5),) * 3
    grads = []
    for module in (cell, copy.deepcopy(cell).double()):
        x_in, *state_in = (leaf.to(module.from_h.weight.dtype).requires_grad_() for leaf in (x, *state))
        if module is cell:
            results = tensors(scan(cell, x_in, tuple(state_in), backend=backend, **flags))
        else:
            zeros = tuple(map(torch.zeros_like, state_in))
            results = tensors(row_by_row(module, x_in, tuple(state_in), zeros, **flags))
        sources = [x_in, *state_in, *module.parameters()]
        grads.append(gradients([results[i] for i in used], [upstream[i] for i in used], sources))
    for ours, theirs in zip(*grads):
        assert_close(ours, theirs)


@compiled
def test_a_nan_that_the_loss_does_not_depend_on_stays_out_of_the_gradients(backend):
    cell, x, starts = nn.LSTMCell(7, 19), torch.randn(6, 4, 7), torch.zeros(6, 4, dtype=bool)
    x[1], starts[3] = torch.nan, True
    found, expected = (
        torch.autograd.grad(scan(cell, inputs, starts=flags, backend=backend)[1][0].sum(), list(cell.parameters()))
        for inputs, flags in ((x, starts), (x[3:], None))
    )
    for ours, theirs in zip(found, expected):
        assert_close(ours, theirs)


@compiled
def test_gradients_share_no_memory(backend):
    cell = nn.LSTMCell(7, 16)
    for _ in range(2):
        scan(cell, torch.ones(4, 2, 7), backend=backend)[0].sum().backward()
    assert len({weight.grad.untyped_storage().data_ptr() for weight in cell.parameters()}) == 4


@pytest.mark.filterwarnings("ignore:anyrnn runs the backward")
def test_writes_between_forward_and_backward():
    cell, x = nn.GRUCell(7, 19), torch.randn(6, 4, 7, requires_grad=True)
    flags = random_flags(6, 4)
    expected = all_grads(anyrnn.scan(cell, x, **flags)[0].sum(), cell, x)
    y, _ = anyrnn.scan(cell, x, **flags)
    for value in flags.values():
        value.fill_(1)
    for create_graph in (False, True):
        for ours, theirs in zip(all_grads(y.sum(), cell, x, retain_graph=True, create_graph=create_graph), expected):
            assert_close(ours, theirs)
    with torch.no_grad():
        x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()

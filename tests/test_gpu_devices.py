"""What differs once a cell is not on the CPU. Without a GPU, some run on a stand-in for the difference."""

import copy

import pytest
import torch
import torch.nn.functional as F
from cells import Elman
from gpu import DEVICE
from oracle import assert_close, compare, tensors
from torch import nn
from ways_in import DERIVATIVES, MAPS, Layer, Stock, example

import anyrnn
from anyrnn._watch import guard


class Weightless(nn.Module):
    def forward(self, x, h):
        return F.dropout(x + h, 0.3)


def test_trials_draw_nothing_where_the_cell_has_no_tensor():
    x, found = torch.randn(3, 2, 5, device=DEVICE), []
    for backend in ("auto", "reference"):
        torch.manual_seed(1)
        found.append(anyrnn.scan(Weightless(), x, x[0], backend=backend)[0])
    assert_close(*found)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Elman(shape=nn.Dropout(0.3)),
        lambda: Elman(shape=nn.Dropout(0.3, inplace=True)),
        lambda: anyrnn.cells.Zoneout(nn.GRUCell(3, 5), 0.3),
    ],
)
def test_check_draws_the_same_in_float64(make):
    assert max(anyrnn.check(make().to(DEVICE), torch.randn(3, 2, 3, device=DEVICE)).values()) < 1e-4


def test_tensors_that_a_cell_makes_or_keeps_on_the_host():
    class Hosted(Elman):
        def forward(self, x, h):
            z = self.mix(x, h) * torch.arange(5).to(x.device) / torch.tensor(5.0).sqrt()
            return torch.tanh(z[:, torch.arange(5) // 2] + z[torch.arange(len(z)), z.argmax(1), None] * self.gain)

    cell, x = Hosted(), torch.randn(2, 2, 3)
    cell.gain = torch.tensor(0.5)  # `to` leaves it where it is
    found = anyrnn.scan(copy.deepcopy(cell).to(DEVICE), x.to(DEVICE), backend="triton")[0]
    assert_close(found.cpu(), anyrnn.scan(cell.double(), x.double(), backend="reference")[0])


@pytest.mark.skipif(DEVICE.type == "cpu", reason="there is no other device")
def test_noise_from_the_host_is_left_to_the_loop():
    cell = Elman(shape=lambda z: z + torch.randn(z.shape).to(z.device)).to(DEVICE)
    with pytest.raises(anyrnn.NotFusable, match="draws on cpu"):
        anyrnn.scan(cell, torch.randn(2, 2, 3, device=DEVICE), backend="triton")


def test_a_made_up_index_fails_on_the_host_first(monkeypatch):
    class Last(Elman):
        def forward(self, x, h, context):
            return super().forward(x, h * h.gather(1, context - 1))

    failed_on_a_copy = []

    class Noting(guard._HostCheck):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            def noted(*given, **options):
                try:
                    return func(*given, **options)
                except RuntimeError:
                    failed_on_a_copy.append(given[0] is not args[0] and given[0].is_cpu)
                    raise

            noted.__name__ = func.__name__
            return super().__torch_function__(noted, types, args, kwargs)

    monkeypatch.setattr(guard, "_HostCheck", Noting)
    if DEVICE.type == "cpu":
        monkeypatch.setattr(guard, "devices_of", lambda _: [DEVICE] * 2)
        monkeypatch.setattr(guard, "is_on_gpu", lambda values: any(map(torch.is_tensor, values)))
    compare(Last(), torch.randn(2, 2, 3), context=torch.tensor([[1], [5]]), backend="triton")
    assert set(failed_on_a_copy) == {True}


def test_capture_keeps_its_backward_on_the_calling_thread():
    class Here(torch.autograd.Function):
        @staticmethod
        def forward(ctx, z):
            return z.clone()

        @staticmethod
        def backward(ctx, grad):
            in_engine = torch._C._current_graph_task_id() != -1
            assert not (in_engine and torch.autograd.is_multithreading_enabled())
            return grad

    cell, x = Elman(shape=Here.apply).to(DEVICE), torch.randn(2, 2, 3, device=DEVICE)
    assert anyrnn.explain(cell, x, backend="triton").backend == "triton"


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:anyrnn runs", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", DERIVATIVES | MAPS)
@pytest.mark.parametrize("kind", [Stock, Layer])
def test_torch_func_on_torchs_own_cells_and_layers(kind, name):
    (model, exact, x), transform = example(kind), (DERIVATIVES | MAPS)[name]
    found, expected = (
        tensors(transform(of, {key: weight.detach() for key, weight in of.named_parameters()}, given))
        for of, given in ((model.to(DEVICE), x.to(DEVICE)), (exact, x.double()))
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours.cpu(), theirs, floor=0.1)

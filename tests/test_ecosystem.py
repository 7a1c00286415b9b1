"""A model around each way into anyrnn, under torch's tools, against the same model as a float64 loop."""

import copy
import io

import pytest
import torch
from cells import Nested, sequence
from oracle import assert_close, tensors
from torch import func
from ways_in import (
    ALL,
    DERIVATIVES,
    MAPS,
    ROWS,
    STARTS,
    STATELESS,
    STEPS,
    WIDTH,
    Cell,
    Folding,
    Stock,
    _no_whole_tape_under_a_budget,  # noqa: F401
    each,
    example,
    loop,
)

import anyrnn

pytestmark = pytest.mark.filterwarnings("ignore:anyrnn runs", "ignore::DeprecationWarning")


def assert_trains_alike(model, exact, x, run=None, tolerance=1e-5, by_hand=None):
    y, expected = (model if run is None else run)(x), (by_hand or exact)(x.double())
    upstream = torch.randn(y.shape)
    ours = torch.autograd.grad(y, model.parameters(), upstream.to(y.dtype))
    theirs = torch.autograd.grad(expected, exact.parameters(), upstream.double())
    for found, wanted in zip((y, *ours), (expected, *theirs), strict=True):
        assert_close(found, wanted, tolerance=tolerance, floor=0.1)


@pytest.mark.parametrize("kind", ALL)
def test_compile(kind):
    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    (model, exact, x), graphs = example(kind), []
    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend)
    assert_trains_alike(model, exact, x, compiled)
    count = len(graphs)
    assert_trains_alike(model, exact, -x, compiled)
    assert count == len(graphs) and any("sin" in graph.code for graph in graphs)


def test_compile_is_not_set_off_by_new_lengths():
    cell, x = Cell(), torch.randn(STEPS, ROWS, WIDTH)
    torch.compiler.reset()
    # The outer frame is left alone, and those that it calls are compiled.
    run = torch.compiler.disable(lambda lengths: anyrnn.scan(cell, x, lengths=lengths)[0], recursive=False)
    compiled = torch.compile(lambda: [run([length] * ROWS) for length in range(STEPS)], backend="eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert all(torch.equal(y, run([length] * ROWS)) for length, y in enumerate(compiled()))


def test_compile_traces_no_method_of_stateful():
    def serve(rnn, x):
        with rnn.scratch():
            rnn(x[None], keys=["a", "b", "c"])
        y = rnn.step(x, keys=[4, 5, 4])
        rnn.set_state([6], rnn.state([4]))
        rnn.detach([4])
        rnn.forget([5])
        rnn.forget_idle(1e6)
        rnn.restore(rnn.snapshot())
        return y, rnn.keys(), rnn.state()

    graphs, rnn, x = [], anyrnn.Stateful(Cell(), history=2), torch.randn(ROWS, WIDTH)
    torch.compiler.reset()
    compiled, twin = torch.compile(serve, backend=lambda graph, _: graphs.append(graph) or graph), copy.deepcopy(rnn)
    for _ in range(2):
        assert all(map(torch.equal, compiled(rnn, x), serve(twin, x)))
    assert not [graph.code for graph in graphs]


@pytest.mark.parametrize("kind", ALL)
def test_autocast(kind):
    model, exact, x = example(kind)
    assert_trains_alike(model, exact, x, torch.autocast("cpu")(model), tolerance=0.05)
    assert_trains_alike(model, exact, x)


def assert_transforms_alike(transform, model, exact, x):
    found, expected = (
        torch.utils._pytree.tree_leaves(transform(of, each(torch.detach, dict(of.named_parameters())), given))
        for of, given in ((model, x), (exact, x.double()))
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, floor=0.1)


@pytest.mark.parametrize("name", DERIVATIVES)
@pytest.mark.parametrize("kind", ALL)
def test_derivatives_of_torch_func(kind, name):
    assert_transforms_alike(DERIVATIVES[name], *example(kind))


@pytest.mark.parametrize("name", MAPS)
@pytest.mark.parametrize("kind", [*STATELESS, Folding])
def test_vmap(kind, name):
    assert_transforms_alike(MAPS[name], *example(kind))


@pytest.mark.parametrize("name", [*MAPS, "jvp", "duals"])
def test_transforms_that_torchs_own_recurrent_ops_lack(name):
    assert_transforms_alike((MAPS | DERIVATIVES)[name], *example(Stock))


@pytest.mark.parametrize("options", [{}, {"history": 3}, {"history": None, "memory": "1MB"}])
def test_training_by_torch_func_leaves_the_table_that_backward_does(options, monkeypatch):
    monkeypatch.setattr("anyrnn._state.history.MIN_LOG_STEPS", 1)
    rnn = anyrnn.Stateful(Nested(3, 5), **options)
    twin = copy.deepcopy(rnn)
    for call in range(5):
        x, upstream = sequence(rnn.cell, 2, 2, 3), torch.randn(2, 2, 2)

        def loss(weights, rnn, x=x, upstream=upstream, call=call):
            return (func.functional_call(rnn, weights, (x,), {"keys": [call + 1, 0]})["read"] * upstream).sum()

        weights = dict(twin.named_parameters())
        expected = torch.autograd.grad(loss(weights, twin), list(weights.values()))
        list(map(assert_close, func.grad(loss)(each(torch.detach, weights), rnn).values(), expected))
    found, expected = (reloaded(of).snapshot()["tensors"] for of in (rnn, twin))
    assert found.keys() == expected.keys()
    for name in found.keys() - {"used_at"}:
        assert_close(found[name], expected[name], name)
    with torch.no_grad():
        list(map(assert_close, tensors(rnn(x, keys=[0, 9])), tensors(twin(x, keys=[0, 9]))))


def test_vmap_over_steps_that_store_nothing():
    rnn, x = anyrnn.Stateful(Cell(), history=None), torch.randn(STEPS, ROWS, WIDTH)
    rnn(x, starts=STARTS)
    exact, before = copy.deepcopy(rnn.cell).double(), rnn.state()
    y = func.vmap(lambda x: rnn.step(x, update=False))(x)
    h = loop(exact, x.double(), lengths=None)[1]
    assert_trains_alike(rnn, exact, x, lambda _: y, by_hand=lambda x: torch.stack([exact(row, h) for row in x]))
    for store in (lambda x: rnn.step(x, keys=[0, 8, 9]), lambda x: rnn.set_state([0, 8, 9], x) or x):
        with pytest.raises(RuntimeError, match=r"vmap.*update=False"):
            func.vmap(store)(x)
    assert torch.equal(rnn.state(), before)


def test_fold_of_nested_values_and_empty_chunks_under_torch_func():
    cell = Nested(3, 5)
    chunks = [
        {"x": each(lambda leaf: leaf[0], sequence(cell, 1, len(keys), 3)), "keys": list(keys)}
        for keys in ("", "abab", "", "cb")
    ]

    def run(gain):
        result = anyrnn.fold(cell, chunks, loss=lambda y, _: gain * y["read"].square())
        assert result.keys == ["a", "b", "c"]
        return result.loss, tensors(result[1:])

    gain = torch.tensor(2.0, requires_grad=True)
    (found, results), (loss, expected) = func.grad(run, has_aux=True)(gain), run(gain)
    for ours, theirs in zip([found, *results], [*torch.autograd.grad(loss, gain), *expected], strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize("kind", ALL)
def test_gradcheck_and_gradgradcheck_of_the_weights(kind):
    model, x = kind().double(), torch.randn(STEPS, ROWS, 2).double()
    weights = each(lambda weight: weight.detach().requires_grad_(), dict(model.named_parameters()))

    def run(*given):
        return func.functional_call(model, dict(zip(weights, given)), x)

    assert torch.autograd.gradcheck(run, list(weights.values()), fast_mode=True)
    assert torch.autograd.gradgradcheck(run, list(weights.values()), fast_mode=True)


def reloaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
@pytest.mark.parametrize("kind", ALL)
def test_a_copy_of_a_model_that_has_run_is_on_its_own(kind, duplicate):
    model, exact, x = example(kind)
    model(x).sum().backward()
    twin = duplicate(model)
    for weight in model.parameters():
        weight.data.zero_()
    assert_trains_alike(twin, exact, x)


@pytest.mark.parametrize("kind", ALL)
def test_to_after_a_call(kind):
    model, exact, x = example(kind)
    model(x)
    assert_trains_alike(model.to(torch.float64), exact, x.double(), tolerance=1e-6)
    assert_trains_alike(model.to(torch.float32), exact, x)
    assert_trains_alike(model.to(torch.bfloat16), exact, x.bfloat16(), tolerance=0.1)


@pytest.mark.parametrize("kind", ALL)
def test_built_and_run_on_the_meta_device_and_then_loaded(kind):
    weights, exact, x = example(kind)
    with torch.device("meta"):
        model = kind()
    y = model(x.to("meta"))
    y.sum().backward()
    assert y.is_meta and y.shape == exact(x.double()).shape
    assert all(weight.grad.shape == weight.shape for weight in model.parameters())
    model.to_empty(device="cpu").load_state_dict(weights.state_dict())
    assert_trains_alike(model, exact, x)


@pytest.mark.parametrize("kind", ALL)
def test_the_profiler_sees_the_kernels_node(kind):
    model, exact, x = example(kind)
    with torch.profiler.profile(record_shapes=True, profile_memory=True) as profile:
        assert_trains_alike(model, exact, x)
    assert {"_Scan", "_ScanBackward"} <= {event.name for event in profile.events()}

"""`vmap` and `grad` run on the kernels. The tests with the rest of torch have more models under them."""

import copy

import pytest
import torch
from cells import Elman
from models import MODELS, call_for
from oracle import assert_close, tensors
from torch import func, nn

import anyrnn

ON_KERNELS = [name for name in MODELS if name not in ("dropout", "staged", "memory", "a plain layer")]


def example(name, *mapped):
    model = MODELS[name]()
    x, flags = call_for(model, 5, 3)
    return model, copy.deepcopy(model).double(), torch.randn(*mapped, *x.shape), flags


def assert_all_close(found, expected):
    for ours, theirs in zip(tensors(found), tensors(expected), strict=True):
        assert_close(ours, theirs, floor=0.1)


@pytest.mark.parametrize("name", ON_KERNELS)
def test_vmap_over_inputs_is_more_rows(name, launches):
    model, exact, x, flags = example(name, 2, 4)
    y, h = func.vmap(func.vmap(lambda x: model(x, **flags), in_dims=3))(x.movedim(1, -1))
    assert set(launches) == {2 * 4 * 3}
    looped = [
        torch.stack(parts).unflatten(0, (2, 4))
        for parts in zip(*(exact(one, **flags) for one in x.double().flatten(0, 1)))
    ]
    upstream = [torch.randn_like(y), torch.randn_like(h)]
    grads = [
        torch.autograd.grad(
            results, list(of.parameters()), list(map(torch.Tensor.to, upstream, results)), materialize_grads=True
        )
        for results, of in (((y, h), model), (looped, exact))
    ]
    assert_all_close([y, h, grads[0]], [looped, grads[1]])


@pytest.mark.parametrize("name", ON_KERNELS)
def test_each_samples_own_gradient(name, launches):
    model, exact, x, flags = example(name, 4)

    def loss(weights, x, model=model):
        return sum(leaf.cos().sum() for leaf in func.functional_call(model, weights, x, flags))

    for _ in range(4):  # until the step is only replayed
        grads = func.vmap(func.grad(loss, (0, 1)), (None, 0))(dict(model.named_parameters()), x)
    assert launches
    for at, one in enumerate(x.double().requires_grad_()):
        weights = dict(exact.named_parameters())
        expected = torch.autograd.grad(loss(weights, one, exact), [*weights.values(), one], materialize_grads=True)
        assert_all_close([grad[at] for grad in tensors(grads)], expected)


def test_weights_that_a_closure_holds_and_that_are_mapped(launches):
    def run(weight, x, backend):
        return anyrnn.scan(lambda x, h: torch.tanh(x + h @ weight), x, x[0].cos(), lengths=[4, 2], backend=backend)[0]

    weights, x = torch.randn(3, 7, 7) / 2, torch.randn(3, 4, 2, 7)
    for transform in (
        lambda run: func.vmap(run)(weights, x),
        lambda run: func.vmap(func.jacrev(run), (None, 0))(weights[0], x),
        lambda run: func.grad(lambda weights: func.vmap(run)(weights, x).square().sum())(weights),
    ):
        assert_all_close(*(transform(lambda *args, of=of: run(*args, of)) for of in ("fused", "reference")))
    assert launches


@pytest.mark.parametrize(
    ("shape", "reason"), [(lambda z: z - z.mean(0), "mixes the rows"), (nn.Dropout(0.5), "draws random numbers")]
)
def test_what_more_rows_would_change_takes_the_loop(shape, reason):
    cell, x, found = Elman(shape=shape), torch.randn(3, 4, 2, 3), []
    with pytest.warns(UserWarning, match=reason):  # noqa: PT031
        for backend in ("auto", "reference"):
            torch.manual_seed(1)
            found.append(func.vmap(lambda x, of=backend: anyrnn.scan(cell, x, backend=of)[0], randomness="same")(x))
    assert_close(*found)


@pytest.mark.parametrize("how", ["create_graph", "memory", "func"])
def test_a_second_derivative_warns_once(how):
    cell, x = Elman(), torch.randn(40, 2, 3, requires_grad=True)

    def second(backend):
        def loss(x):
            return (
                anyrnn.scan(cell, x, backend=backend, memory=4000 if (how, backend) == ("memory", "auto") else None)[0]
                .square()
                .sum()
            )

        first = func.grad(loss)(x) if how == "func" else torch.autograd.grad(loss(x), x, create_graph=True)[0]
        return torch.autograd.grad(first.square().sum(), [x, *cell.parameters()])

    with pytest.warns(UserWarning, match="backward of Elman in the reference loop.*second derivative") as caught:
        found = [second("auto") for _ in range(2)]
    assert [warning.filename for warning in caught] == [__file__]
    assert_all_close(found[1], second("reference"))

"""The workloads with `starts` as `lax.scan` under `jit`."""

import jax
import jax.numpy as jnp
import numpy as np
import torch


def _gates(gates, c):
    i, f, g, o = jnp.split(gates, 4, axis=-1)
    return jax.nn.sigmoid(o), jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)


def _norm(x, weight, bias):
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * weight + bias


def _lstm(weights, x, h, c):
    w_x, w_h, b_x, b_h = weights
    o, c = _gates(x @ w_x.T + b_x + h @ w_h.T + b_h, c)
    return o * jnp.tanh(c), c


def _layer_norm_lstm(weights, x, h, c):
    w_x, w_h, *norms = weights
    o, c = _gates(_norm(x @ w_x.T, *norms[:2]) + _norm(h @ w_h.T, *norms[2:4]), c)
    return o * jnp.tanh(_norm(c, *norms[4:])), c


STEPS = {"episodes": _lstm, "custom": _layer_norm_lstm}


def contender(workload, case):
    """Returns JAX arrays, so that no conversion is timed."""
    step = STEPS[workload]
    tensors = [case.x, case.upstream, case.options["starts"], *case.cell.parameters()]
    x, upstream, starts, *weights = (jnp.asarray(tensor.detach().numpy()) for tensor in tensors)

    @jax.jit
    def train(x, weights, starts, upstream):
        def run(x, weights):
            def body(state, inputs):
                x_t, start = inputs
                h, c = step(weights, x_t, *(jnp.where(start[:, None], 0, leaf) for leaf in state))
                return (h, c), h

            return jax.lax.scan(body, (jnp.zeros_like(upstream[0]),) * 2, (x, starts))[1]

        y, pull_back = jax.vjp(run, x, weights)
        x_grad, weight_grads = pull_back(upstream)
        return y, x_grad, *weight_grads

    return lambda: jax.block_until_ready(train(x, weights, starts, upstream))


def to_torch(arrays):
    return [torch.from_numpy(np.array(array)) for array in arrays]

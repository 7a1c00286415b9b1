"""The fastest other ways to run the cells of state_cells.py.

Each takes a cell, its inputs `[T, B, ...]` and an upstream gradient, and gives a contender for inference and one for
training, or None. Their results are the output, then the gradients of the inputs and the weights.
"""

import inspect
import sys

import numpy as np
import torch
from packages import alone

# transformers would import these. The first needs CUDA, and the second would replace its own mLSTM.
sys.modules.update(torchaudio=None, xlstm=None)


def in_torch(run, cell, inputs, upstream):
    def train():
        y = run()
        return y, *torch.autograd.grad(y, [*inputs, *cell.parameters()], upstream)

    return torch.no_grad()(lambda: (run(),)), train


def chunked_delta(cell, inputs, upstream):
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    chunked = inspect.unwrap(torch_chunk_gated_delta_rule)  # or it would call fla's GPU kernel

    def run():
        y, _ = chunked(*(leaf.transpose(0, 1) for leaf in inputs))
        return y.transpose(0, 1) * cell.sizes[1] ** 0.5

    return in_torch(run, cell, inputs, upstream)


def chunked_gla(cell, inputs, upstream):
    chunked = alone("fla.ops.simple_gla.naive").naive_chunk_simple_gla

    def run():
        c, b, u, g = (leaf.transpose(0, 1) for leaf in inputs)
        c, b = (leaf[:, :, None].expand(-1, -1, cell.sizes[0], -1) for leaf in (c, b))
        return chunked(c, b, u, g, scale=1)[0].transpose(0, 1)

    return in_torch(run, cell, inputs, upstream)


def chunked_mlstm(cell, inputs, upstream):
    from transformers.models.xlstm import modeling_xlstm

    def run():
        given = (leaf.movedim(0, 2).contiguous() for leaf in inputs)
        return modeling_xlstm.mlstm_chunkwise_native_autograd(*given).movedim(2, 0)

    return in_torch(run, cell, inputs, upstream)


def onnx_delta(cell, inputs, upstream):
    import onnxruntime
    from onnx import TensorProto, helper

    names, heads = ["q", "k", "v", "g", "beta"], cell.sizes[0]
    feeds = {name: leaf.detach().transpose(0, 1).flatten(2).contiguous().numpy() for name, leaf in zip(names, inputs)}
    settings = {"domain": "com.microsoft", "q_num_heads": heads, "kv_num_heads": heads, "scale": 1.0}
    node = helper.make_node("LinearAttention", [*names[:3], "", *names[3:]], ["y", "s"], **settings)
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in of] for of in (names, "ys")]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(helper.make_graph([node], "delta", *ends), opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda: (session.run(["y"], feeds)[0].swapaxes(0, 1).reshape(upstream.shape),), None


def _in_jax(step, cell, inputs, upstream):
    import jax

    def to_jax(tree):
        return jax.tree.map(lambda leaf: jax.numpy.asarray(leaf.detach().numpy()), tree)

    x, weights, first, grad = to_jax((inputs, list(cell.parameters()), cell.initial_state(upstream.shape[1]), upstream))

    @jax.jit
    def run(x, weights):
        return jax.lax.scan(lambda state, x_t: step(*x_t, *weights, state), first, x)[1]

    @jax.jit
    def train(x, weights, grad):
        y, pull_back = jax.vjp(run, x, weights)
        return y, *jax.tree.leaves(pull_back(grad))

    return lambda: jax.block_until_ready((run(x, weights),)), lambda: jax.block_until_ready(train(x, weights, grad))


def jax_mamba(*given):
    import jax.numpy as jnp

    def step(u, dt, b, c, a, s):
        s = jnp.exp(dt[..., None] * a) * s + (dt * u)[..., None] * b[:, None]
        return s, (s * c[:, None]).sum(-1)

    return _in_jax(step, *given)


def jax_biquad(*given):
    def step(x, b, a, z):
        y = b[0] * x + z[0]
        return (b[1] * x - a[0] * y + z[1], b[2] * x - a[1] * y), y

    return _in_jax(step, *given)


def scipy_biquad(cell, inputs, upstream):
    from scipy.signal import lfilter

    b, a = cell.b.detach().numpy(), np.array([1, *cell.a.tolist()], np.float32)
    rows = inputs[0].detach()[..., 0].T.contiguous().numpy()
    return lambda: (lfilter(b, a, rows).T[..., None],), None

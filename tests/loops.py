"""Loops as people write them. Each takes `x` as `[T, B, H]`, `h` as `[B, H]` and `w` as `[H, H]`."""

import collections
import dataclasses
import itertools
import math

import numpy as np
import torch
import torch.nn.functional as F

FUSED, AS_WRITTEN = {}, {}


def fused(function):
    FUSED[function.__name__] = function
    return function


def as_written(reason):
    def register(function):
        AS_WRITTEN[function.__name__] = function, reason
        return function

    return register


def step(x, h, w):
    return torch.tanh(x + h @ w)


@fused
def by_range(x, h, w):
    ys = []
    for t in range(len(x)):
        h = torch.tanh(x[t] + h @ w)
        ys.append(h)
    return torch.stack(ys), h, t


@fused
def backwards_into_a_buffer(x, h, w):
    x = x.permute(1, 2, 0)
    out = torch.empty_like(x)
    for t in reversed(range(x.shape[-1])):
        h = out[..., t] = step(x[..., t], h, w)
    return out


@fused
def every_other_from_the_end(x, h, w):
    for t in range(-1, -len(x), -2):
        h = step(x[t], h, w)
    return h


@fused
def over_tensors(x, h, w):
    ys = []
    for t, (first, second) in enumerate(zip(x, x.flip(0).unbind()), 1):
        h = step(first * second, h, w) / t
        ys += [(h, first)]
    return ys, first, t


@fused
def over_split_chunks(x, h, w):
    ys = []
    for piece in x.transpose(0, 1).split(1, 1):
        h = step(piece.squeeze(1), h, w)
        ys.append(h[:, None])
    return torch.cat(ys, 1)


@fused
def counted_while(x, h, w):
    t = 0
    while t < len(x):
        h = step(x[t], h, w)
        t += 1
    return h, t


@fused
def while_the_list_is_short(x, h, w):
    ys = []
    while len(ys) < len(x) - 1:
        h = step(x[len(ys)], h, w)
        ys.append(h)
    return ys


@fused
def time_inside_layers(x, h, w):
    inputs, finals = x.unbind(), []
    for layer in range(2):
        state, outputs = h, []
        for t in range(len(inputs)):
            state = step(inputs[t], state, w.T if layer else w)
            outputs.append(state)
        inputs = outputs
        finals.append(state)
    return torch.stack(outputs), finals


@fused
def layers_inside_time(x, h, w):
    states = [h, h]
    for x_t in x:
        for layer in range(2):
            x_t = states[layer] = step(x_t, states[layer], w)
    return states


@fused
def row_by_row(x, h, w):
    out = torch.zeros_like(x).transpose(0, 1)
    for b in range(x.shape[1]):
        own = h[b]
        for t in range(len(x)):
            own = step(x[t, b], own, w)
            out[b][t] = own
    return out


def states(x, h, w):
    for x_t in x:
        h = step(x_t, h, w)
        yield h


@fused
def a_generator(x, h, w):
    return list(states(x, h, w))


@fused
def comprehensions(x, h, w):
    ys = [h := step(x_t, h, w) for x_t in x]
    return ys, h, sum(y.sin() for y in ys)


@fused
def break_on_the_index(x, h, w):
    for t in range(1000):
        if t == len(x):
            break
        h = step(x[t], h, w)
    return h, t


@fused
def break_on_the_data(x, h, w):
    count = torch.zeros(len(h))
    for t in range(len(x)):
        h, count = step(x[t], h, w), count + 1
        if (count > len(x) - 3).all():
            break
        later = h * 2
    return h, t, later


@fused
def neighbours_and_slices(x, h, w):
    ys, h = [], h[None]
    for t in range(1, len(x) - 2):
        h = step(x[t : t + 1] - x[t - 1] + x[t : t + 3].mean(0), h, w)
        ys.append(h)
    return torch.cat(ys)


@fused
def the_index_as_a_number(x, h, w):
    rates = np.linspace(0, 1, len(x))
    for t in range(len(x)):
        clock = torch.full((len(h), 1), t / 10) + torch.tensor(t) * 0.01
        h = step(x[t] * 0.9**t + math.sin(t) + clock, h, w) * float(t % 3) / 2 + rates[t]
    return h


@fused
def counters(x, h, w):
    now, scale, total = 0.3, 1.0, 0
    for t in range(len(x)):
        h = step(x[t] * scale + now, h, w)
        now += 0.1
        scale *= 0.95
        total += t
    return h, now, scale, total


@fused
def read_back_from_a_list(x, h, w):
    hs = [h, h / 2]
    for t in range(len(x)):
        hs.append(step(x[t], hs[-1], w) - hs[t] / 3)
    return hs


@fused
def read_back_from_a_buffer(x, h, w):
    out = x.new_zeros(len(h), len(x) + 2, h.shape[1])
    out[:, 1] = h
    for t in range(2, len(x) + 2):
        out[:, t] = step(x[t - 2], out[:, t - 1].clone(), w) + out[:, t - 2 : t].sum(1) / 4
        out[:, t, 0] += 1
    return out


@fused
def a_list_made_ahead(x, h, w):
    hs = [h] + [None] * len(x)
    for t in range(len(x)):
        hs[t + 1] = step(x[t], hs[t], w)
    return hs


@fused
def a_summed_loss(x, h, w):
    loss, total = 0, torch.zeros(())
    for t in range(len(x) - 1):
        h = step(x[t], h, w)
        loss = loss + F.mse_loss(h, x[t + 1])
        total += h.abs().mean()
    return loss, total


@dataclasses.dataclass
class Pair:
    h: torch.Tensor
    c: torch.Tensor


class Holder:
    h = None


@fused
def state_in_containers(x, h, w):
    table, pair, holder = {"h": h, "n": 0}, Pair(h, h), Holder()
    for x_t in x:
        table["h"] = step(x_t, table["h"], w)
        table["n"] += 1
        pair = Pair(pair.c * 0.5 + table["h"], pair.h)
        holder.h = pair.h if holder.h is None else holder.h * 0.5 + pair.h
    return table, pair.h, pair.c, holder.h


@fused
def delay_lines(x, h, w):
    line = collections.deque([h] * 4, maxlen=4)
    a = b = c = d = h
    for x_t in x:
        line.append(step(x_t, line[0], w))
        a, b, c, d = b, c, d, line[-1] + a / 2
    return list(line), a, b, c, d


@fused
def values_that_are_only_handed_on(x, h, w):
    before = earlier = None
    for x_t in x:
        earlier, before = before, h
        h = step(x_t, h, w)
    return earlier, before


@fused
def first_and_last_steps_differ(x, h, w):
    state = None
    for t in range(len(x)):
        state = x[t] if t == 0 else step(x[t], state, w)
        if t == len(x) - 1:
            state = state * h
    return state


@fused
def a_state_that_broadcasts_at_first(x, h, w):
    state = 0
    for x_t in x:
        state = state * 0.5 + x_t @ w
    return state


@fused
def burn_in(x, h, w):
    ys = []
    for t in range(len(x)):
        h = step(x[t], h, w)
        if t < 3:
            h = h.detach()
            continue
        ys.append(h)
    return ys


@fused
def noise(x, h, w):
    for x_t in x:
        h = F.dropout(step(x_t, h, w), 0.2) + 0.1 * torch.randn_like(h)
    return h, torch.rand(3)


@fused
def rows_in_the_middle_and_a_mask(x, h, w):
    rows, mask, state = len(h), (h > 0).float(), torch.stack([h, h])
    for x_t in x:
        state = (step(x_t, state, w) * mask).view(2, rows, -1).flip(0) + x.new_ones(x.shape[1], 1)
    return state


@fused
def in_place(x, h, w):
    total, ys = h.clone(), []
    alias = total
    for x_t in x:
        total += x_t @ w
        total[:, 0] = 0
        ys.append(total * 2)
    return alias, ys


@fused
def lengths_by_hand(x, h, w):
    lengths = torch.arange(len(h)) * 7 + 3
    for t in range(len(x)):
        h = torch.where((t < lengths)[:, None], step(x[t], h, w), h)
    return h


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return v.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad / (1 + ctx.saved_tensors[0].abs())


@fused
def a_custom_function(x, h, w):
    spike = Spike.apply
    for x_t in x:
        h = spike(x_t + h @ w)
    return h


@fused
def a_closure_that_keeps_the_state(x, h, w):
    def advance(t):
        nonlocal h
        h = step(x[t], h, w)

    for t in range(len(x)):
        advance(t)
    return h


@fused
def complex_numbers(x, h, w):
    z, turn = torch.complex(h, h), torch.polar(w[0].sigmoid(), w[1])
    for x_t in x:
        z = z * turn + x_t
    return z


@fused
def every_other_step_differs(x, h, w):
    ys = []
    for t in range(len(x)):
        h = step(x[t], h, w)
        if t % 2 == 0:
            ys.append(h)
            h = h.detach()
    return torch.stack(ys), h, t


@fused
def a_tensor_that_grows(x, h, w):
    ys, backwards = h[:, None], torch.empty(0)
    for x_t in x:
        h = step(x_t, ys[:, -1], w)
        ys = torch.cat((ys, h[:, None]), dim=1)
        backwards = torch.cat([h[None], backwards])
    return ys, backwards


@fused
def a_tuple_and_a_list_that_are_replaced(x, h, w):
    hs, ys = (h,), []
    for x_t in x:
        hs += (step(x_t, hs[-1], w),)
        ys = [hs[-1] * 2] + ys  # noqa: RUF005
    return hs, ys


@fused
def inserted_at_the_front(x, h, w):
    returns = [h]
    for t in reversed(range(len(x))):
        returns.insert(0, x[t] + returns[0] @ w)
    return torch.stack(returns)


@fused
def the_last_few_of_a_list(x, h, w):
    hs = [h]
    for t in itertools.count():
        if t == len(x):
            break
        hs.append(step(x.select(dim=0, index=t), sum(hs[-3:]) / 3, w))
    return hs


@fused
def views_taken_in_the_loop(x, h, w):
    x = x.transpose(0, 1)
    for t in range(x.shape[1]):
        h = step(x.transpose(0, 1)[t] + x.detach()[..., :1][:, t], h, w)
    return h


@fused
def a_first_item_that_needs_no_gradient(x, h, w):
    state, ys = torch.zeros_like(h), []
    for x_t in [torch.ones_like(h), *x]:
        state = torch.tanh(state / 2 + x_t)
        ys.append(state)
    return torch.stack(ys)


@fused
def the_first_state_is_written_to(x, h, w):
    first = v = h.clone()
    table = earliest = {"h": h}
    for x_t in x:
        v += x_t
        v = v / 2
        table["h"] = step(v, table["h"], w)
        table = {"h": table["h"] / 2}
    return first, v, earliest, table


@fused
def second_names_that_are_written_to_later(x, h, w):
    x, out, notes = x.clone(), torch.zeros_like(x), {"scale": 1}
    ys, same, inputs, views, befores, pairs = [], [], [], [], [], []
    for t in range(len(x)):
        befores.append(h)
        h = x[t] + h / 2
        out[t] = h
        ys.append(h)
        same.append(h[None])
        inputs.append(x[t])
        views.append(out[t])
        pairs.append(pair := [h * 2, notes])
    x.mul_(2), out.add_(1), ys[20].mul_(3), notes.update(scale=2), pair.append(1)
    return torch.stack(ys), torch.cat(same), inputs, views, torch.stack(befores), pairs


@fused
def what_a_step_reads_is_changed_before_backward(x, h, w):
    x, bias = x.clone(), torch.ones_like(w[0])
    for t in range(len(x)):
        h = step(x[t] + bias, h, w)
    x *= 2
    bias += 1
    return h


@fused
def a_clock_in_float64(x, h, w):
    ys = []
    for t in range(len(x)):
        h = step(x[t], h, w)
        ys.append(h.double() + (1.7e9 + t / 2))
    return torch.stack(ys) - 1.7e9


@as_written("every few steps")
def a_branch_on_square_numbers(x, h, w):
    for t in range(len(x)):
        h = step(x[t], h, w) if math.sqrt(t) % 1 else -h
    return h


@as_written("changes the items")
def returns_stored_in_the_transitions(x, h, w):
    transitions = [{"reward": reward} for reward in x]
    for transition in reversed(transitions):
        h = transition["return"] = transition["reward"] + h / 2
    return transitions


@as_written("second name")
def two_lists_that_swap(x, h, w):
    first = old = [h]
    new = [None]
    for x_t in x:
        new[0] = step(x_t, old[0], w)
        old, new = new, old
    return first, old, new


@as_written("has another name")
def a_result_and_a_slice_of_it(x, h, w):
    ys, parts = [], []
    for x_t in x:
        h = x_t + h / 2
        ys.append(h)
        parts.append(h[:, :2])
    ys[20].zero_()
    return parts


@as_written("NaN")
def padding_that_is_not_a_number(x, h, w):
    ys = []
    for x_t in torch.cat([x[:2], torch.full_like(x, math.nan)]):
        h = step(x_t, h, w)
        ys.append(h)
    return ys[1]


@as_written("reads all of a list")
def attention_over_the_past(x, h, w):
    hs = [h]
    for x_t in x:
        hs.append(step(x_t, sum(hs) / 9, w))
    return hs


@as_written("grows")
def a_growing_slice(x, h, w):
    for t in range(len(x)):
        h = step(x[: t + 1].mean(0), h, w)
    return h


@as_written("second name")
def one_tensor_appended_many_times(x, h, w):
    ys, h = [], h.clone()
    for x_t in x:
        h += x_t
        ys.append(h)
    return ys


@as_written("depend on the data|brings data")
def values_taken_to_python(x, h, w):
    sizes = []
    for x_t in x:
        h = step(x_t, h, w)
        sizes.append(round(h.norm().item(), 2))
    return h, sizes


@as_written("in Python")
def teacher_forcing(x, h, w):
    choose = np.random.default_rng(0)
    for x_t in x:
        h = step(x_t if choose.random() < 0.5 else h, h, w)
    return h, choose.random()


@as_written("caller runs between")
def a_generator_with_a_busy_caller(x, h, w):
    w = w.clone()
    with torch.no_grad():
        for y in states(x, h, w):  # noqa: B007
            w *= 0.9
    return y, w


@as_written("same way")
def a_branch_on_the_data(x, h, w):
    for x_t in x:
        h = step(x_t, h, w) if x_t[0, 0] > 0 else h / 2
    return h


@as_written("not made of tensors")
def a_carried_function(x, h, w):
    latest = lambda: h  # noqa: E731
    for x_t in x:
        latest = lambda new=step(x_t, latest(), w): new  # noqa: E731, B008
    return latest()


@as_written("other than by the step")
def the_whole_buffer_at_each_step(x, h, w):
    out = torch.zeros_like(x)
    for t in range(len(x)):
        out[t] = step(x[t], out.mean(0), w)
    return out

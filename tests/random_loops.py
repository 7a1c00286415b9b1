"""The source of a random loop, in the idioms that people use."""

HEADS = {
    "for t in range(T):": None,
    "for t in range(2, T - 1):": None,
    "for t in reversed(range(T)):": None,
    "for t in range(T - 1, 0, -1):": None,
    "for t, item in enumerate(x.unbind(AXIS)):": "item",
    "for item, t in zip(x.movedim(AXIS, 0), range(T)):": "item",
    "while (t := t + 1) < T:": None,
}
STATES = ["h", "box.h", "table['h']", "pair[1]"]
STEPS = [
    "torch.tanh({x} + {h} @ w)",
    "torch.lerp({h}, {x}, w[0].sigmoid())",
    "F.dropout({h}, 0.1) / 2 + {x}.sin() * 0.97**t",
    "torch.tanh({x} + {h} @ w) if t > 2 else {x} + {h}.detach()",
    "({h} * {x}.sigmoid() + at(x, t - 1) / (t + 1)).tanh()",
    "({h} - {h}.mean(0) + {x}).tanh()",
    "(older / 2 + {x} @ w).tanh() + 0 * {h}",
    "({h} * {x}).sin() + count / 50",
]
MORE = [
    "ys.append({h})",
    "ys += [({h} * 2, t)]",
    "out[INDEX] = {h}",
    "out[INDEX] += {h}.cos()",
    "loss = loss + {h}.square().mean()",
    "total += {h}",
    "count += 2",
    "older, old = old, {h}",
    "if t == STOP: break",
    "if t < 2: continue",
    "if ({h} > 99).any(): break",
    "box.last = {h}[:, :2]",
    "mine = {h} + 1",
    "grown = torch.cat([grown, {h}[None]])",
    "front.insert(0, {h})",
    "mine = {x}",
    "if t % 2: {h} = -{h}",
]
TEMPLATE = """
import types
import torch
import torch.nn.functional as F

def at(x, t):
    return x[{index}]

def run(x, h, w):
    T, x = len(x), x.movedim(0, {axis})
    box, table, pair = types.SimpleNamespace(h=h, last=None), {{"h": h}}, [None, h]
    ys, out, loss, total = [], torch.zeros_like(x), 0, torch.zeros_like(h)
    count, older, old, mine, t = 0, h, h, None, -1
    grown, front = h[None], []
    {head}
        {body}
    return h, box.h, box.last, table, pair, ys, out, loss, total, count, grown, front, {results}
"""


def random_source(choose):
    axis, head, state = choose.randrange(3), choose.choice(list(HEADS)), choose.choice(STATES)
    index = ["t", ":, t", "..., t"][axis]
    x = HEADS[head] or choose.choice([f"x[{index}]", "at(x, t)", f"x.select({axis}, t)"])
    body = [f"{state} = {step}" for step in choose.sample(STEPS, choose.randint(1, 2))]
    for line in choose.sample(MORE, choose.randint(1, 4)):
        body.insert(choose.randint(0, len(body)), line)
    text = "\n        ".join(body).format(x=x, h=state)
    results = ", ".join(choose.sample(["older", "old", "mine", "t"], 2))
    source = TEMPLATE.format(index=index, axis=axis, head=head, body=text, results=results)
    return (
        source.replace("STOP", "3" if "reversed" in head or ", -1)" in head else "T - 4")
        .replace("AXIS", str(axis))
        .replace("INDEX", index)
    )

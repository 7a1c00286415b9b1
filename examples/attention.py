"""A decoder that attends to two sources, trained on padded batches and then run as a beam search.

The task is made up. One source is a glossary, a list of (symbol, meaning) pairs that differs for every example.
The other is a message of symbols. The target is the meaning of each symbol of the message, and then an end mark.
"""

import argparse

import torch
from torch import nn
from tqdm import trange

import anyrnn

SYMBOLS, MEANINGS = "abcdefgh", "0123456789"
MARK = len(MEANINGS)  # begins and ends a target
GLOSSARY, MESSAGE = len(SYMBOLS), 10  # the longest
HIDDEN, BATCH, BEAMS = 48, 64, 3


def make_examples(n):
    """Sources as (tokens, lengths), and targets. Each has its own lengths, in no order."""
    entries, words = torch.randint(2, GLOSSARY + 1, (n,)), torch.randint(1, MESSAGE + 1, (n,))
    symbols, meanings = torch.rand(n, GLOSSARY).argsort(1), torch.randint(len(MEANINGS), (n, GLOSSARY))
    chosen = (torch.rand(n, MESSAGE) * entries[:, None]).long()
    glossary = torch.stack([symbols, len(SYMBOLS) + meanings], 2)
    target = nn.functional.pad(meanings.gather(1, chosen), (0, 1)).masked_fill(~within(words, MESSAGE + 1), MARK)
    return (glossary, entries), (symbols.gather(1, chosen)[..., None], words), target, words + 1


def within(lengths, width):
    return torch.arange(width) < lengths[:, None]


class Encoder(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embedding = nn.Embedding(len(SYMBOLS) + len(MEANINGS), HIDDEN)
        self.places = nn.Parameter(torch.randn(width, HIDDEN))
        self.cell, self.key = nn.GRUCell(HIDDEN, HIDDEN), nn.Linear(HIDDEN, HIDDEN, bias=False)

    def forward(self, tokens, lengths):
        x = self.embedding(tokens[:, : lengths.max()]).sum(2)  # each batch has its own length
        # Read from its own end, each position knows whether it is the last.
        y, _ = anyrnn.scan(self.cell, x, lengths=lengths, reverse=True, batch_first=True)
        return {"keys": self.key(x + self.places[: x.shape[1]]), "values": x + y, "mask": within(lengths, x.shape[1])}


def attend(query, source):
    scores = torch.bmm(source["keys"], query[:, :, None])[:, :, 0] / HIDDEN**0.5
    weights = scores.masked_fill(~source["mask"], -torch.inf).softmax(1)
    return torch.bmm(weights[:, None], source["values"])[:, 0]


class Decoder(nn.Module):
    """Reads from the message, and looks up what it read in the glossary."""

    def __init__(self):
        super().__init__()
        self.embedding, self.cell = nn.Embedding(MARK + 1, HIDDEN), nn.GRUCell(2 * HIDDEN, HIDDEN)
        self.ask_message, self.ask_glossary = nn.Linear(HIDDEN, HIDDEN), nn.Linear(HIDDEN, HIDDEN)
        self.predict = nn.Linear(2 * HIDDEN, MARK + 1)

    def initial_state(self, n):
        return torch.zeros(n, HIDDEN), torch.zeros(n, HIDDEN)

    def forward(self, previous, state, context):
        h, word = state
        h = self.cell(torch.cat([self.embedding(previous), word], 1), h)
        word = attend(self.ask_message(h), context["message"])
        entry = attend(self.ask_glossary(word), context["glossary"])
        return self.predict(torch.cat([h, entry], 1)), (h, word)


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.glossary, self.message, self.decoder = Encoder(GLOSSARY), Encoder(MESSAGE), Decoder()

    def encode(self, glossary, message):
        return {"glossary": self.glossary(*glossary), "message": self.message(*message)}

    def forward(self, glossary, message, target, lengths):
        previous = nn.functional.pad(target[:, :-1], (1, 0), value=MARK)
        context = self.encode(glossary, message)
        return anyrnn.scan(self.decoder, previous, lengths=lengths, context=context, batch_first=True)[0]


def train(model, updates):
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.05, updates)
    for _ in (progress := trange(updates, desc="training")):
        glossary, message, target, lengths = make_examples(BATCH)
        real = within(lengths, MESSAGE + 1)
        loss = nn.functional.cross_entropy(model(glossary, message, target, lengths)[real], target[real])
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)


class Search(nn.Module):
    """A step of beam search. The beams lie inside the row, and its output is each one's token, parent and end."""

    def __init__(self, decoder):
        super().__init__()
        self.decoder = decoder

    def initial_state(self, n):
        one_alive = torch.where(torch.arange(BEAMS) == 0, 0.0, -torch.inf).expand(n, -1)
        return torch.zeros(n, BEAMS, HIDDEN), torch.zeros(n, BEAMS, HIDDEN), one_alive

    def forward(self, x, state, context):
        (token, _, ended), (*own, score) = x, state
        sources = {
            name: {key: part.repeat_interleave(BEAMS, 0) for key, part in source.items()}
            for name, source in context.items()
        }
        logits, own = self.decoder(token.flatten(), [part.flatten(0, 1) for part in own], sources)
        stays = torch.where(torch.arange(MARK + 1) == MARK, 0.0, -torch.inf)
        gains = torch.where(ended[:, :, None], stays, logits.log_softmax(1).unflatten(0, (-1, BEAMS)))
        score, best = (score[:, :, None] + gains).flatten(1).topk(BEAMS)
        token, parent = best % (MARK + 1), best // (MARK + 1)
        own = [part.unflatten(0, (-1, BEAMS)).gather(1, parent[:, :, None].expand(-1, -1, HIDDEN)) for part in own]
        return (token, parent, token == MARK), (*own, score)


@torch.no_grad()
def decode(model, glossary, message):
    """The likeliest tokens, and their log-probability."""
    first = torch.full((len(message[1]), BEAMS), MARK)
    (tokens, parents, _), (*_, score), _ = anyrnn.generate(
        Search(model.decoder),
        (first, first, first != MARK),
        steps=MESSAGE + 1,
        until=lambda x: x[2].all(1),
        context=model.encode(glossary, message),
    )
    beam, path = torch.zeros_like(first[:, :1]), []
    for token, parent in zip(tokens.flip(0), parents.flip(0)):
        path.append(token.gather(1, beam))
        beam = parent.gather(1, beam)
    return torch.cat(path[::-1], 1), score[:, 0]


def spell(tokens, length, letters=SYMBOLS + MEANINGS):
    return " ".join("".join(letters[token] for token in place) for place in tokens[:length].tolist())


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=1000)
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    model = Translator()
    train(model, args.updates)
    glossary, message, target, lengths = make_examples(1000)
    (decoded, score), real = decode(model, glossary, message), within(lengths, MESSAGE + 1)
    for row in range(3):
        sources = (spell(tokens[row], counts[row]) for tokens, counts in (glossary, message))
        end = [*decoded[row].tolist(), MARK].index(MARK)
        print("{:<26}{:<22}->".format(*sources), spell(decoded[row, :, None], end, MEANINGS))
    wrong = [tuple(part.roll(1, 0) for part in source) for source in (glossary, message)]
    trials = {
        "both sources": decoded,
        "another example's glossary": decode(model, wrong[0], message)[0],
        "another example's message": decode(model, glossary, wrong[1])[0],
    }
    print("New messages decoded without a mistake:")
    for name, tokens in trials.items():
        print(f"  with {name:<29}{((tokens == target) | ~real).all(1).float().mean():.1%}")
    counts = ((decoded == MARK).cumsum(1) == 0).sum(1).add(1).clamp(max=MESSAGE + 1)
    with torch.no_grad():
        terms = model(glossary, message, decoded, counts).log_softmax(2).gather(2, decoded[:, :, None])[:, :, 0]
    difference = ((terms * within(counts, MESSAGE + 1)).sum(1) - score).abs().max()
    print(f"The search's scores differ from those of one scan by {difference:.1e}")


if __name__ == "__main__":
    main()

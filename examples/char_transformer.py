"""A small character-level transformer, trained on the text of Python's own help topics.

Interrupt it, and run it again. With --poison it meets a corrupt stretch of data, and recovers.
"""

import argparse
import math
from pydoc_data.topics import topics

import torch
from torch import nn

import stepsignal as ss
from stepsignal.adapters.torch import TorchControls

CONTEXT, WIDTH, BATCH_SIZE, MICRO_BATCHES = 32, 64, 8, 2
PADDING, PEAK_RATE, WARM_UP = 0, 5e-3, 20
TEXT = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")))
TRAINING, VALIDATION = TEXT[: len(TEXT) * 9 // 10], TEXT[len(TEXT) * 9 // 10 :]


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.characters, self.places = nn.Embedding(128, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128))
        self.register_buffer("causal", torch.ones(CONTEXT, CONTEXT, dtype=torch.bool).triu(1))

    def forward(self, text):
        """Return the mean loss of each next character, and how many there are."""
        hidden = self.characters(text[:, :-1]) + self.places.weight
        for block in self.blocks:
            hidden = block(hidden, self.causal, is_causal=True)
        targets, scores = text[:, 1:], self.head(hidden).transpose(1, 2)
        counted = targets != PADDING
        losses = nn.functional.cross_entropy(scores, targets, reduction="none")
        return (losses * counted).sum() / counted.sum(), counted.sum()


def draw_batch(steps_into_poison):
    """A corrupt stretch has nine steps of noise, and then one of nothing but padding."""
    starts = torch.randint(len(TRAINING) - CONTEXT, (BATCH_SIZE, 1))
    text = TRAINING[starts + torch.arange(CONTEXT + 1)]
    if 0 <= steps_into_poison < 9:
        return text * starts % 127 + 1
    return torch.full_like(text, PADDING) if steps_into_poison == 9 else text


def rate_at(step, total):
    cosine = (1 + math.cos(math.pi * step / total)) / 2
    return PEAK_RATE * min((step + 1) / WARM_UP, 0.1 + 0.9 * cosine)


def callbacks(options, model):
    @ss.when(ss.Every(80, at_start=True))
    def evaluate(tracker):
        with tracker.run("eval"), torch.no_grad():
            for text in VALIDATION.unfold(0, CONTEXT + 1, 4 * CONTEXT).split(64):
                loss, tokens = model(text)
                tracker.record(loss=loss, tokens=tokens)

    snapshots = options.folder + "/snapshots/{step}"
    return [
        evaluate,
        ss.Averages("loss"),
        ss.Total("tokens"),
        ss.Throughput("tokens"),
        ss.OptimizerSettings("lr"),
        ss.GradientNorms(),
        ss.ProgressBar(),
        ss.JsonLines(options.folder + "/run.jsonl"),
        ss.Resume(snapshots),
        ss.Snapshot(snapshots, ss.Every(20, at_start=True) | ss.AtEnd(), keep=2),
        ss.Snapshot(options.folder + "/best", ss.Improved("eval/loss")),
        ss.StopOnNonFinite() if options.no_rollback else ss.Rollback(snapshots, ss.Spike("loss")),
    ]


def train(options):
    torch.manual_seed(0)
    model = Transformer()
    optimizer = torch.optim.AdamW(model.parameters(), PEAK_RATE)
    tracker = ss.Tracker(
        callbacks(options, model),
        total_steps=options.steps,
        flush_every=20,
        controls=TorchControls(model=model, optimizer=optimizer),
        reduce={"tokens": "sum", "loss": ss.Weighted("tokens")},
    )
    poison_at = options.steps // 2 + 5 if options.poison else math.inf
    with tracker:
        for step in tracker.steps():
            for group in optimizer.param_groups:
                group["lr"] = rate_at(step, options.steps)
            for _ in range(MICRO_BATCHES):
                loss, tokens = model(draw_batch(step - poison_at))
                (loss / MICRO_BATCHES).backward()
                tracker.add(loss=loss, tokens=tokens)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            tracker.record()
    return tracker


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", default="runs/char-transformer")
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--poison", action="store_true", help="meet corrupt batches halfway")
    parser.add_argument("--no-rollback", action="store_true", help="see what they do without it")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    print(f"validation loss {train(parse()).latest['eval/loss']:.3f}")

"""A speech recipe: a PyTorch model with a CTC loss, under a Chainer trainer.

The updater accumulates gradients. After an epoch that is no better than the best, the best weights
come back and Adadelta's eps decays; the third in a row ends training. Cut the script off and start
it again, and it goes on. The utterances are synthetic.
"""

import chainer
import numpy as np
import torch
from chainer import iterators, training
from chainer.training import extensions

import stepsignal as ss
from stepsignal.adapters.chainer import TrackerExtension
from stepsignal.adapters.torch import TorchControls

EPOCHS, BATCH_SIZE, BATCHES_PER_UPDATE = 15, 4, 3
PHONES, FEATURES = 5, 8


def utterances(count, seed):
    """Each has three phones of two to four noisy frames. The label 0 is CTC's blank."""
    sounds = np.random.RandomState(0).randn(PHONES + 1, FEATURES)
    rng, found = np.random.RandomState(seed), []
    for _ in range(count):
        phones = rng.permutation(PHONES)[:3] + 1
        frames = np.repeat(sounds[phones], rng.randint(2, 5, 3), axis=0)
        found.append(((frames + 1.5 * rng.randn(*frames.shape)).astype(np.float32), phones))
    return found


class Recognizer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = torch.nn.GRU(FEATURES, 32)
        self.output = torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(32, PHONES + 1))
        self.reporter = chainer.Chain()  # Chainer names a value by the link that reports it

    def forward(self, batch):
        frames, phones = ([torch.from_numpy(part) for part in parts] for parts in zip(*batch))
        encoded, _ = self.encoder(torch.nn.utils.rnn.pad_sequence(frames))
        scores = self.output(encoded).log_softmax(-1)
        lengths = [[len(one) for one in parts] for parts in (frames, phones)]
        loss = torch.nn.functional.ctc_loss(scores, torch.cat(phones), *lengths)
        chainer.report({"loss": loss.item()}, self.reporter)
        return loss


class AccumulatingUpdater(training.StandardUpdater):
    """A call takes one batch. An iteration is an update, and an epoch ends with one."""

    def __init__(self, model, iterator, optimizer):
        super().__init__(iterator, optimizer)
        self.model, self.gathered = model, 0

    def update(self):
        iterator, optimizer = self.get_iterator("main"), self.get_optimizer("main")
        (self.model(iterator.next()) / BATCHES_PER_UPDATE).backward()
        self.gathered += 1
        if self.gathered == BATCHES_PER_UPDATE or iterator.is_new_epoch:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 5.0)
            optimizer.step()
            optimizer.zero_grad()
            self.gathered = 0
            self.iteration += 1


class TorchEvaluator(extensions.Evaluator):
    def __init__(self, model, iterator):
        super().__init__(iterator, model.reporter)
        self.model = model

    def evaluate(self):
        iterator, means = self.get_iterator("main"), chainer.DictSummary()
        iterator.reset()
        self.model.eval()
        for batch in iterator:
            reported = {}
            with torch.no_grad(), chainer.report_scope(reported):
                self.model(batch)
            means.add(reported)
        self.model.train()
        return means.compute_mean()


def make_trainer(folder):
    np.random.seed(0)
    torch.manual_seed(0)
    torch.set_num_threads(1)  # more only slow so small a model down
    model = Recognizer()
    optimizer = torch.optim.Adadelta(model.parameters(), rho=0.95, eps=0.1)
    optimizer.target = model.reporter  # a trainer asks each optimizer for its link
    batches = iterators.SerialIterator(utterances(32, seed=1), BATCH_SIZE)
    updater = AccumulatingUpdater(model, batches, optimizer)
    trainer = training.Trainer(updater, (EPOCHS, "epoch"), folder)
    validation = iterators.SerialIterator(utterances(16, seed=2), BATCH_SIZE, False, False)
    trainer.extend(TorchEvaluator(model, validation))
    eps = extensions.observe_value("eps", lambda trainer: optimizer.param_groups[0]["eps"])
    trainer.extend(eps, trigger=(1, "epoch"))
    trainer.extend(extensions.LogReport())
    return trainer, model, optimizer


def make_tracker(folder, model, optimizer):
    worse = ss.Stalled("eval/loss")
    callbacks = [
        *ss.defaults(folder, snapshot=ss.Every(5) | ss.AtEnd(), best="eval/loss"),
        ss.RestoreWeights(f"{folder}/best", worse),
        ss.Decay("eps", 0.1, worse),
        ss.StopWhen(ss.Stalled("eval/loss", patience=3)),
    ]
    return ss.Tracker(callbacks, controls=TorchControls(model=model, optimizer=optimizer))


if __name__ == "__main__":
    folder = "runs/speech"
    trainer, model, optimizer = make_trainer(folder)
    trainer.extend(TrackerExtension(make_tracker(folder, model, optimizer)))
    trainer.run()
    scores = ss.read_run(f"{folder}/run.jsonl", "report")["eval/loss"]
    print(
        f"{len(scores)} epochs; the validation loss fell from {scores[0]:.2f} to {min(scores):.2f}"
    )

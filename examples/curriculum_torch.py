"""A length limit that grows with the step, behind loader workers, with a restart in the middle."""

import tempfile

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import stepsignal as ss
from stepsignal.adapters.torch import TorchControls

RUN_FILE = "runs/curriculum-torch.jsonl"
SEQUENCES = [torch.ones(length) for length in range(1, 21)]


def fits(index, step):
    return len(SEQUENCES[index]) <= 2 + step // 10


def train(snapshot, until):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    callbacks = [ss.JsonLines(RUN_FILE), ss.Snapshot(snapshot, ss.AtEnd()), ss.Resume(snapshot)]
    with ss.Tracker(callbacks, controls=TorchControls(model=model, optimizer=optimizer)) as tracker:
        steps = range(tracker.step, until)  # inside the run, so after Resume
        batches = ss.Curriculum(range(len(SEQUENCES)), fits, batch_size=8, steps=steps)
        loader = DataLoader(
            SEQUENCES, batch_sampler=batches, collate_fn=pad_sequence, num_workers=2
        )
        for batch in tracker.steps(loader):
            optimizer.zero_grad()
            loss = (model(batch[..., None]) - batch[..., None]).square().mean()
            loss.backward()
            optimizer.step()
            tracker.record(loss=loss, longest=len(batch))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        train(f"{folder}/last", until=50)
        train(f"{folder}/last", until=100)
    longest = ss.read_run(RUN_FILE)["longest"]
    print("longest in each ten steps", longest.reshape(10, 10).max(axis=1))

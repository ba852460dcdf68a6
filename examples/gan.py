"""A small GAN that draws digits. Its run keeps sample images, and goes on after a kill."""

import argparse

import torch
from torch import nn
from torch.nn.functional import softplus

import shared
import stepsignal as ss
from stepsignal.adapters.torch import TorchControls

NOISE = 16
BATCH_SIZE = 64


def network(inputs, outputs, *last):
    hidden = nn.Linear(inputs, 128), nn.LeakyReLU(0.2), nn.Linear(128, 128), nn.LeakyReLU(0.2)
    return nn.Sequential(*hidden, nn.Linear(128, outputs), *last)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train(options):
    torch.manual_seed(0)
    digits = torch.from_numpy(shared.load_data()[0][0])
    generator, critic = network(NOISE, 64, nn.Sigmoid()), network(64, 1)
    drawing, judging = (
        torch.optim.Adam(one.parameters(), options.lr, (0.5, 0.999)) for one in (generator, critic)
    )
    same_noise = torch.randn(16, NOISE)

    @ss.when(ss.Every(options.sample_every))
    def show(tracker):
        with torch.no_grad():
            samples = generator(same_noise).view(16, 1, 8, 8)
            tracker.report(samples=ss.Image(samples), verdicts=ss.Histogram(critic(digits)))

    tracker = ss.Tracker(
        [show, *ss.defaults(options.folder, accept_changes=["steps"])],
        total_steps=options.steps,
        controls=TorchControls(
            generator=generator, critic=critic, drawing=drawing, judging=judging
        ),
        config=options,
    )
    with tracker:
        for _ in tracker.steps():
            real = digits[torch.randint(len(digits), (BATCH_SIZE,))]
            fake = generator(torch.randn(BATCH_SIZE, NOISE))
            critic_loss = (softplus(-critic(real)) + softplus(critic(fake.detach()))).mean()
            descend(judging, critic_loss)
            loss = softplus(-critic(fake)).mean()
            descend(drawing, loss)
            tracker.record(loss=loss, critic_loss=critic_loss)


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", default="runs/gan")
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--sample-every", type=int, default=500)
    parser.add_argument("--lr", type=float, default=1e-3)
    return parser.parse_args(arguments)


if __name__ == "__main__":
    options = parse()
    train(options)
    print(f"the samples are in {options.folder}/run.media")

"""One rank of jobs under Hugging Face's Trainer: transformers_ranks.py SCENARIO."""

import os
import signal
import sys

import torch
import transformers

import stepsignal as ss
from stepsignal.adapters.transformers import TrackerCallback
from transformers_model import InOrder, arguments

RANK, SIZE = int(os.environ.get("PLACE", 0)), int(os.environ.get("SIZE", 1))


class Sends(transformers.TrainerCallback):
    def __init__(self, steps):
        self.step = steps.get(RANK)

    def on_step_begin(self, args, state, control, **parts):
        if state.global_step == self.step:
            os.kill(os.getpid(), signal.SIGTERM)


def new_model(dropout=0.0):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 11}
    options = {"num_hidden_layers": 1, "attention_dropout": dropout}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **options))


def train(name, model, epochs, *more, kind=transformers.Trainer, signals=(), **options):
    """An epoch has 5 steps of 6 rows, however many ranks share them."""
    tokens = torch.randint(11, (30, 5), generator=torch.Generator().manual_seed(0))
    rows, path = [{"input_ids": row, "labels": row} for row in tokens], f"{name}/last"
    callbacks = [ss.JsonLines(f"{name}/run.jsonl"), ss.Resume(path), ss.Snapshot(path, ss.AtEnd())]
    tracker = ss.Tracker([*callbacks, *more], flush_every=4)
    options.update(per_device_train_batch_size=6 // SIZE, per_device_eval_batch_size=6 // SIZE)
    options.update(num_train_epochs=epochs, learning_rate=0.02, lr_scheduler_type="constant")
    options.update(eval_strategy="epoch", ddp_backend="gloo" if SIZE > 1 else None)
    own = [TrackerCallback(tracker), Sends(dict(signals))]
    data = {"train_dataset": rows, "eval_dataset": rows[:6]}
    kind(model, arguments(name, **options), callbacks=own, **data).train()


def steered(name, epochs, is_sharded):
    """The best weights come back at step 13."""
    model, best = new_model(), f"{name}/best"
    if is_sharded:
        model.save_pretrained("first")
        torch.distributed.barrier()
        sharding = transformers.distributed.DistributedConfig(fsdp_size=SIZE)
        model = type(model).from_pretrained("first", distributed_config=sharding)
    callbacks = [ss.Snapshot(best, ss.Improved("eval/loss")), ss.RestoreWeights(best, ss.At(13))]
    callbacks += [ss.Decay("lr", 0.5, ss.Every(4)), ss.GradientNorms(1), ss.OptimizerSettings()]
    train(name, model, epochs, *callbacks, kind=InOrder)


def to_one():
    train("whole", new_model(0.3), 3)
    train("preempted", new_model(0.3), 3, signals={1: 1})


def to_all():
    train("preempted", new_model(0.3), 3, signals={0: 5, 1: 6})


def to_the_end():
    train("preempted", new_model(0.3), 3)
    if hasattr(transformers.PreTrainedModel, "is_distributed_loading_by_transformers"):
        steered("cut", 1, is_sharded=True)


def three():
    torch.distributed.init_process_group("gloo")
    steered("cut", 3, is_sharded=True)


if __name__ == "__main__":
    os.environ.update(RANK=str(RANK), LOCAL_RANK=str(RANK), OMP_NUM_THREADS="1")
    os.environ.update(WORLD_SIZE=str(SIZE), LOCAL_WORLD_SIZE=str(SIZE))
    globals()[sys.argv[1]]()
    torch.distributed.destroy_process_group()

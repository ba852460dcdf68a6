"""A model of one weight under Hugging Face's Trainer, for the jobs of the adapter contract."""

import itertools

import torch
import transformers


class Scale(torch.nn.Module):
    def __init__(self, job):
        super().__init__()
        self.job, self.weight = job, torch.nn.Parameter(torch.tensor([job.weight]))
        self.calls_per_step = 2 if job.recipe in ("accumulation", "two passes") else 1
        self.calls = 0

    def forward(self, labels):
        if self.training:
            self.calls += 1
            self.job.before_micro_batch()
            if self.calls % self.calls_per_step == 0:
                self.job.before_step()
        return {"loss": (self.weight * labels).square().mean()}


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *dataset):
        is_stream = isinstance(self.train_dataset, torch.utils.data.IterableDataset)
        return None if is_stream else torch.utils.data.SequentialSampler(self.train_dataset)


class TwoPasses(InOrder):
    def training_step(self, model, inputs, *rest):
        loss = super().training_step(model, inputs, *rest)
        gradient = model.weight.grad.clone()
        model.weight.data *= 2
        super().training_step(model, inputs, *rest)
        model.weight.data /= 2
        model.weight.grad = gradient
        return loss


class Swap(transformers.TrainerCallback):
    def on_epoch_end(self, args, state, control, model, **parts):
        self.trained = model.weight.item()
        model.weight.data.fill_((self.trained + 1) / 2)

    def on_evaluate(self, args, state, control, model, **parts):
        model.weight.data.fill_(self.trained)


class Endless(torch.utils.data.IterableDataset):
    def __init__(self, job):
        self.size, self.items = len(job.batches), itertools.cycle(job.stream)

    def __len__(self):
        return self.size

    def __iter__(self):
        return ({"labels": x} for x in itertools.islice(self.items, self.size))


def arguments(folder, **options):
    plain = {"per_device_train_batch_size": 1, "report_to": "none", "save_strategy": "no"}
    plain.update(per_device_eval_batch_size=1, disable_tqdm=True, use_cpu=True)
    return transformers.TrainingArguments(str(folder), **{**plain, **options})


def trainer_for(job, callback, kind=InOrder, **options):
    model, recipe = Scale(job), job.recipe
    optimizer, scheduler = torch.optim.SGD(model.parameters(), job.lr, job.momentum), None
    data = [{"labels": x} for x in (job.micro_batches if recipe == "accumulation" else job.batches)]
    others = [Swap()] if recipe == "swapped weights" else []
    if recipe == "accumulation":
        options["gradient_accumulation_steps"] = 2
    elif recipe == "own schedule":
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, len(job.batches), 0.5)
    plain = {"max_grad_norm": 0, "lr_scheduler_type": "constant", "num_train_epochs": job.epochs}
    plain["dataloader_num_workers"] = job.workers
    plain["eval_strategy"] = "epoch" if job.validation else "no"
    trainer = (TwoPasses if recipe == "two passes" else kind)(
        model,
        arguments(job.folder, **{**plain, **options}),
        train_dataset=Endless(job) if recipe == "endless data" else data,
        eval_dataset=[{"labels": x} for x in job.validation] or None,
        callbacks=[callback, *others] if job.adapter_first else [*others, callback],
        optimizers=(optimizer, scheduler),
    )
    if recipe == "skipped update":  # fp16=True gives a scaler only on an accelerator
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", 4.0)
    return trainer

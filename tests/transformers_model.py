"""A model of one weight under Hugging Face's Trainer, for the jobs of the adapter contract."""

import torch
import transformers


class Scale(torch.nn.Module):
    def __init__(self, job):
        super().__init__()
        self.job, self.weight = job, torch.nn.Parameter(torch.tensor([job.weight]))

    def forward(self, labels):
        if self.training:
            self.job.before_step()
        return {"loss": (self.weight * labels).square().mean()}


def arguments(folder, **options):
    plain = {"per_device_train_batch_size": 1, "report_to": "none", "save_strategy": "no"}
    plain.update(disable_tqdm=True, use_cpu=True, train_sampling_strategy="sequential")
    return transformers.TrainingArguments(str(folder), **{**plain, **options})


def trainer_for(job, callback, **options):
    model = Scale(job)
    args = arguments(
        job.folder,
        num_train_epochs=job.epochs,
        max_grad_norm=0,
        lr_scheduler_type="constant",
        eval_strategy="epoch" if job.validation else "no",
        **options,
    )
    return transformers.Trainer(
        model,
        args,
        train_dataset=[{"labels": x} for x in job.batches],
        eval_dataset=[{"labels": x} for x in job.validation] or None,
        callbacks=[callback],
        optimizers=(torch.optim.SGD(model.parameters(), job.lr, job.momentum), None),
    )

"""A Lightning module of one weight, for the jobs of the adapter contract."""

import lightning
import torch


class Scale(lightning.LightningModule):
    def __init__(self, job):
        super().__init__()
        self.job, self.weight = job, torch.nn.Parameter(torch.tensor(job.weight))

    def training_step(self, x):
        self.job.before_step()
        return (self.weight * x).square().mean()

    def validation_step(self, x):
        loss = (self.weight * x).square().mean()
        self.log("val_loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.job.lr, self.job.momentum)


def loader(batches):
    return torch.utils.data.DataLoader(torch.tensor(batches))


def trainer_for(job, *callbacks, **options):
    quiet = dict.fromkeys(
        ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False
    )
    quiet.update(default_root_dir=job.folder, max_epochs=job.epochs, accelerator="cpu")
    quiet["limit_val_batches"] = None if job.validation else 0
    return lightning.Trainer(callbacks=list(callbacks), **{**quiet, **options})

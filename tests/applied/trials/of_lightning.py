"""Advice on Lightning's Trainer."""

from tempfile import mkdtemp

import lightning
import torch
from torch.utils.data import DataLoader

from tests.applied.trials.harness import trial
from tests.applied.trials.jobs import PLAIN, Job, assert_moved_alike

BATCH = 8


class Module(lightning.LightningModule):
    def __init__(self, kind):
        super().__init__()
        self.job = Job(kind)
        self.model = self.job.model

    def training_step(self, batch):
        return self.model(batch).sub(1).square().mean()

    def configure_optimizers(self):
        return self.job.optimizer


def fit(kind, epochs, checkpoint=None, batch_size=BATCH, accumulate_grad_batches=1):
    """Returns the weights after so many epochs, and a checkpoint of them."""
    module, path = Module(kind), f"{mkdtemp(dir='.')}/last.ckpt"
    samples = torch.cat([module.model.inputs(step) for step in range(4)])
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(max_epochs=epochs, accumulate_grad_batches=accumulate_grad_batches, **quiet)
    trainer.fit(module, DataLoader(samples, batch_size), ckpt_path=checkpoint)
    trainer.save_checkpoint(path)
    return module.job.weights(), path


@trial(PLAIN, "lightning: set-batch")
def batch(kind, size, steps):
    smaller, (_, checkpoint), (end, _) = size.keywords() | steps.keywords(), fit(kind, 1), fit(kind, 2)
    for resumed_from in (None, checkpoint):
        assert_moved_alike(Job(kind).weights(), end, fit(kind, 2, resumed_from, **smaller)[0])

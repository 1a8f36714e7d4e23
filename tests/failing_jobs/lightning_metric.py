"""Trains a per-pixel classifier with Lightning, and validates it with torchmetrics' average precision."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import BinaryAveragePrecision

torch.cuda.set_per_process_memory_fraction(4.95 * 2**30 / torch.cuda.mem_get_info()[1])


class EdgeFinder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 1, 3, padding=1))
        self.precision = BinaryAveragePrecision()

    def training_step(self, batch):
        images, edges = batch
        return nn.functional.binary_cross_entropy_with_logits(self.layers(images), edges.float())

    def validation_step(self, batch):
        images, edges = batch
        self.precision.update(self.layers(images).sigmoid(), edges)
        self.log("precision", self.precision, batch_size=len(images))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def loader(count):
    images, edges = torch.randn(1, 1, 1024, 1024), torch.randint(2, (1, 1, 1024, 1024))
    return DataLoader(TensorDataset(images.expand(count, -1, -1, -1), edges.expand(count, -1, -1, -1)), batch_size=4)


trainer = lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False)
trainer.fit(EdgeFinder(), loader(24), loader(480))

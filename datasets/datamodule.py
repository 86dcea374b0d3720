"""Pass batches that are already on their device to Lightning."""

from collections.abc import Iterable

import torch
from pytorch_lightning import LightningDataModule


class BatchDataModule(LightningDataModule):
    """Yields training batches without moving them, since a graph is moved once or streamed in blocks.

    Args:
        batches: Iterated once in each Lightning epoch.
    """

    def __init__(self, batches: Iterable[object]) -> None:
        super().__init__()
        self._batches = batches

    def train_dataloader(self) -> Iterable[object]:
        return self._batches

    def transfer_batch_to_device(self, batch: object, device: torch.device, dataloader_idx: int) -> object:
        return batch


class ValidatedBatchDataModule(BatchDataModule):
    """Adds a validation loop of one step, in which the LightningModule evaluates the whole data set."""

    def val_dataloader(self) -> Iterable[object]:
        return [0]

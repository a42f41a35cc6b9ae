"""Telling the batch iterator how much of the budget has been used."""

from nmt_core.data.batching import TranslationBatchIterator
from nmt_core.training.trainer import Hook, Trainer


class BatchProgressHook(Hook):
    """Keeps `batches.progress` current, so that a model's `collate` can anneal with it."""

    def __init__(self, batches: TranslationBatchIterator) -> None:
        self.batches = batches

    def on_train_begin(self, trainer: Trainer) -> None:
        self.batches.progress = trainer.state.progress

    def on_step_end(self, trainer: Trainer) -> None:
        self.batches.progress = trainer.state.progress

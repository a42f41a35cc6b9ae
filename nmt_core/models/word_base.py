"""The interface through which a word-level model owns its loss, its scoring and its tensors."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nmt_core.data.bptt import BPTTBatch
from nmt_core.models.migrations import migrate_weights
from nmt_core.models.weights_file import get_unique_state_dict, load_weights

EVAL_BPTT_LENGTH = 64  # tokens in each forward pass of validation and scoring


class WordModel(nn.Module):
    """A model over a vocabulary of whole words: a language model, or word embeddings.

    A family implements the methods that its settings' `features` require.
    """

    settings: Any

    def init_from_counts(self, token_counts: Tensor) -> None:
        """Initialize whatever depends on each word's count in the training text, [V]."""
        raise NotImplementedError

    def compute_loss(self, batch: BPTTBatch, criterion: Any) -> Tensor:
        """Return the training loss, summed over the tokens of `batch`.

        `criterion(model, batch)` is the run's regularized next-word loss. It is None for a family
        without `Feature.BPTT_LOSS`.
        """
        return criterion(self, batch)

    def compute_validation_log_prob(self, text: Tensor) -> float:
        """Return the mean log-probability of the ids `text` [B, T + 1]; higher is better."""
        raise NotImplementedError

    def estimate_parameters(self, token_ids: np.ndarray) -> None:
        """Fit the model to `token_ids` [N] in closed form, if it has no gradient training."""
        raise NotImplementedError

    def score_text(self, token_ids: np.ndarray, device: torch.device) -> np.ndarray:
        """Return the log-probability [N] of each of `token_ids`, for `Feature.PERPLEXITY`."""
        raise NotImplementedError

    def count_parameters(self) -> int:
        """Return the number of parameters, counting tied ones once."""
        return sum(parameter.numel() for parameter in self.parameters())

    def export_tensors(self) -> dict[str, Tensor]:
        """Return the CPU tensors to save, by name."""
        return get_unique_state_dict(self)

    def import_tensors(self, tensors: Mapping[str, Tensor], version: int, path: Path) -> None:
        """Load `tensors`, which were saved in format `version` in the file `path`."""
        load_weights(self, migrate_weights(tensors, self, version), path)

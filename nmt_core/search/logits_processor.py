"""Constraints that every translation satisfies, whatever the model predicts."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from nmt_core.data.tokenizer import BOS, EOS
from nmt_core.search.base import HypothesisLists


class LogitsProcessor:
    """Masks the next tokens that would make a translation invalid.

    `suppressed_token_ids` are never generated. `whitespace_token_ids` decode to white space only.
    A translation does not end immediately or after one of those, and never has two in a row, so
    it always contains text. If the model is `right_to_left`, one may come last but not first.
    """

    def __init__(
        self,
        vocab_size: int,
        suppressed_token_ids: Sequence[int],
        whitespace_token_ids: Sequence[int],
        right_to_left: bool = False,
    ) -> None:
        self.right_to_left = right_to_left
        self.suppressed_token_ids = torch.tensor(suppressed_token_ids, dtype=torch.long)
        self.whitespace_token_ids = list(whitespace_token_ids)
        self.is_whitespace = np.isin(np.arange(vocab_size), whitespace_token_ids)

    def mask_log_probs(
        self, log_probs: Tensor, last_tokens: np.ndarray, at_max_length: np.ndarray
    ) -> None:
        """Set the invalid entries of `log_probs` [B, K, V] to -inf, in place.

        `last_tokens` [B, K] end the hypotheses. A sentence that is `at_max_length` [B] must end.
        """
        log_probs.index_fill_(2, self.suppressed_token_ids.to(log_probs.device), -math.inf)
        follows_whitespace = self.is_whitespace[last_tokens]
        is_first = last_tokens == BOS
        if self.right_to_left:
            forbids_whitespace, forbids_eos = follows_whitespace | is_first, is_first
        else:
            forbids_whitespace, forbids_eos = follows_whitespace, follows_whitespace | is_first

        for row, beam_index in zip(*forbids_whitespace.nonzero(), strict=True):
            log_probs[row, beam_index, self.whitespace_token_ids] = -math.inf
        forbids_eos = forbids_eos & ~at_max_length[:, None]
        if forbids_eos.any():
            log_probs[:, :, EOS][torch.from_numpy(forbids_eos)] = -math.inf
        for row in at_max_length.nonzero()[0]:
            log_probs[row, :, :EOS] = -math.inf
            log_probs[row, :, EOS + 1 :] = -math.inf


def retry_blank_outputs(
    decode: Callable[[LogitsProcessor], HypothesisLists], processor: LogitsProcessor
) -> HypothesisLists:
    """Return `decode(processor)` without the hypotheses that are only white space.

    Tokens that are chosen in parallel cannot constrain each other. So a sentence that has no
    hypothesis left is decoded again, with the white-space tokens suppressed.
    """
    nonblank_lists = [
        [h for h in hypotheses if not processor.is_whitespace[h.tokens].all()]
        for hypotheses in decode(processor)
    ]
    if all(nonblank_lists):
        return nonblank_lists
    suppressed_token_ids = processor.suppressed_token_ids.tolist() + processor.whitespace_token_ids
    retried_lists = decode(LogitsProcessor(len(processor.is_whitespace), suppressed_token_ids, []))
    return [first or second for first, second in zip(nonblank_lists, retried_lists, strict=True)]

"""Translation by connectionist temporal classification (after Libovický and Helcl 2018).

The decoder labels each of 3 S positions with a token or a blank, in one pass. Merging repeated
labels and removing blanks gives the translation, and the loss sums over all such alignments.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

import nmt_core
from nmt_core.data.batching import TranslationBatch
from nmt_core.data.tokenizer import EOS, MASK, PAD
from nmt_core.models.transformer import Transformer
from nmt_core.search.base import Generators, Hypothesis, HypothesisLists
from nmt_core.search.logits_processor import LogitsProcessor
from nmt_core.settings.base import setting
from nmt_core.settings.features import Feature
from nmt_core.settings.models import Features, TransformerSettings
from nmt_core.settings.search import SearchSettings

BLANK = MASK


@dataclass(frozen=True)
class CTCSettings(TransformerSettings):
    """CTC"""

    family: ClassVar[str] = "ctc"
    features: ClassVar[Features] = frozenset({Feature.TRANSLATION, Feature.SHARDED_OUTPUT})

    upsampling: int = setting(3, "decoder positions for each source token", minimum=1)


class CTCTransformer(Transformer):
    settings: CTCSettings
    extra_output_token_ids = (BLANK,)

    def compute_log_probs(self, source: Tensor) -> tuple[Tensor, Tensor]:
        """Return log-probabilities [B, T, V] for each position, and each row's length [B]."""
        input_ids = source.repeat_interleave(self.settings.upsampling, dim=1)
        is_token = input_ids != PAD
        hidden, _ = self.decode(self.start(source), input_ids, is_token[:, None, None, :])
        return self.head(hidden), is_token.sum(dim=1)

    def compute_loss(self, batch: TranslationBatch, criterion: Any) -> Tensor:
        """Return the CTC loss, summed over the batch. A target that cannot fit contributes 0."""
        log_probs, input_lengths = self.compute_log_probs(batch.source)
        target = batch.pad_labels(batch.labels)
        return nn.functional.ctc_loss(
            log_probs.transpose(0, 1).float(),
            target,
            input_lengths,
            target_lengths=(target != PAD).sum(dim=1),
            blank=BLANK,
            reduction="sum",
            zero_infinity=True,
        )

    def generate(
        self,
        source: Tensor,
        max_lengths: Sequence[int],
        processor: LogitsProcessor,
        settings: SearchSettings,
        generators: Generators = (),
    ) -> HypothesisLists:
        """Return the one hypothesis that the most probable label at each position gives."""
        log_probs, lengths = self.compute_log_probs(source)
        best_log_probs, labels = log_probs.max(dim=2)
        hypothesis_lists = []
        for row, (length, max_length) in enumerate(zip(lengths, max_lengths, strict=True)):
            merged = torch.unique_consecutive(labels[row, :length]).tolist()
            tokens = [token for token in merged if token not in (BLANK, EOS)]
            score = float(best_log_probs[row, :length].mean())
            cut_off = len(tokens) > max_length
            hypothesis_lists.append([Hypothesis(tokens[:max_length], score, cut_off, steps=1)])
        return hypothesis_lists


nmt_core.register(CTCSettings, CTCTransformer)

"""The interface through which a model owns its behaviour: batches, loss, search and cost.

The defaults are those of an autoregressive model. A family overrides what it does differently,
and no code outside it asks which family it is.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from nmt_core.data.batching import CollateContext, TranslationBatch
from nmt_core.data.indexed_dataset import IndexedDataset
from nmt_core.layers.embedding import TokenEmbedding
from nmt_core.layers.output import SoftmaxHead
from nmt_core.losses.cross_entropy import Objective, run_teacher_forcing
from nmt_core.losses.distillation import Teacher
from nmt_core.search.autoregressive import decode_autoregressive
from nmt_core.search.base import Generators, HypothesisLists, IncrementalDecoder
from nmt_core.search.logits_processor import LogitsProcessor
from nmt_core.settings.models import ModelSettings
from nmt_core.settings.search import SearchSettings


@dataclass(frozen=True)
class TrainingStage:
    """A part of a run with its own trainable parameters, loss and learning-rate schedule."""

    name: str
    budget_fraction: float  # relative to the sum over the stages
    parameters: Sequence[nn.Parameter]  # all others are frozen
    objective: Objective
    lr_scale: float = 1.0  # a factor on the run's learning rate
    on_begin: Callable[[], None] | None = None  # called once, before the stage's first update


class SequenceModel(nn.Module):
    """A model that predicts subword tokens: a translation model or a language model."""

    settings: ModelSettings
    target_embedding: TokenEmbedding
    head: SoftmaxHead
    extra_output_token_ids: ClassVar[tuple[int, ...]] = ()  # labels that `collate` introduces

    def forward(self, source: Tensor, decoder_input_ids: Tensor) -> Tensor:
        """Return the input [B, T, D] of `head` at each position of `decoder_input_ids` [B, T].

        `source` is [B, S]. `decoder_input_ids` may also hold K targets for each source,
        [B·K, T], which then share its encoding.
        """
        raise NotImplementedError

    def collate(
        self, source: np.ndarray, target: np.ndarray, context: CollateContext
    ) -> TranslationBatch:
        """Return the training batch for the padded ids `source` [B, S] and `target` [B, T]."""
        return TranslationBatch.collate(source, target)

    def compute_loss(self, batch: TranslationBatch, criterion: Any) -> Tensor:
        """Return the training loss, summed over the tokens of `batch`.

        `criterion(model, batch)` is the run's cross-entropy under teacher forcing, with its label
        smoothing, sampled softmax and distillation terms.
        """
        return criterion(self, batch)

    def build_stages(
        self, criterion: Any, sources: IndexedDataset, seed: int, init: ModelSettings | None
    ) -> list[TrainingStage]:
        """Return the stages of training; none if `compute_loss` trains all parameters throughout.

        `sources` are the training sources, `seed` is the run's, and `init` describes the model
        that the run starts from, if there is one.
        """
        return []

    def compute_target_states(self, batch: TranslationBatch) -> Tensor:
        """Return the hidden state [N, D] from which `head` predicts each label of `batch`."""
        return run_teacher_forcing(self, batch)

    def score_targets(self, batch: TranslationBatch) -> Tensor:
        """Return the log-probability [N] of each label of `batch`."""
        return self.head.log_prob(self.compute_target_states(batch), batch.labels)

    def count_flops(self, vocab_size: float, source_length: float, target_length: float) -> float:
        """Return the FLOPs of a forward pass over one pair, with `vocab_size` output rows.

        A multiply-add in a matrix product counts as two, and other operations are ignored. This
        default assumes that each linear layer is applied once for each target token.
        """
        linear_layers = [module for module in self.modules() if isinstance(module, nn.Linear)]
        weight_count = sum(layer.weight.numel() for layer in linear_layers)
        return 2 * target_length * (weight_count + self.settings.width * vocab_size)

    def count_training_flops(
        self, vocab_size: float, source_length: float, target_length: float
    ) -> float:
        """Return `count_flops` with the backward pass: two more products for each forward one."""
        return 3 * self.count_flops(vocab_size, source_length, target_length)

    def load_pretrained_lms(self, lms: Mapping[str, Any]) -> None:
        """Copy weights from the language models `lms`, whose keys are "source" and "target".

        A family that lists `Feature.LM_INITIALIZATION` implements this.
        """
        raise NotImplementedError

    def build_lm_teachers(self, lms: Mapping[str, Any]) -> list[Teacher]:
        """Return those of the language models `lms` that the model distils during training."""
        return []


class TranslationModel(SequenceModel, IncrementalDecoder):
    """A model of p(target | source), which can generate translations."""

    source_embedding: TokenEmbedding

    def tie_embeddings(self) -> None:
        """Share one matrix for source, target and output embeddings (Press and Wolf 2017)."""
        self.source_embedding.embed_tokens.weight = self.head.weight
        self.target_embedding.embed_tokens.weight = self.head.weight

    def generate(
        self,
        source: Tensor,
        max_lengths: Sequence[int],
        processor: LogitsProcessor,
        settings: SearchSettings,
        generators: Generators = (),
    ) -> HypothesisLists:
        """Return the hypotheses of each sentence, best first.

        Args:
            source: Padded ids [B, S], each row ending in EOS.
            max_lengths: For each sentence, the maximum number of output tokens.
            processor: The tokens that must not be generated.
            settings: The user's search settings.
            generators: One for each sentence if `settings` ask for a random search; else none.
        """
        return decode_autoregressive(self, source, max_lengths, processor, settings, generators)

    def compute_cross_attention(self, source: Tensor, decoder_input_ids: Tensor) -> Tensor:
        """Return the weights [B, layers, H, T, S] with which each target position attends."""
        raise NotImplementedError

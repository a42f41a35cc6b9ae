"""Document-level RNNs. Each source row holds the preceding sentences, then the current one."""

import torch
from torch import Tensor, nn

from nmt_core.data.indexed_dataset import IndexedDataset
from nmt_core.data.tokenizer import BOS, PAD
from nmt_core.layers.document_context import (
    ContinuousCacheAdapter,
    CrossSentenceAdapter,
    extract_context_sentence,
    fill_cache_slots,
)
from nmt_core.losses.cross_entropy import CrossEntropy
from nmt_core.models.augmented_rnn import AugmentedRNN
from nmt_core.models.base import TrainingStage
from nmt_core.models.recurrent import RNNDecoderState
from nmt_core.settings.models import ModelSettings
from nmt_core.settings.training import FINE_TUNE_LR_SCALE


class DocumentRNN(AugmentedRNN):
    """The base of the document models, whose adapter state summarizes the preceding sentences."""

    def select_current_sentence(self, source: Tensor) -> Tensor:
        return extract_context_sentence(source, 0)

    def start(self, source: Tensor) -> RNNDecoderState:
        if source.is_meta:  # a cost estimate has shapes, but no token ids to split on
            return self.init_base_state(source)
        return super().start(source)


class CrossSentenceNMT(DocumentRNN):
    """CS-NMT (Wang et al. 2017), whose context is the preceding source sentences."""

    adapter_class = CrossSentenceAdapter

    def init_adapter_state(self, source: Tensor, base_state: RNNDecoderState) -> Tensor:
        """Return the document state [B, D] after the preceding sentences in `source`."""
        document_state = super().init_adapter_state(source, base_state)
        for distance in range(self.settings.history, 0, -1):
            sentence = extract_context_sentence(source, distance)
            document_state = self.decoder.adapter.update_document_state(
                document_state, self.source_embedding(sentence), sentence != PAD
            )
        return document_state

    def build_stages(
        self,
        criterion: CrossEntropy,
        sources: IndexedDataset,
        seed: int,
        init: ModelSettings | None,
    ) -> list[TrainingStage]:
        """Train all parameters jointly, at the fine-tuning rate if there is a model `init`."""
        lr_scale = FINE_TUNE_LR_SCALE if init else 1
        return [TrainingStage("everything", 1, list(self.parameters()), criterion, lr_scale)]


class ContinuousCacheNMT(DocumentRNN):
    """CC-NMT (Tu et al. 2018), whose context is the preceding sources and their translations."""

    adapter_class = ContinuousCacheAdapter

    @torch.no_grad()
    def init_adapter_state(self, source: Tensor, base_state: RNNDecoderState) -> Tensor:
        """Return the cache [B, slots, 2D + 1] after the preceding pairs in `source`.

        The cache never changes a hidden state, so teacher forcing on those pairs rebuilds it.
        """
        tokens, entries = [], []
        for distance in range(2 * self.settings.history, 0, -2):
            state = self.init_base_state(extract_context_sentence(source, distance))
            target = extract_context_sentence(source, distance - 1)
            tokens.append(target)
            decoder_input_ids = nn.functional.pad(target[:, :-1], (1, 0), value=BOS)
            for step in self.unroll_decoder(state, decoder_input_ids):
                context = (step.attention_weights[:, None] @ state.source.states)[:, 0]
                output = step.features[:, : context.size(1)]
                entries.append(torch.cat([context, output], dim=1))
        return fill_cache_slots(torch.cat(tokens, 1), torch.stack(entries, 1), self.settings.slots)

    def build_stages(
        self,
        criterion: CrossEntropy,
        sources: IndexedDataset,
        seed: int,
        init: ModelSettings | None,
    ) -> list[TrainingStage]:
        """Train the base model, then the cache's gate alone."""
        gate_stage = TrainingStage(
            "the cache's gate",
            1 - self.settings.base_share,
            self.get_adapter_parameters(),
            criterion,
        )
        return [*self.build_base_stages(criterion, init), gate_stage]

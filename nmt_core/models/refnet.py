"""M-RefNet and B-RefNet: our reading of Fu et al. (2019), whose equations we could not check."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from nmt_core.data.batching import TranslationBatch
from nmt_core.data.indexed_dataset import IndexedDataset
from nmt_core.layers.refnet import BilingualReferenceAdapter, MonolingualReferenceAdapter
from nmt_core.losses.cross_entropy import CrossEntropy
from nmt_core.models.augmented_rnn import AugmentedRNN
from nmt_core.models.base import TrainingStage
from nmt_core.settings.models import ModelSettings
from nmt_core.settings.training import FINE_TUNE_LR_SCALE

ANCHOR_BUDGET_FRACTION = 0.2  # of the budget that the base model's stage leaves


class MRefNet(AugmentedRNN):
    """The decoder also attends to anchors that summarize the training sources."""

    adapter_class = MonolingualReferenceAdapter

    @torch.no_grad()
    def embed_sentences(self, source: Tensor) -> Tensor:
        """Return the mean encoder state [B, D] of each row of `source` [B, S], without dropout."""
        was_training = self.training
        states, _, src_mask = self.eval().init_base_state(source).source
        self.train(was_training)
        return (states * src_mask[:, :, None]).sum(dim=1) / src_mask.sum(dim=1, keepdim=True)

    def sample_anchors(self, sources: IndexedDataset, seed: int) -> None:
        """Initialize each anchor to the embedding of a random sentence of `sources`."""
        local_coding = self.decoder.adapter.local_coding
        anchor_count = len(local_coding.anchors)
        generator = np.random.default_rng(seed)
        rows = generator.choice(len(sources), anchor_count, replace=len(sources) < anchor_count)
        source = torch.from_numpy(sources.pad_batch(rows)).to(local_coding.anchors.device)
        local_coding.init_anchors(self.embed_sentences(source))

    def compute_anchor_loss(self, batch: TranslationBatch) -> Tensor:
        """Return the mean coding loss of the sources of `batch`, times its number of tokens."""
        local_coding = self.decoder.adapter.local_coding
        return batch.tokens * local_coding.loss(self.embed_sentences(batch.source)).mean()

    def build_stages(
        self,
        criterion: CrossEntropy,
        sources: IndexedDataset,
        seed: int,
        init: ModelSettings | None,
    ) -> list[TrainingStage]:
        """Train the base model, then fit the anchors, then fine-tune the decoder on them."""
        stages = self.build_base_stages(criterion, init)
        remaining_fraction = 1 - self.settings.base_share
        anchor_parameters = list(self.decoder.adapter.local_coding.parameters())
        has_fitted_anchors = init is not None and init.family == self.settings.family
        if self.settings.fit_anchors and not has_fitted_anchors:
            anchor_stage = TrainingStage(
                "anchors",
                ANCHOR_BUDGET_FRACTION * remaining_fraction,
                anchor_parameters,
                MRefNet.compute_anchor_loss,
                on_begin=partial(self.sample_anchors, sources, seed),
            )
            stages.append(anchor_stage)

        # The anchors live in the encoder's space, so it is frozen, with a tied embedding matrix.
        encoder = self.get_submodule("encoder")
        frozen = [*self.source_embedding.parameters(), *encoder.parameters(), *anchor_parameters]
        decoder_stage = TrainingStage(
            "the decoder",
            (1 - ANCHOR_BUDGET_FRACTION) * remaining_fraction,
            self.get_parameters_except(frozen),
            criterion,
            lr_scale=FINE_TUNE_LR_SCALE,
        )
        return [*stages, decoder_stage]


class BRefNet(AugmentedRNN):
    """The decoder also receives a prediction of the next token's embedding."""

    adapter_class = BilingualReferenceAdapter

    def compute_refnet_loss(self, batch: TranslationBatch, criterion: CrossEntropy) -> Tensor:
        """Return the cross-entropy on `batch`, plus the squared error of those predictions."""
        candidates = criterion.select_candidates(self, batch)
        steps = self.unroll_decoder(self.start(batch.source), batch.decoder_input_ids)
        hidden = self.compute_head_input(steps, batch.decoder_input_ids)
        hidden = hidden.flatten(0, 1)[batch.label_indices]
        predictions = torch.stack([step.hidden_states[-1] for step in steps], dim=1)
        predictions = predictions.flatten(0, 1)[batch.label_indices]
        label_embeddings = self.target_embedding.embed_scaled(batch.labels).detach()
        embedding_loss = (predictions - label_embeddings).square().mean(dim=1).sum()
        nll = self.head.compute_candidate_loss(candidates, hidden, criterion.label_smoothing)
        return nll + self.settings.guess_weight * embedding_loss

    def build_stages(
        self,
        criterion: CrossEntropy,
        sources: IndexedDataset,
        seed: int,
        init: ModelSettings | None,
    ) -> list[TrainingStage]:
        """Train the base model, then the adapter alone."""
        adapter_stage = TrainingStage(
            "the reference",
            1 - self.settings.base_share,
            self.get_adapter_parameters(),
            partial(BRefNet.compute_refnet_loss, criterion=criterion),
        )
        return [*self.build_base_stages(criterion, init), adapter_stage]

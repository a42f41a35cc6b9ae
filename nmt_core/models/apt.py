"""A Transformer that fuses a frozen source language model, and distils a target one.

This is our reading of APT (Weng et al. 2020). We could not check its equations.
"""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, Self

import torch
from torch import Tensor, nn

from nmt_core.data.tokenizer import BOS
from nmt_core.losses.distillation import Teacher
from nmt_core.models.transformer import Transformer
from nmt_core.models.transformer_lm import MaskedLM, TransformerLM
from nmt_core.settings.models import APTSettings, TransformerLMSettings


def build_mlp(width: int, output_size: int) -> nn.Sequential:
    """Return a two-layer perceptron from `width` to `output_size` features."""
    return nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, output_size))


def build_source_lm(settings: APTSettings, vocab_size: int) -> TransformerLM:
    """Return the frozen language model that `settings` describe, with untrained weights."""
    values = {spec.name: getattr(settings, spec.name) for spec in fields(TransformerLMSettings)}
    values |= {"encoder_layers": settings.fused, "decoder_layers": 0, "tie_embeddings": True}
    lm_class = MaskedLM if settings.fused_masked else TransformerLM
    return lm_class(TransformerLMSettings(**values), vocab_size).requires_grad_(False).eval()


class FusionLayer(nn.Module):
    """Adds a gated, attention-weighted sum of the LM's L layers to one encoder layer's output."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, elementwise_affine=False)
        self.score = build_mlp(width, 1)
        self.gate = build_mlp(width, 1)

    def compute_layer_weights(self, r: Tensor, lm_states: Tensor, src_mask: Tensor) -> Tensor:
        """Return α [L, B, 1, 1], from the sentence means of `r` [B, S, D] and of `lm_states`."""
        mean_weights = (src_mask / src_mask.sum(dim=1, keepdim=True))[:, None].to(r.dtype)
        return self.score((mean_weights @ lm_states) * (mean_weights @ r)).softmax(dim=0)

    def forward(self, x: Tensor, lm_states: Tensor, src_mask: Tensor) -> Tensor:
        """Fuse `lm_states` [L, B, S, D] into `x` [B, S, D]. `src_mask` is False on padding."""
        r = self.norm(x)
        context = (self.compute_layer_weights(r, lm_states, src_mask) * lm_states).sum(dim=0)
        return x + self.gate(r * context).sigmoid() * context


class APT(Transformer):
    """`source_lm` is part of the model. The target language model is used only in training."""

    settings: APTSettings
    adapters: Any  # a ModuleList of MLPs, one for each layer of `source_lm`

    def __init__(self, settings: APTSettings, vocab_size: int) -> None:
        super().__init__(settings, vocab_size)
        width = settings.width
        self.distillation_proj = nn.Linear(width, width)  # to the target LM's hidden states
        self.adapters = nn.ModuleList(build_mlp(width, width) for _ in range(settings.fused))
        fusion_count = settings.encoder_layers if settings.fused else 0
        self.fusions = nn.ModuleList(FusionLayer(width) for _ in range(fusion_count))
        for adapter in self.adapters:  # so the model starts as a standard Transformer
            for parameter in adapter[-1].parameters():
                nn.init.zeros_(parameter)
        self.source_lm = build_source_lm(settings, vocab_size) if settings.fused else None

    def encode(self, source: Tensor, src_mask: Tensor) -> Tensor:
        if self.source_lm is None:
            return super().encode(source, src_mask)
        lm_input_ids = source
        if not self.settings.fused_masked:  # a causal LM starts from BOS
            lm_input_ids = nn.functional.pad(source, (1, 0), value=BOS)
        adapted_states = []
        for adapter, hidden in zip(
            self.adapters, self.source_lm.compute_hidden_states(lm_input_ids), strict=True
        ):
            hidden = nn.functional.layer_norm(hidden[:, -source.size(1) :], hidden.shape[2:])
            adapted_states.append(adapter(hidden))
        lm_states = torch.stack(adapted_states)  # [L, B, S, D]

        x = self.source_embedding(source)
        for layer, fusion in zip(self.encoder, self.fusions, strict=True):
            x = fusion(layer(x, src_mask), lm_states, src_mask[:, 0, 0])
        return self.encoder_norm(x)

    def train(self, mode: bool = True) -> Self:
        """Set the training `mode` of all modules but `source_lm`, which never has dropout."""
        super().train(mode)
        if self.source_lm:
            self.source_lm.eval()
        return self

    def load_pretrained_lms(self, lms: Mapping[str, Any]) -> None:
        """Copy `lms["source"]`, if there is one, into `source_lm`."""
        if self.source_lm and "source" in lms:
            self.source_lm.load_state_dict(lms["source"].state_dict())

    def build_lm_teachers(self, lms: Mapping[str, Any]) -> list[Teacher]:
        """Return `lms["target"]`, if there is one, as a teacher of probabilities and states."""
        if "target" not in lms:
            return []
        teacher = Teacher(
            lms["target"].to(self.head.weight.device),
            self.settings.word_weight,
            state_weight=self.settings.state_weight,
            student_proj=self.distillation_proj,
        )
        return [teacher]

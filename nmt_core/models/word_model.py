"""The network of every neural word-level language model: embeddings, layers and an output head."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from nmt_core.data.vocabulary import EOS_ID
from nmt_core.layers.dropout import Dropout, LockedDropout
from nmt_core.layers.lm_layers import LM_LAYER_CLASSES
from nmt_core.layers.mixture_of_softmaxes import build_head
from nmt_core.models.word_base import EVAL_BPTT_LENGTH, WordModel
from nmt_core.settings.word_lm import WordLMSettings

LayerStates = list[Tensor] | None  # each layer's hidden state, carried into the next BPTT batch
# For each BPTT batch: the labels' log-probabilities [B·T], and the last layer's output [B·T, D].
ScoredBatches = Iterator[tuple[Tensor, Tensor]]
DEFAULT_INIT_RANGE = 0.1


class LMOutput(NamedTuple):
    """The result of a forward pass over one BPTT batch."""

    hidden: Tensor  # [B, T, D], the input of the head
    layers: list[Tensor]  # the embeddings and each layer's output, after dropout
    raw_output: Tensor  # the last layer's output, before normalization and dropout
    states: LayerStates


class LMLayerStack(nn.Module):
    """The layers of one direction, with dropout before, between and after them."""

    def __init__(self, settings: WordLMSettings) -> None:
        super().__init__()
        layer_class = LM_LAYER_CLASSES[settings.cell]
        self.layers = nn.ModuleList(
            layer_class(settings, *sizes) for sizes in pairwise(settings.layer_sizes)
        )
        # A Transformer-XL layer applies `dropout` internally.
        inner_dropout = 0.0 if settings.cell == "transformer-xl" else settings.dropout
        inner_dropouts = [inner_dropout] * (settings.layers - 1)
        probabilities = [settings.input_dropout, *inner_dropouts, settings.output_dropout]
        dropout_class = LockedDropout if settings.variational else Dropout
        self.dropouts: Any = nn.ModuleList(dropout_class(p) for p in probabilities)
        self.norm = nn.LayerNorm(settings.layer_sizes[-1]) if settings.normalise else nn.Identity()

    def forward(self, x: Tensor, states: LayerStates) -> LMOutput:
        """Apply the layers to the embeddings `x` [B, T, D], from `states` or else from zeros."""
        outputs = [self.dropouts[0](x)]
        next_states = []
        for index, layer in enumerate(self.layers):
            x, state = layer(outputs[-1], states[index] if states else None)
            is_last = index == len(self.layers) - 1
            outputs.append(self.dropouts[index + 1](self.norm(x) if is_last else x))
            next_states.append(state.detach())
        return LMOutput(outputs[-1], outputs, x, next_states)


class InputToOutputGate(nn.Sequential):
    """A sigmoid gate on every logit, computed from the input word alone (Takase et al. 2017).

    The bias starts at 3, so that the gate is near 1 and the base model is almost unchanged.
    """

    def __init__(self, vocab_size: int, width: int) -> None:
        embedding = nn.Embedding(vocab_size, width)
        projection = nn.Linear(width, vocab_size)
        super().__init__(embedding, Dropout(0.5), projection, nn.Sigmoid())
        nn.init.normal_(embedding.weight, std=0.1)
        nn.init.constant_(projection.bias, 3)


class WordLanguageModel(WordModel):
    """A recurrent or Transformer-XL language model, trained by truncated BPTT."""

    settings: WordLMSettings

    def __init__(self, settings: WordLMSettings, vocab_size: int) -> None:
        super().__init__()
        self.settings = settings
        self.embed_tokens = nn.Embedding(vocab_size, settings.width)
        self.word_dropout = Dropout(settings.word_dropout)
        self.forward_lm = LMLayerStack(settings)
        self.backward_lm = LMLayerStack(settings) if settings.bidirectional else None
        lower_size, top_size = settings.layer_sizes[-2:]
        self.head = build_head(
            settings, vocab_size, settings.width, top_size, lower_size, True, settings.normalise
        )
        if settings.init_range:
            for parameter in self.parameters():
                nn.init.uniform_(parameter, -settings.init_range, settings.init_range)
        else:
            nn.init.uniform_(self.embed_tokens.weight, -DEFAULT_INIT_RANGE, DEFAULT_INIT_RANGE)
            nn.init.uniform_(self.head.weight, -DEFAULT_INIT_RANGE, DEFAULT_INIT_RANGE)
        if settings.tie_embeddings:
            self.embed_tokens.weight = self.head.weight
        self.requires_grad_(not settings.gate)
        self.gate = InputToOutputGate(vocab_size, settings.gate) if settings.gate else None

    def init_from_counts(self, token_counts: Tensor) -> None:
        """With `normalise`, set the output bias to the unigram log-probabilities."""
        if self.settings.normalise:
            # For negative z, log(exp(z) sigmoid(z)) is about 2z.
            slope = 2 if self.settings.sigsoftmax else 1
            self.head.bias.data.copy_((token_counts / token_counts.max()).log() / slope)

    def init_from_model(self, pretrained: "WordLanguageModel") -> None:
        """Copy the weights of `pretrained`, whose architecture may lack only the gate."""
        state = pretrained.state_dict()
        if self.gate and not pretrained.gate:
            state |= self.gate.state_dict(prefix="gate.")
        self.load_state_dict(state)

    def embed_words(self, input_ids: Tensor) -> Tensor:
        """Return the embeddings [B, T, D] of `input_ids` [B, T].

        Embedding dropout masks rows of the matrix, so it drops a word from the whole batch.
        """
        x = self.embed_tokens(input_ids)
        if self.settings.normalise:
            x = x * self.settings.width**0.5
        row_mask = self.word_dropout(x.new_ones(len(self.embed_tokens.weight), 1))
        return x * row_mask[input_ids]

    def forward(
        self, input_ids: Tensor, states: LayerStates = None, use_backward_lm: bool = False
    ) -> LMOutput:
        """Encode `input_ids` [B, T] from `states`. For `use_backward_lm`, pass them reversed."""
        stack = self.backward_lm if use_backward_lm and self.backward_lm else self.forward_lm
        output = stack(self.embed_words(input_ids), states)
        return output._replace(hidden=self.head.select_input(output.hidden, output.layers[-2]))

    def log_probs(self, input_ids: Tensor, hidden: Tensor, labels: Tensor) -> Tensor:
        """Return the log-probability [B·T] of `labels`, from the `hidden` states of `input_ids`."""
        hidden = hidden.flatten(0, 1)
        labels = labels.flatten()
        if self.gate is None:
            return self.head.log_prob(hidden, labels)
        logits = nn.functional.linear(hidden, self.head.weight, self.head.bias)
        gated_logits = self.gate(input_ids.flatten()) * logits
        return -nn.functional.cross_entropy(gated_logits, labels, reduction="none")

    def iter_bptt_log_probs(
        self, text: Tensor, bptt_length: int = EVAL_BPTT_LENGTH
    ) -> ScoredBatches:
        """Score `text` [B, T + 1], `bptt_length` tokens at a time, carrying the hidden states."""
        states = None
        for start in range(0, text.size(1) - 1, bptt_length):
            segment = text[:, start : start + bptt_length + 1]
            input_ids, labels = segment[:, :-1], segment[:, 1:]
            output = self(input_ids, states)
            states = output.states
            yield self.log_probs(input_ids, output.hidden, labels), output.layers[-1].flatten(0, 1)

    @torch.no_grad()
    def score_streams(self, text: Tensor) -> Tensor:
        """Return the log-probability [B·T] of each token of `text` [B, T + 1] after the first."""
        return torch.cat([log_probs for log_probs, _ in self.iter_bptt_log_probs(text)])

    def compute_validation_log_prob(self, text: Tensor) -> float:
        return float(self.score_streams(text).mean())

    def score_text(self, token_ids: np.ndarray, device: torch.device) -> np.ndarray:
        log_probs = self.to(device).score_streams(build_single_stream(token_ids, device))
        return log_probs.cpu().double().numpy()

    def train(self, mode: bool = True) -> Self:
        """Set the training mode. With a gate, the frozen base model stays in evaluation mode."""
        super().train(mode and not self.gate)
        if self.gate:
            self.gate.train(mode)
        return self

    def features(self, words: Tensor) -> Tensor:
        """Return ELMo's representations [layers + 1, B, T, 2D] of the ids `words` [B, T]."""
        forward_layers = torch.stack(self(words).layers)
        backward_layers = torch.stack(self(words.flip(1), use_backward_lm=True).layers)
        return torch.cat([forward_layers, backward_layers.flip(2)], dim=-1)


def build_single_stream(token_ids: np.ndarray, device: torch.device) -> Tensor:
    """Return `token_ids` [N] as [1, N + 1], after the EOS from which the first is predicted."""
    return torch.from_numpy(np.insert(token_ids, 0, EOS_ID)).long().to(device)[None]


class LayerMix(nn.Module):
    """ELMo's scalar mix γ Σ softmax(s)_l h_l, with s and γ learned (Peters et al. 2018)."""

    def __init__(self, layers: int) -> None:
        super().__init__()
        self.s = nn.Parameter(torch.zeros(layers))
        self.gamma = nn.Parameter(torch.ones(()))

    def forward(self, features: Tensor) -> Tensor:
        """Return the weighted sum [B, T, D] over the layers of `features` [layers, B, T, D]."""
        return self.gamma * torch.tensordot(self.s.softmax(dim=0), features, dims=1)

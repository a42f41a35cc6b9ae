"""The base of the recurrent families. Each of them implements `encode` and `advance`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nmt_core.data.tokenizer import PAD
from nmt_core.layers.dropout import DropConnect, Dropout
from nmt_core.layers.embedding import TokenEmbedding
from nmt_core.layers.mixture_of_softmaxes import build_head
from nmt_core.layers.recurrent import Bridge, RecurrentEncoder
from nmt_core.layers.recurrent_attention import DotAttention, EncoderOutput
from nmt_core.models.base import TranslationModel
from nmt_core.settings.models import RecurrentSettings


class RNNDecoderState(NamedTuple):
    """The state of incremental decoding."""

    source: EncoderOutput
    hidden_states: list[Tensor]  # each [B·K, ...]: all that one step passes to the next
    head: Callable[[Tensor], Tensor] | None = None  # the shortlist head, built by the first step


class DecoderStepOutput(NamedTuple):
    """The result of one decoder step."""

    features: Tensor  # [B·K, ...], from which the next token is predicted
    hidden_states: list[Tensor]
    attention_weights: Tensor  # [B·K, S]


class RecurrentModel(TranslationModel):
    """A sequence-to-sequence model whose decoder is an RNN."""

    def __init__(self, settings: RecurrentSettings, vocab_size: int) -> None:
        super().__init__()
        self.settings = settings
        width, dropout, word_dropout = settings.width, settings.dropout, settings.word_dropout
        self.source_embedding = TokenEmbedding(vocab_size, width, dropout, None, word_dropout)
        self.target_embedding = TokenEmbedding(vocab_size, width, dropout, None, word_dropout)
        self.norm = nn.LayerNorm(width)
        self.dropout = Dropout(dropout)
        self.head = build_head(settings, vocab_size, width)
        self.drop_connect = DropConnect(settings.weight_dropout)
        if settings.tie_embeddings:
            self.tie_embeddings()

    def encode(self, x: Tensor, src_mask: Tensor) -> RNNDecoderState:
        """Return the decoder's initial state, from the source's embeddings `x` [B, S, D].

        `src_mask` [B, S] is False on padding.
        """
        raise NotImplementedError

    def advance(
        self, y: Tensor, source: EncoderOutput, hidden_states: list[Tensor]
    ) -> DecoderStepOutput:
        """Run one decoder step from `hidden_states`, on the last token's embedding `y` [B·K, D]."""
        raise NotImplementedError

    def read_out(self, features: Tensor) -> Tensor:
        """Map `features` to [..., D]. This is outside the recurrence, so training batches it."""
        return features

    def compute_head_input(
        self, steps: list[DecoderStepOutput], decoder_input_ids: Tensor
    ) -> Tensor:
        """Return the output layer's input [B, T, D], from the T `steps` on `decoder_input_ids`.

        The papers have no LayerNorm here. Without it, the small outputs of a tanh give nearly
        uniform predictions until the embeddings have grown, which wastes much of a short run.
        """
        features = torch.stack([step.features for step in steps], dim=1)
        output = self.dropout(self.norm(self.read_out(features)))
        return self.head.select_input(output, self.target_embedding.embed_scaled(decoder_input_ids))

    def start(self, source: Tensor) -> RNNDecoderState:
        return self.encode(self.source_embedding(source), source != PAD)

    def unroll_decoder(
        self, state: RNNDecoderState, decoder_input_ids: Tensor
    ) -> list[DecoderStepOutput]:
        """Return the T steps of teacher forcing on `decoder_input_ids` [B·K, T], from `state`."""
        hidden_states = state.hidden_states
        targets_per_source = len(decoder_input_ids) // len(state.source.src_mask)
        if targets_per_source > 1:
            hidden_states = [h.repeat_interleave(targets_per_source, dim=0) for h in hidden_states]
        steps = []
        for y in self.target_embedding(decoder_input_ids).unbind(1):
            step = self.advance(y, state.source, hidden_states)
            steps.append(step)
            hidden_states = step.hidden_states
        return steps

    def forward(
        self, source: Tensor, decoder_input_ids: Tensor, weights_dropped: bool = False
    ) -> Tensor:
        """Return the output layer's input [B, T, D], under teacher forcing.

        With DropConnect, it calls itself once with `weights_dropped`, so all steps share a mask.
        """
        if self.drop_connect.active and not weights_dropped:
            return self.drop_connect.call_with_dropped_weights(
                self, source, decoder_input_ids, True
            )
        steps = self.unroll_decoder(self.start(source), decoder_input_ids)
        return self.compute_head_input(steps, decoder_input_ids)

    def compute_cross_attention(self, source: Tensor, decoder_input_ids: Tensor) -> Tensor:
        steps = self.unroll_decoder(self.start(source), decoder_input_ids)
        weights = torch.stack([step.attention_weights for step in steps], dim=1)
        return weights[:, None, None]  # one layer, one head

    def step(self, state: RNNDecoderState, tokens: Tensor) -> tuple[Tensor, RNNDecoderState]:
        y = self.target_embedding(tokens).flatten(0, 1)
        step = self.advance(y, state.source, state.hidden_states)
        hidden = self.compute_head_input([step], tokens.reshape(-1, 1)).view(*tokens.shape, -1)
        head = state.head or self.head.build_shortlist_head()
        return head(hidden), RNNDecoderState(state.source, step.hidden_states, head)

    def reorder(
        self, state: RNNDecoderState, batch_indices: Tensor, beam_indices: Tensor
    ) -> RNNDecoderState:
        source, hidden_states, head = state
        batch_size = len(source.src_mask)
        beam_size = len(hidden_states[0]) // batch_size
        rows = (batch_indices[:, None] * beam_size + beam_indices).flatten()
        if len(batch_indices) < batch_size:
            source = EncoderOutput(*(tensor.index_select(0, batch_indices) for tensor in source))
        return RNNDecoderState(source, [h.index_select(0, rows) for h in hidden_states], head)

    def count_module_calls(self, source_length: float) -> dict[nn.Module, float]:
        """Return how often a pair uses each module that does not run once per target token."""
        call_counts: dict[nn.Module, float] = {}
        for module in self.children():
            if isinstance(module, RecurrentEncoder):
                call_counts[module] = source_length
            elif isinstance(module, DotAttention):
                call_counts[module.key] = source_length
            elif isinstance(module, Bridge):
                call_counts[module] = 1
        return call_counts

    def count_flops(self, vocab_size: float, source_length: float, target_length: float) -> float:
        use_counts: dict[Tensor, float] = {
            parameter: count
            for module, count in self.count_module_calls(source_length).items()
            for parameter in module.parameters()
        }
        for embedding in (self.source_embedding, self.target_embedding):
            use_counts[embedding.embed_tokens.weight] = 0  # a lookup is no product
        flops = 0.0
        for parameter in self.parameters():
            if parameter.dim() == 2 and parameter is not self.head.weight:
                flops += 2 * use_counts.get(parameter, target_length) * parameter.numel()
        width = self.settings.width
        if any(isinstance(module, DotAttention) for module in self.children()):
            flops += 4 * source_length * target_length * width  # the scores and the weighted sum
        return flops + 2 * target_length * width * vocab_size

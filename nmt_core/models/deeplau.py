"""DeepLAU: deep stacks of linear associative units (Wang et al. 2017)."""

import torch
from torch import Tensor

from nmt_core.layers.recurrent import RecurrentEncoder, StackedRNNCell
from nmt_core.layers.recurrent_attention import AdditiveAttention, EncoderOutput
from nmt_core.models.recurrent import DecoderStepOutput, RecurrentModel, RNNDecoderState
from nmt_core.settings.models import RecurrentSettings


class DeepLAU(RecurrentModel):
    """Encoder layers alternate in direction, and the last decoder layer alone predicts.

    The attention query is the first decoder layer's state with the last token's embedding. With
    `cell="gru"` this is the paper's baseline.
    """

    def __init__(self, settings: RecurrentSettings, vocab_size: int) -> None:
        super().__init__(settings, vocab_size)
        directions = ["backward" if i % 2 else "forward" for i in range(settings.encoder_layers)]
        self.encoder = RecurrentEncoder(settings, directions)
        self.attend = AdditiveAttention(settings.width, query_size=2 * settings.width)
        self.decoder = StackedRNNCell(settings, input_size=2 * settings.width)

    def encode(self, x: Tensor, src_mask: Tensor) -> RNNDecoderState:
        hidden_states = [x.new_zeros(len(x), self.decoder.state_size) for _ in self.decoder.cells]
        source = self.attend.compute_proj_keys(self.encoder(x, src_mask), src_mask)
        return RNNDecoderState(source, hidden_states)

    def advance(
        self, y: Tensor, source: EncoderOutput, hidden_states: list[Tensor]
    ) -> DecoderStepOutput:
        query = torch.cat([self.decoder.get_output(hidden_states[0]), y], dim=1)
        context, weights = self.attend(query, source)
        output, hidden_states = self.decoder(torch.cat([context, y], dim=1), hidden_states)
        return DecoderStepOutput(output, hidden_states, weights)

"""The attention RNN of "learning to align and translate" (Bahdanau et al. 2015)."""

import torch
from torch import Tensor

from nmt_core.layers.recurrent import Bridge, Maxout, RecurrentEncoder, StackedRNNCell
from nmt_core.layers.recurrent_attention import AdditiveAttention, EncoderOutput
from nmt_core.models.recurrent import DecoderStepOutput, RecurrentModel, RNNDecoderState
from nmt_core.settings.models import RecurrentSettings


class Bahdanau(RecurrentModel):
    """Attend with the previous hidden state, then update it (appendix A.2).

    The two directions of the encoder share the width, and s_0 is made from both halves of h_1.
    The GRU is torch's, which applies the reset gate after the matrix product.
    """

    def __init__(self, settings: RecurrentSettings, vocab_size: int) -> None:
        super().__init__(settings, vocab_size)
        self.encoder = RecurrentEncoder(settings, ["bidirectional"] * settings.encoder_layers)
        self.attend = AdditiveAttention(settings.width)
        self.decoder = StackedRNNCell(settings, input_size=2 * settings.width)
        self.bridge = Bridge(self.decoder)
        self.maxout = Maxout(3 * settings.width, settings.width)

    def encode(self, x: Tensor, src_mask: Tensor) -> RNNDecoderState:
        encoder_states = self.encoder(x, src_mask)
        source = self.attend.compute_proj_keys(encoder_states, src_mask)
        # The backward half of h_1 depends on the whole sentence.
        return RNNDecoderState(source, self.bridge.init_states(encoder_states[:, 0]))

    def advance(
        self, y: Tensor, source: EncoderOutput, hidden_states: list[Tensor]
    ) -> DecoderStepOutput:
        context, weights = self.attend(self.decoder.get_top_output(hidden_states), source)
        output, hidden_states = self.decoder(torch.cat([y, context], dim=1), hidden_states)
        return DecoderStepOutput(torch.cat([output, y, context], dim=1), hidden_states, weights)

    def read_out(self, features: Tensor) -> Tensor:
        return self.maxout(features)

"""Global attention with input feeding (Luong et al. 2015)."""

import torch
from torch import Tensor, nn

from nmt_core.layers.recurrent import Bridge, RecurrentEncoder, StackedRNNCell
from nmt_core.layers.recurrent_attention import ATTENTION_CLASSES, EncoderOutput
from nmt_core.models.recurrent import DecoderStepOutput, RecurrentModel, RNNDecoderState
from nmt_core.settings.models import LuongSettings


class Luong(RecurrentModel):
    """Update the hidden state, then attend with it (sections 3.1 and 3.3).

    The paper's encoder is unidirectional, over the reversed source. Here the first layer is
    bidirectional, as in GNMT (Wu et al. 2016), and the decoder's initial states come from h_1.
    """

    def __init__(self, settings: LuongSettings, vocab_size: int) -> None:
        super().__init__(settings, vocab_size)
        width = settings.width
        self.input_feeding = settings.input_feeding
        directions = ["bidirectional"] + ["forward"] * (settings.encoder_layers - 1)
        self.encoder = RecurrentEncoder(settings, directions)
        self.attend = ATTENTION_CLASSES[settings.attention_score](width)
        self.decoder = StackedRNNCell(settings, 2 * width if settings.input_feeding else width)
        self.bridge = Bridge(self.decoder)
        self.attentional_proj = nn.Linear(2 * width, width)  # W_c

    def encode(self, x: Tensor, src_mask: Tensor) -> RNNDecoderState:
        encoder_states = self.encoder(x, src_mask)
        attentional_state = torch.zeros_like(encoder_states[:, 0])
        hidden_states = [attentional_state, *self.bridge.init_states(encoder_states[:, 0])]
        source = self.attend.compute_proj_keys(encoder_states, src_mask)
        return RNNDecoderState(source, hidden_states)

    def advance(
        self, y: Tensor, source: EncoderOutput, hidden_states: list[Tensor]
    ) -> DecoderStepOutput:
        attentional_state, *cell_states = hidden_states
        cell_input = torch.cat([y, attentional_state], dim=1) if self.input_feeding else y
        output, cell_states = self.decoder(cell_input, cell_states)
        context, weights = self.attend(output, source)
        attentional_state = self.attentional_proj(torch.cat([context, output], 1)).tanh()  # eq. 5
        return DecoderStepOutput(attentional_state, [attentional_state, *cell_states], weights)

"""The encoder-decoder with one fixed context vector for the whole source (Cho et al. 2014)."""

import torch
from torch import Tensor, nn

from nmt_core.layers.recurrent import Bridge, Maxout, RecurrentEncoder, StackedRNNCell
from nmt_core.layers.recurrent_attention import EncoderOutput
from nmt_core.models.recurrent import DecoderStepOutput, RecurrentModel, RNNDecoderState
from nmt_core.settings.models import FixedContextSettings


class FixedContext(RecurrentModel):
    """c = tanh(V h_S) is concatenated to the input of every step, as in Bahdanau's baseline."""

    def __init__(self, settings: FixedContextSettings, vocab_size: int) -> None:
        super().__init__(settings, vocab_size)
        self.encoder = RecurrentEncoder(settings, ["forward"] * settings.encoder_layers)
        self.context_proj = nn.Linear(settings.width, settings.width)  # V
        self.decoder = StackedRNNCell(settings, input_size=2 * settings.width)
        self.bridge = Bridge(self.decoder)
        self.maxout = Maxout(3 * settings.width, settings.width)

    def encode(self, x: Tensor, src_mask: Tensor) -> RNNDecoderState:
        encoder_states = self.encoder(x, src_mask)
        rows, last_positions = torch.arange(len(x), device=x.device), src_mask.sum(dim=1) - 1
        context = self.context_proj(encoder_states[rows, last_positions]).tanh()  # [B, D]
        source = EncoderOutput(encoder_states, encoder_states, src_mask)
        return RNNDecoderState(source, [context, *self.bridge.init_states(context)])

    def advance(
        self, y: Tensor, source: EncoderOutput, hidden_states: list[Tensor]
    ) -> DecoderStepOutput:
        context, *cell_states = hidden_states  # there is no attention, so `source` is unused
        output, cell_states = self.decoder(torch.cat([y, context], dim=1), cell_states)
        features = torch.cat([output, y, context], dim=1)
        return DecoderStepOutput(features, [context, *cell_states], torch.empty(0))

    def read_out(self, features: Tensor) -> Tensor:
        return self.maxout(features)

    def count_module_calls(self, source_length: float) -> dict[nn.Module, float]:
        return super().count_module_calls(source_length) | {self.context_proj: 1}

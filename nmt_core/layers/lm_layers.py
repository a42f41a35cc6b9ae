"""Layers of the word-level language models, which process a long text one BPTT window at a time.

Each maps x [B, T, I] and its state after the previous window, or None, to its outputs [B, T, D]
and its state after this window.
"""

import torch
from torch import Tensor, nn

from nmt_core.layers.attention import Memory, MultiHeadAttention, causal_mask
from nmt_core.layers.dropout import DropConnect, Dropout
from nmt_core.layers.positions import get_sinusoid_table
from nmt_core.layers.transformer import EncoderLayer
from nmt_core.settings.models import TransformerSettings
from nmt_core.settings.word_lm import WordLMSettings

OutputAndState = tuple[Tensor, Tensor]


class ElmanLayer(nn.Module):
    """h_t = tanh(W x_t + U h_(t-1) + b) (Elman 1990; Mikolov et al. 2010 use a sigmoid)."""

    def __init__(self, settings: WordLMSettings, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.rnn = nn.RNN(input_size, hidden_size, batch_first=True)
        self.weight_drop = DropConnect(settings.weight_dropout)

    def forward(self, x: Tensor, state: Tensor | None) -> OutputAndState:
        return self.weight_drop.call_with_dropped_weights(self.rnn, x, state)


class LSTMLayer(nn.Module):
    """torch's fused LSTM, unless the hidden state has a dropout mask (Gal and Ghahramani 2016)."""

    def __init__(self, settings: WordLMSettings, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.rnn = nn.LSTM(input_size, hidden_size, batch_first=True)
        self.weight_drop = DropConnect(settings.weight_dropout)
        self.state_dropout = Dropout(settings.state_dropout)

    def forward(self, x: Tensor, state: Tensor | None) -> OutputAndState:
        h, c = x.new_zeros(2, 1, len(x), self.rnn.hidden_size) if state is None else state
        if self.state_dropout.active:
            return self.forward_unrolled(x, h[0], c[0])
        with torch.autocast("cpu", enabled=False):  # many CPUs have no 16-bit LSTM
            outputs, last_state = self.weight_drop.call_with_dropped_weights(self.rnn, x, (h, c))
        return outputs, torch.stack(last_state)

    def forward_unrolled(self, x: Tensor, h: Tensor, c: Tensor) -> OutputAndState:
        """Compute `forward` step by step, from the hidden state `h` and cell state `c` [B, D]."""
        weight_ih, weight_hh, *biases = self.rnn.parameters()
        mask = self.state_dropout(torch.ones_like(h))
        weight_hh = self.weight_drop(weight_hh)
        outputs = []
        for input_term in (x @ weight_ih.T + sum(biases)).unbind(1):
            i, f, g, o = (input_term + (mask * h) @ weight_hh.T).chunk(4, dim=1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
            outputs.append(h)
        return torch.stack(outputs, dim=1), torch.stack([h, c])[:, None]


class RecurrentHighwayLayer(nn.Module):
    """The recurrent highway network (Zilly et al. 2017): `depth` highway layers in each step."""

    def __init__(self, settings: WordLMSettings, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.input_proj = nn.Linear(input_size, 2 * hidden_size, bias=False)
        self.hidden_proj = nn.ModuleList(
            nn.Linear(hidden_size, 2 * hidden_size) for _ in range(settings.depth)
        )
        self.state_dropout = Dropout(settings.state_dropout)

    def forward(self, x: Tensor, state: Tensor | None) -> OutputAndState:
        h = x.new_zeros(len(x), self.hidden_size) if state is None else state
        mask = self.state_dropout(torch.ones_like(h))
        outputs = []
        for input_term in self.input_proj(x).unbind(1):
            for depth, projection in enumerate(self.hidden_proj):
                preactivation = projection(mask * h)
                if depth == 0:
                    preactivation = preactivation + input_term
                candidate, gate = preactivation.chunk(2, dim=1)
                h = h + (gate - 2).sigmoid() * (candidate.tanh() - h)  # the gate starts near 0
            outputs.append(h)
        return torch.stack(outputs, dim=1), h


class SRULayer(nn.Module):
    """The simple recurrent unit (Lei et al. 2018), whose recurrence is element-wise."""

    def __init__(self, settings: WordLMSettings, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.input_proj = nn.Linear(input_size, 3 * hidden_size)
        self.skip: nn.Module = nn.Identity()
        if input_size != hidden_size:
            self.skip = nn.Linear(input_size, hidden_size, bias=False)
        self.forget = nn.Parameter(torch.zeros(hidden_size))  # v_f
        self.reset = nn.Parameter(torch.zeros(hidden_size))  # v_r

    def forward(self, x: Tensor, state: Tensor | None) -> OutputAndState:
        candidates, forget_inputs, reset_inputs = self.input_proj(x).chunk(3, dim=2)
        c = torch.zeros_like(candidates[:, 0]) if state is None else state
        cell_states = [c]
        for candidate, forget_input in zip(
            candidates.unbind(1), forget_inputs.unbind(1), strict=True
        ):
            f = (forget_input + self.forget * c).sigmoid()
            c = candidate + f * (c - candidate)
            cell_states.append(c)
        all_c = torch.stack(cell_states, dim=1)  # [B, T + 1, D]
        r = (reset_inputs + self.reset * all_c[:, :-1]).sigmoid()
        return r * all_c[:, 1:] + (1 - r) * self.skip(x), c


class XLAttention(MultiHeadAttention):
    """Query i scores key j as ((q_i + u) · k_j + (q_i + v) · W R_(i-j)) / √d (Dai et al. 2019)."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width, heads)
        self.position_proj = nn.Linear(width, width, bias=False)
        self.u = nn.Parameter(torch.zeros(width))  # the global content bias
        self.v = nn.Parameter(torch.zeros(width))  # the global position bias

    def project_query(
        self, x: Tensor, memory: Memory, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        q, length = self.q_proj(x), memory.length
        sinusoids = get_sinusoid_table(length, x)[None, :length]
        position_keys = self._split_heads(self.position_proj(sinusoids))
        d_k = position_keys.size(-1)
        distance_scores = self._split_heads(q + self.v) @ position_keys.mT / d_k**0.5
        key_positions = torch.arange(length, device=x.device)
        distances = (key_positions[-x.size(1) :, None] - key_positions).clamp(min=0)  # [T, S]
        bias = distance_scores.gather(3, distances.expand_as(distance_scores))
        if mask is not None:
            bias = bias.masked_fill(~mask, -torch.inf)
        return self._split_heads(q + self.u), bias


class TransformerXLLayer(EncoderLayer):
    """A causal Transformer layer whose state is its last `memory_length` inputs."""

    def __init__(self, settings: WordLMSettings, input_size: int, hidden_size: int) -> None:
        layer_settings = TransformerSettings(
            width=hidden_size,
            heads=settings.heads,
            feed_forward=settings.feed_forward or 4 * hidden_size,
            dropout=settings.dropout,
        )
        super().__init__(layer_settings)
        self.self_attention = XLAttention(hidden_size, settings.heads)
        self.memory_length = settings.memory

    def forward(self, x: Tensor, state: Tensor | None) -> OutputAndState:  # type: ignore[override]
        key_value_states = x if state is None else torch.cat([state, x], dim=1)
        length = key_value_states.size(1)
        mask = causal_mask(length, x.device)[-x.size(1) :]
        output = super().forward(x, mask, key_value_states)
        return output, key_value_states[:, max(0, length - self.memory_length) :].detach()


LM_LAYER_CLASSES = {
    "elman": ElmanLayer,
    "lstm": LSTMLayer,
    "rhn": RecurrentHighwayLayer,
    "sru": SRULayer,
    "transformer-xl": TransformerXLLayer,
}

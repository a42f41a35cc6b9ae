"""Recurrent cells, and the stacked encoders and decoders that are made of them.

A cell maps an input [N, I] and its hidden state to its next hidden state. The first D columns of
a state are the cell's output; an LSTM keeps its cell state in D more.
"""

import torch
from torch import Tensor, nn

from nmt_core.layers.dropout import Dropout
from nmt_core.settings.models import RecurrentSettings


class LSTMCell(nn.LSTMCell):
    """torch's LSTM cell, with h and c concatenated into one state [N, 2D]."""

    def forward(self, x: Tensor, state: Tensor) -> Tensor:  # type: ignore[override]
        """Return the next state [N, 2D], given the input `x` [N, I]."""
        h, c = state.chunk(2, dim=1)
        return torch.cat(super().forward(x, (h, c)), dim=1)


class LAUCell(nn.Module):
    """The linear associative unit (Wang et al. 2017).

    It is a GRU with a gated linear path from input to output, along which gradients cross a deep
    stack without passing through a tanh.
    """

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.input_proj = nn.Linear(input_size, 5 * hidden_size)
        self.hidden_proj = nn.Linear(hidden_size, 4 * hidden_size, bias=False)

    @property
    def recurrent_weights(self) -> list[Tensor]:
        """The matrices that DropConnect masks."""
        return [self.hidden_proj.weight]

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        """Return the next hidden state [N, D], given the input `x` [N, I] and the state `h`."""
        size = self.hidden_size
        gates_x, candidate_x, linear_path = self.input_proj(x).split([3 * size, size, size], dim=1)
        gates_h, candidate_h = self.hidden_proj(h).split([3 * size, size], dim=1)
        r, z, g = (gates_x + gates_h).sigmoid().chunk(3, dim=1)  # reset, update and linear gates
        candidate = ((1 - r) * candidate_x + r * candidate_h).tanh()
        return (1 - g) * ((1 - z) * h + z * candidate) + g * linear_path


class LAU(LAUCell):
    """`LAUCell` unrolled over a sequence, with the interface of `nn.GRU`."""

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """Return all hidden states [B, S, D] for `x` [B, S, I], and the last one [B, D]."""
        h = x.new_zeros(len(x), self.hidden_size)
        hidden_states = []
        for x_t in x.unbind(1):
            h = super().forward(x_t, h)
            hidden_states.append(h)
        return torch.stack(hidden_states, dim=1), h


def reverse_padded_sequence(x: Tensor, src_mask: Tensor) -> Tensor:
    """Reverse each sentence of `x` [B, S, D]. Padding, False in `src_mask` [B, S], stays last."""
    positions = torch.arange(x.size(1), device=x.device)
    lengths = src_mask.sum(dim=1, keepdim=True)
    indices = torch.where(src_mask, lengths - 1 - positions, positions)
    return x.gather(1, indices[:, :, None].expand_as(x))


def build_rnn(cell: str, input_size: int, hidden_size: int) -> nn.Module:
    """Return a one-layer, batch-first RNN of `cell`, which is "gru", "lstm" or "lau"."""
    if cell == "lau":
        return LAU(input_size, hidden_size)
    rnn_class = nn.GRU if cell == "gru" else nn.LSTM
    return rnn_class(input_size, hidden_size, batch_first=True)


class RNNEncoderLayer(nn.Module):
    """One encoder layer, whose `direction` is "forward", "backward" or "bidirectional".

    Each direction of a bidirectional layer gets half the width. In either direction padding is
    processed last, so it never affects the hidden state of a token.
    """

    def __init__(self, cell: str, width: int, direction: str) -> None:
        super().__init__()
        directions = {"forward": [False], "backward": [True], "bidirectional": [False, True]}
        self.is_reversed = directions[direction]  # for each of the `rnns`
        hidden_size = width // len(self.is_reversed)
        self.rnns = nn.ModuleList(build_rnn(cell, width, hidden_size) for _ in self.is_reversed)

    def forward(self, x: Tensor, src_mask: Tensor) -> Tensor:
        """Return the hidden states [B, S, D] of `x` [B, S, D]. `src_mask` is False on padding."""
        x = x.to(next(self.parameters()).dtype)
        outputs = []
        with torch.autocast("cpu", enabled=False):  # many CPUs have no 16-bit LSTM
            for rnn, is_reversed in zip(self.rnns, self.is_reversed, strict=True):
                if is_reversed:
                    output, _ = rnn(reverse_padded_sequence(x, src_mask))
                    outputs.append(reverse_padded_sequence(output, src_mask))
                else:
                    output, _ = rnn(x)
                    outputs.append(output)
        return torch.cat(outputs, dim=2)


class RecurrentEncoder(nn.Module):
    """One layer for each of `directions`, with optional residual connections (Wu et al. 2016)."""

    def __init__(self, settings: RecurrentSettings, directions: list[str]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            RNNEncoderLayer(settings.cell, settings.width, direction) for direction in directions
        )
        self.dropout = Dropout(settings.dropout)
        self.residual = settings.residual

    def forward(self, x: Tensor, src_mask: Tensor) -> Tensor:
        """Return the last layer's hidden states [B, S, D] for the embeddings `x` [B, S, D]."""
        for index, layer in enumerate(self.layers):
            output = layer(self.dropout(x) if index > 0 else x, src_mask)
            x = x + output if self.residual and index > 0 else output
        return x


class StackedRNNCell(nn.Module):
    """The decoder's cells, one for each layer, advanced by one token in each call."""

    def __init__(self, settings: RecurrentSettings, input_size: int) -> None:
        super().__init__()
        cell_class = {"gru": nn.GRUCell, "lstm": LSTMCell, "lau": LAUCell}[settings.cell]
        input_sizes = [input_size] + [settings.width] * (settings.decoder_layers - 1)
        self.cells = nn.ModuleList(cell_class(size, settings.width) for size in input_sizes)
        self.width = settings.width
        self.state_size = 2 * settings.width if settings.cell == "lstm" else settings.width
        self.dropout = Dropout(settings.dropout)
        self.residual = settings.residual

    def forward(self, x: Tensor, hidden_states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Return the last layer's output [N, D] for the input `x` [N, I], and the next states."""
        next_states = []
        for index, (cell, state) in enumerate(zip(self.cells, hidden_states, strict=True)):
            next_state = cell(self.dropout(x) if index > 0 else x, state)
            next_states.append(next_state)
            output = self.get_output(next_state)
            x = x + output if self.residual and index > 0 else output
        return x, next_states

    def get_top_output(self, hidden_states: list[Tensor]) -> Tensor:
        """Return the output [N, D] in the last layer's entry of `hidden_states`."""
        return self.get_output(hidden_states[len(self.cells) - 1])

    def get_output(self, state: Tensor) -> Tensor:
        """Return the output h [N, D] in one layer's `state`, without an LSTM's cell state."""
        return state if self.state_size == self.width else state[:, : self.width]


class Bridge(nn.Linear):
    """s_0 = tanh(W summary): the decoder's initial hidden states."""

    def __init__(self, decoder: StackedRNNCell) -> None:
        super().__init__(decoder.width, len(decoder.cells) * decoder.state_size)
        self.state_size = decoder.state_size

    def init_states(self, summary: Tensor) -> list[Tensor]:
        """Return each decoder layer's initial state, from the source's `summary` [B, D]."""
        return list(self(summary).tanh().split(self.state_size, dim=1))


class Maxout(nn.Linear):
    """A linear layer of twice the width, then the maximum of each pair (Goodfellow et al. 2013)."""

    def __init__(self, input_size: int, width: int) -> None:
        super().__init__(input_size, 2 * width)

    def forward(self, x: Tensor) -> Tensor:
        """Map `x` [..., input_size] to [..., width]."""
        first, second = super().forward(x).chunk(2, dim=-1)
        return torch.maximum(first, second)


def flatten_rnn_parameters(model: nn.Module) -> None:
    """Move the weights of each RNN in `model` into one buffer, as cuDNN requires.

    Call it on a `deepcopy`, whose weights are separate tensors: otherwise cuDNN warns and copies
    them in every forward pass. It does nothing on other devices.
    """
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()

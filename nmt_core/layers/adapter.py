"""The interface of a module that extends a recurrent decoder with more context."""

from torch import Tensor, nn


class DecoderAdapter(nn.Module):
    """Adds an input to the decoder's cell before each step, or transforms its output after it.

    `adapter_state` [N, ...] is the adapter's own recurrent state.
    """

    has_context = True  # False if `compute_context` is not implemented

    def compute_context(
        self, y: Tensor, s: Tensor, c: Tensor, adapter_state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return a further context vector [N, D] for the cell, and the next `adapter_state`.

        `y` is the last token's embedding, `s` the decoder's previous hidden state and `c` the
        attention's context vector, each [N, D].
        """
        raise NotImplementedError

    def transform_output(self, output: Tensor, c: Tensor, adapter_state: Tensor) -> Tensor:
        """Return what replaces the cell's `output` [N, D], given the context vector `c` [N, D]."""
        return output

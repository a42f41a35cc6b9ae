"""The base of the families that extend Bahdanau's model or DeepLAU with a `DecoderAdapter`."""

from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from nmt_core.data.batching import TranslationBatch
from nmt_core.layers.adapter import DecoderAdapter
from nmt_core.layers.recurrent import StackedRNNCell
from nmt_core.losses.cross_entropy import CrossEntropy
from nmt_core.models.bahdanau import Bahdanau
from nmt_core.models.base import TrainingStage
from nmt_core.models.deeplau import DeepLAU
from nmt_core.models.recurrent import RecurrentModel, RNNDecoderState
from nmt_core.settings.models import AugmentedRNNSettings, ModelSettings

BASE_MODELS: dict[str, type[RecurrentModel]] = {"bahdanau": Bahdanau, "deeplau": DeepLAU}


class AugmentedDecoder(StackedRNNCell):
    """The decoder's cells with an adapter, whose state follows theirs in `hidden_states`.

    The papers give the cell more input weights for the adapter's context. We add it to the
    existing input through a projection that starts at zero, which works for every kind of cell.
    """

    def __init__(
        self, settings: AugmentedRNNSettings, adapter_class: Callable[[Any], DecoderAdapter]
    ) -> None:
        super().__init__(settings, input_size=2 * settings.width)
        self.is_deeplau = settings.base == "deeplau"
        self.adapter = adapter_class(settings)
        self.adapter_proj = None
        if self.adapter.has_context:
            self.adapter_proj = nn.Linear(settings.width, 2 * settings.width, bias=False)
            nn.init.zeros_(self.adapter_proj.weight)

    def forward(self, x: Tensor, hidden_states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Run one step on `x` [N, 2D]. Without an adapter state, it is the base model's step."""
        if len(hidden_states) == len(self.cells):
            return super().forward(x, hidden_states)
        *cell_states, adapter_state = hidden_states
        if self.is_deeplau:
            context, y = x.chunk(2, dim=1)
            query_state = cell_states[0]
        else:
            y, context = x.chunk(2, dim=1)
            query_state = cell_states[-1]

        if self.adapter_proj:
            adapter_context, adapter_state = self.adapter.compute_context(
                y, self.get_output(query_state), context, adapter_state
            )
            x = x + self.adapter_proj(adapter_context)
        output, cell_states = super().forward(x, cell_states)
        output = self.adapter.transform_output(output, context, adapter_state)
        return output, [*cell_states, adapter_state]


class AugmentedRNN(RecurrentModel):
    """A mixin for either of the `BASE_MODELS`. `from_settings` combines the two classes."""

    settings: Any
    decoder: Any
    adapter_class: ClassVar[type[DecoderAdapter]]

    def __init__(self, settings: AugmentedRNNSettings, vocab_size: int) -> None:
        super().__init__(settings, vocab_size)
        self.decoder = AugmentedDecoder(settings, self.adapter_class)
        self.adapter_enabled = True

    @classmethod
    def from_settings(cls, settings: AugmentedRNNSettings, vocab_size: int) -> "AugmentedRNN":
        """Return a new model of this family, on the base model `settings.base`."""
        return _combine_classes(cls, BASE_MODELS[settings.base])(settings, vocab_size)

    def init_base_state(self, source: Tensor) -> RNNDecoderState:
        """Return the base model's initial state for `source` [B, S], without the adapter's."""
        return super().start(source)

    def select_current_sentence(self, source: Tensor) -> Tensor:
        """Return the ids in `source` [B, S] of the sentence to translate."""
        return source

    def init_adapter_state(self, source: Tensor, base_state: RNNDecoderState) -> Tensor:
        """Return the adapter's initial state [B, ...] for `source` [B, S]; by default, zeros."""
        return torch.zeros_like(base_state.source.states[:, 0])

    def start(self, source: Tensor) -> RNNDecoderState:
        state = self.init_base_state(self.select_current_sentence(source))
        if not self.adapter_enabled:
            return state
        adapter_state = self.init_adapter_state(source, state)
        return RNNDecoderState(state.source, [*state.hidden_states, adapter_state])

    def get_adapter_parameters(self) -> list[nn.Parameter]:
        """Return the parameters that the base model does not have."""
        parameters = list(self.decoder.adapter.parameters())
        if self.decoder.adapter_proj:
            parameters += self.decoder.adapter_proj.parameters()
        return parameters

    def get_parameters_except(self, excluded: list[nn.Parameter]) -> list[nn.Parameter]:
        """Return all parameters of the model that are not in `excluded`."""
        excluded_set = set(excluded)
        return [parameter for parameter in self.parameters() if parameter not in excluded_set]

    def build_base_stages(
        self, criterion: CrossEntropy, init: ModelSettings | None
    ) -> list[TrainingStage]:
        """Return the stage that trains the base model alone; none if there is a model `init`."""

        def compute_base_loss(model: AugmentedRNN, batch: TranslationBatch) -> Tensor:
            model.adapter_enabled = False
            try:
                return criterion(model, batch)
            finally:
                model.adapter_enabled = True

        if init:
            return []
        parameters = self.get_parameters_except(self.get_adapter_parameters())
        return [TrainingStage("the base", self.settings.base_share, parameters, compute_base_loss)]


@cache
def _combine_classes(mixin: type, base: type) -> Any:
    """Return the class that `class Name(mixin, base): pass` would define."""
    return type(base)(f"{base.__name__}{mixin.__name__}", (mixin, base), {})

"""The settings of `nmt system` and `nmt rerank`, other than those of their models."""

from dataclasses import dataclass
from typing import Any, Literal

from nmt_core.settings.base import Settings, setting
from nmt_core.settings.training import FINE_TUNE_LR_SCALE

DEFAULT_NBEST = 20
BACK_TRANSLATION_SEARCHES: dict[str, dict[str, Any]] = {
    "beam": {"beam": 4},
    "greedy": {"beam": 1},
    "sample": {"sample": True},
}


@dataclass(frozen=True)
class RerankSettings(Settings):
    """Reranking"""

    nbest: int | None = setting(
        None,
        f"size of the n-best list to rerank (default: {DEFAULT_NBEST})",
        minimum=2,
        exclusive_maximum=1001,
    )

    @property
    def candidates(self) -> int:
        """The size of the n-best list."""
        return self.nbest or DEFAULT_NBEST


@dataclass(frozen=True)
class SystemSettings(RerankSettings):
    """The system"""

    members: int = setting(4, "number of models in the ensemble", minimum=1, exclusive_maximum=65)
    reversed_members: int = setting(
        1, "number of right-to-left models for reranking", exclusive_maximum=65
    )
    helper_share: float = setting(
        0.5, "budget of a model that only reranks, relative to an ensemble member's", minimum=0.01
    )
    back_translation: Literal["beam", "greedy", "sample"] = setting(
        "beam", "decoding method for back-translating --mono"
    )
    fine_tune_share: float = setting(
        0.5, "maximum fine-tuning updates, as a fraction of training's", minimum=1e-6
    )
    fine_tune_rate: float = setting(
        FINE_TUNE_LR_SCALE, "fine-tuning learning rate, as a fraction of training's", minimum=1e-6
    )

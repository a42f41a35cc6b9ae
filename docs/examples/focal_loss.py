"""Train with focal loss (Lin et al. 2017), and log the largest gradient norm so far."""

from typing import Any

from torch import Tensor

import nmt_core
from nmt_core.data.batching import TranslationBatch
from nmt_core.models.base import SequenceModel
from nmt_core.training.trainer import Trainer


def compute_focal_loss(model: SequenceModel, batch: TranslationBatch) -> Tensor:
    """Return cross-entropy with each token weighted by (1 - p)², summed over the batch."""
    log_probs = model.score_targets(batch)  # [N]
    return -((1 - log_probs.exp()) ** 2 * log_probs).sum()


class MaxGradNormHook(nmt_core.Hook):
    def __init__(self) -> None:
        self.max_grad_norm = 0.0

    def on_step_end(self, trainer: Trainer) -> None:
        metrics = trainer.last_metrics
        self.max_grad_norm = max(self.max_grad_norm, float(metrics.grad_norm))
        if "valid" in metrics.extra_metrics:  # this update was validated, and will be logged
            metrics.extra_metrics["max_grad_norm"] = self.max_grad_norm

    def state_dict(self) -> dict[str, Any]:
        return {"max_grad_norm": self.max_grad_norm}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.max_grad_norm = state["max_grad_norm"]


if __name__ == "__main__":
    run = nmt_core.train(
        data="toy",
        out="with-focal-loss",
        steps=200,
        objective=compute_focal_loss,
        hooks=[MaxGradNormHook()],
    )
    print(run.log()[-1])

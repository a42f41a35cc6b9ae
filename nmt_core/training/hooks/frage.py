"""FRAGE: frequency-agnostic word embeddings, by adversarial training (Gong et al. 2018)."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from nmt_core.losses.cross_entropy import Objective
from nmt_core.training.trainer import Batch, Hook, Trainer

FREQUENT_WORD_FRACTION = 0.2
DISCRIMINATOR_LR = 0.5


def discriminator_loss(embeddings: Tensor, discriminator: Tensor, is_frequent: Tensor) -> Tensor:
    """Return L_D: the mean logistic loss on the frequent words, plus that on the rare words.

    `discriminator` [D + 1] holds the weights and bias that predict `is_frequent` [V] from
    `embeddings` [V, D].
    """
    logits = embeddings @ discriminator[:-1] + discriminator[-1]
    return softplus(-logits[is_frequent]).mean() + softplus(logits[~is_frequent]).mean()


class FRAGEHook(Hook):
    """As an objective, adds -λ L_D to `base_loss`. As a hook, trains the discriminator.

    `embeddings` [V, D] is the model's parameter, `token_counts` [V] decides which words are
    frequent, and `weight` is λ.
    """

    def __init__(
        self, base_loss: Objective, embeddings: Tensor, token_counts: Tensor, weight: float
    ) -> None:
        self.base_loss = base_loss
        self.embeddings = embeddings
        self.weight = weight
        frequency_rank = token_counts.argsort(descending=True, stable=True).argsort()
        self.is_frequent = frequency_rank < FREQUENT_WORD_FRACTION * len(token_counts)
        self.discriminator = embeddings.new_zeros(embeddings.size(1) + 1)

    def __call__(self, model: Any, batch: Batch) -> Tensor:
        """Return the loss of `model`, summed over the tokens of `batch`."""
        adversarial_loss = discriminator_loss(self.embeddings, self.discriminator, self.is_frequent)
        return self.base_loss(model, batch) - self.weight * batch.tokens * adversarial_loss

    def on_step_end(self, trainer: Trainer) -> None:
        """Take one SGD step on the discriminator, with the embeddings frozen."""
        parameters = self.discriminator.clone().requires_grad_()
        loss = discriminator_loss(self.embeddings.detach(), parameters, self.is_frequent)
        self.discriminator -= DISCRIMINATOR_LR * torch.autograd.grad(loss, parameters)[0]

    def state_dict(self) -> dict[str, Any]:
        return {"discriminator": self.discriminator}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.discriminator.copy_(state["discriminator"])

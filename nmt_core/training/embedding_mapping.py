"""A linear map from pre-trained word vectors to a trained model's embeddings (Wu et al. 2019).

It is trained on the words that have both, and then applied to words that the model never saw.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from nmt_core.data.checkpointable import Checkpointable
from nmt_core.settings.training import TrainingSettings
from nmt_core.training.trainer import Hook, Trainer

CRITIC_WEIGHT_LIMIT = 0.1  # weight clipping keeps the critic Lipschitz (Arjovsky et al. 2017)


@dataclass(frozen=True)
class EmbeddingPairs(Checkpointable):
    """The whole training set. It is both the only batch and the iterator that repeats it."""

    vectors: Tensor  # g [V, G], the pre-trained vectors
    targets: Tensor  # t [V, D], the model's embeddings
    has_target: Tensor  # [V], False for a word whose embedding was never trained
    tokens: int = 1  # the loss is already a mean
    epochs: float = 0.0

    def to(self, device: torch.device) -> Self:
        """Return this batch, which stays on the CPU with the mapper."""
        return self

    def next_update(self, rank: int, world_size: int) -> list[Self]:
        """Return the only batch."""
        return [self]


class EmbeddingMapper(nn.Module):
    """The generator G, its inverse G', and the Wasserstein critic D.

    G is initialized to the least-squares map of `pairs`. From a random initialization, the
    reconstruction loss can trap it in a reflection of the solution.
    """

    def __init__(self, pairs: EmbeddingPairs, mse_weight: float, adversarial_weight: float) -> None:
        super().__init__()
        self.mse_weight = mse_weight
        self.adversarial_weight = adversarial_weight
        vector_dim, embed_dim = pairs.vectors.size(1), pairs.targets.size(1)
        self.generator = nn.Linear(vector_dim, embed_dim, bias=False)
        self.inverse_generator = nn.Linear(embed_dim, vector_dim, bias=False)
        least_squares_map = torch.linalg.lstsq(
            pairs.vectors[pairs.has_target], pairs.targets[pairs.has_target], driver="gelsd"
        ).solution.T
        self.generator.weight.data.copy_(least_squares_map)
        self.inverse_generator.weight.data.copy_(least_squares_map.pinverse(0.01))
        self.critic = nn.Sequential(
            nn.Linear(embed_dim, embed_dim), nn.ReLU(), nn.Linear(embed_dim, 1)
        )

    def forward(self, pairs: EmbeddingPairs) -> Tensor:
        """Return L_MSE, L_G and L_D on the words that have a target, plus L_R on all words.

        L_G has no gradient for the critic and L_D none for the generator, so one optimizer step
        trains both.
        """
        mapped = self.generator(pairs.vectors)
        generated, targets = mapped[pairs.has_target], pairs.targets[pairs.has_target]
        frozen_critic = {name: p.detach() for name, p in self.critic.named_parameters()}
        generator_loss = -torch.func.functional_call(self.critic, frozen_critic, generated).mean()
        critic_loss = self.critic(generated.detach()).mean() - self.critic(targets).mean()
        loss = self.mse_weight * mse_loss(generated, targets)
        loss = loss + self.adversarial_weight * (generator_loss + critic_loss)
        return loss + mse_loss(self.inverse_generator(mapped), pairs.vectors)


class ClipCriticHook(Hook):
    """Clips the critic's weights to ±`CRITIC_WEIGHT_LIMIT` after each update."""

    def on_step_end(self, trainer: Trainer) -> None:
        for weight in trainer.model.get_submodule("critic").parameters():
            weight.data.clamp_(-CRITIC_WEIGHT_LIMIT, CRITIC_WEIGHT_LIMIT)


def train_embedding_map(
    pairs: EmbeddingPairs, fit: float = 1.0, adversarial: float = 0.0, steps: int = 400
) -> Tensor:
    """Train the map on `pairs` for `steps` updates, and return the mapped vectors G(g) [V, D].

    `fit` is the weight of the squared error, and `adversarial` that of the Wasserstein losses.
    """
    vector_std = pairs.vectors.std()
    target_std = pairs.targets[pairs.has_target].std()
    pairs = EmbeddingPairs(pairs.vectors / vector_std, pairs.targets / target_std, pairs.has_target)
    torch.manual_seed(0)
    model = EmbeddingMapper(pairs, fit, adversarial)
    settings = TrainingSettings(
        steps=steps, optimiser="adamw", learning_rate=0.003, weight_decay=0.0
    )
    Trainer(model, EmbeddingMapper.__call__, pairs, settings, {"clip": ClipCriticHook()}).train()
    return target_std * model.generator(pairs.vectors).detach()

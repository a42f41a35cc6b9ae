"""Reference networks: anchors that summarize the training data for a recurrent decoder.

This is our reading of RefNet (Fu et al. 2019). We could not check its equations.
"""

import torch
from torch import Tensor, nn

from nmt_core.layers.adapter import DecoderAdapter
from nmt_core.layers.recurrent_attention import AdditiveAttention
from nmt_core.settings.models import BRefNetSettings, MRefNetSettings


class LocalCoordinateCoding(nn.Module):
    """Represents a point as a weighted mean of C nearby anchors (Yu et al. 2009)."""

    def __init__(self, anchor_count: int, width: int) -> None:
        super().__init__()
        self.anchors = nn.Parameter(torch.empty(anchor_count, width))
        self.anchor_proj = nn.Linear(width, width)  # W
        self.query_proj = nn.Linear(width, width)  # U
        self.interaction_proj = nn.Linear(width, width)  # V
        self.w = nn.Parameter(torch.full([width], 3 * width**-0.5))
        self.init_anchors(0.5 * torch.randn(anchor_count, width))

    @torch.no_grad()
    def init_anchors(self, points: Tensor) -> None:
        """Set the anchors to `points` [C, D], and the score's argument to (v - m) ∘ (u - m).

        m is their mean, so a point u favours the anchors v on its side of m. From random weights,
        γ would be nearly the same for every point, and would change only slowly.
        """
        mean = points.mean(dim=0)
        variance = points.var(dim=0, correction=0).mean() + 1e-6
        self.anchors.copy_(points)
        for projection, diagonal in (
            (self.interaction_proj, torch.ones_like(mean)),
            (self.anchor_proj, -mean),
            (self.query_proj, -mean),
        ):
            projection.weight.copy_(diagonal.diag_embed() / variance)
            projection.bias.copy_(mean.square() / variance / 3)

    def forward(self, u: Tensor) -> Tensor:
        """Return γ [N, C] for points `u` [N, D]: softmax(w · tanh(W v_j + U u + V (v_j ∘ u)))."""
        v = self.anchors
        interaction = self.interaction_proj(v * u[:, None])
        hidden = interaction + self.anchor_proj(v) + self.query_proj(u)[:, None]
        return (hidden.tanh() @ self.w).softmax(dim=1)

    def loss(self, u: Tensor, locality_weight: float = 0.01) -> Tensor:
        """Return the reconstruction error [N] of `u` [N, D], plus the spread of its anchors."""
        gamma = self(u)
        reconstruction = gamma @ self.anchors
        spread = (gamma * (self.anchors - reconstruction[:, None]).square().sum(dim=2)).sum(dim=1)
        return (u - reconstruction).norm(dim=1) + locality_weight * spread


class MonolingualReferenceAdapter(DecoderAdapter):
    """M-RefNet: a second attention, over anchors that were fitted to the source sentences."""

    def __init__(self, settings: MRefNetSettings) -> None:
        super().__init__()
        width = settings.width
        self.local_coding = LocalCoordinateCoding(settings.anchors or 100, width)
        self.attend = AdditiveAttention(width, query_size=2 * width, hidden_size=max(2, width // 8))

    def compute_context(
        self, y: Tensor, s: Tensor, c: Tensor, adapter_state: Tensor
    ) -> tuple[Tensor, Tensor]:
        anchors = self.local_coding.anchors[None]  # [1, C, D]: every hypothesis attends to them
        mask = torch.ones_like(anchors[:, :, 0], dtype=torch.bool)
        anchor_memory = self.attend.compute_proj_keys(anchors, mask)
        context, _ = self.attend(torch.cat([s, c], dim=1), anchor_memory)
        return context, adapter_state


class BilingualReferenceAdapter(DecoderAdapter):
    """B-RefNet: predicts the next token's embedding as f = Σ γ_j(u) (A_j u + b_j).

    Each anchor has a linear regressor, which need be accurate only near it. The prediction is
    both the context vector and the adapter's state.
    """

    def __init__(self, settings: BRefNetSettings) -> None:
        super().__init__()
        anchor_count, anchor_width = settings.anchors or 30, settings.anchor_width
        self.local_coding = LocalCoordinateCoding(anchor_count, anchor_width)
        self.query_proj = nn.Linear(3 * settings.width, anchor_width)
        self.anchor_regressors = nn.Linear(
            anchor_count * (anchor_width + 1), settings.width, bias=False
        )  # all [A_j b_j], concatenated

    def project_query(self, y: Tensor, s: Tensor, c: Tensor) -> Tensor:
        """Return the point u [N, anchor_width] for the arguments of `compute_context`."""
        return self.query_proj(torch.cat([y, s, c], dim=1)).tanh()

    def compute_context(
        self, y: Tensor, s: Tensor, c: Tensor, adapter_state: Tensor
    ) -> tuple[Tensor, Tensor]:
        u = self.project_query(y, s, c)
        gamma = self.local_coding(u)
        weighted_inputs = gamma[:, :, None] * nn.functional.pad(u, (0, 1), value=1)[:, None]
        predicted_embedding = self.anchor_regressors(weighted_inputs.flatten(1))
        return predicted_embedding, predicted_embedding

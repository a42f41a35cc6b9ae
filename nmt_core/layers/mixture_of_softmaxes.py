"""Output layers that break the softmax bottleneck: their log-probabilities can exceed rank D."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from nmt_core.layers.chunked_loss import compute_chunked_loss
from nmt_core.layers.dropout import Dropout
from nmt_core.layers.output import CandidateSet, SoftmaxHead
from nmt_core.settings.models import HeadSettings


def sigsoftmax_logits(z: Tensor) -> Tensor:
    """Return log(exp(z) sigmoid(z)), whose softmax is the sigsoftmax of `z` (Kanai et al. 2018)."""
    return z + nn.functional.logsigmoid(z)


def compute_balance_loss(mixture_weights: Tensor) -> Tensor:
    """Return (std / mean)² of the column sums of `mixture_weights` [N, K] (Takase et al. 2018)."""
    totals = mixture_weights.sum(dim=0)
    return totals.var(correction=0) / totals.mean().square()


class MixtureOfSoftmaxes(SoftmaxHead):
    """p = Σ_k π_k softmax(W c_k + b), with c_k = tanh(W_k h + b_k) and π = softmax(W_π h).

    That is MoS (Yang et al. 2018). With the direct output connection (DOC), some c_k come from the
    penultimate layer (Takase et al. 2018). With no components, as for a plain sigsoftmax, c = h.

    The papers do not `normalize` the c_k. Without that, tanh keeps the logits small and the
    predictions near uniform for most of a short run.
    """

    def __init__(
        self,
        settings: HeadSettings,
        vocab_size: int,
        width: int,
        last_width: int,
        penultimate_width: int,
        learned_bias: bool,
        normalize: bool,
    ) -> None:
        super().__init__(vocab_size, width, learned_bias)
        self.last_width = last_width
        self.balance_weight = settings.balance
        self.dropout = Dropout(settings.component_dropout)
        self.logit_transform = sigsoftmax_logits if settings.sigsoftmax else nn.Identity()
        component_count = settings.components + settings.lower_components
        self.prior: nn.Linear | None = None
        self.latent_proj: nn.Module = nn.Identity()
        self.norm: nn.Module = nn.Identity()
        self.lower_latent_proj: nn.Linear | None = None
        if component_count:
            self.prior = nn.Linear(last_width, component_count, bias=False)
            self.latent_proj = nn.Linear(last_width, settings.components * width)
            self.norm = nn.LayerNorm(width) if normalize else nn.Identity()
        if settings.lower_components:
            self.lower_latent_proj = nn.Linear(penultimate_width, settings.lower_components * width)

    def select_input(self, last_output: Tensor, penultimate_output: Tensor) -> Tensor:
        if self.lower_latent_proj:
            return torch.cat([last_output, penultimate_output], dim=-1)
        return last_output

    def compute_components(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Return the latent vectors c [..., K, D] and log π [..., K] for `hidden`."""
        if self.prior is None:
            return hidden[..., None, :], torch.zeros_like(hidden[..., :1])
        last_output = hidden[..., : self.last_width]
        penultimate_output = hidden[..., self.last_width :]
        c = self.latent_proj(last_output)
        if self.lower_latent_proj:
            c = torch.cat([c, self.lower_latent_proj(penultimate_output)], dim=-1)
        c = self.dropout(self.norm(c.tanh().unflatten(-1, (-1, self.weight.size(1)))))
        return c, self.logit_transform(self.prior(last_output)).log_softmax(dim=-1)

    def forward(self, hidden: Tensor) -> Tensor:
        c, log_pi = self.compute_components(hidden)
        logits = self.logit_transform(nn.functional.linear(c, self.weight, self.bias))
        return (log_pi[..., None] + logits.log_softmax(dim=-1)).logsumexp(dim=-2)

    def log_prob(self, hidden: Tensor, targets: Tensor) -> Tensor:
        chunks = zip(hidden.split(32), targets.split(32), strict=True)
        return torch.cat([self(h).gather(1, y[:, None])[:, 0] for h, y in chunks])

    def compute_candidate_loss(
        self, candidates: CandidateSet, hidden: Tensor, label_smoothing: float
    ) -> Tensor:
        """Return the summed loss, holding the [K, V] logits of only a few positions at a time.

        Each component is smoothed separately, weighted by π_k, so the mixture itself is needed
        at the targets alone.
        """

        def compute_chunk_loss(
            rows: slice, weight: Tensor, c: Tensor, log_pi: Tensor, bias: Tensor
        ) -> Tensor:
            logits = self.logit_transform(nn.functional.linear(c[rows], weight, bias))
            log_probs = (logits + candidates.logit_correction).log_softmax(dim=-1)  # [n, K, V]
            targets = candidates.labels[rows, None, None].expand(-1, c.size(1), 1)
            nll = -(log_pi[rows] + log_probs.gather(2, targets)[:, :, 0]).logsumexp(dim=1).sum()
            if not label_smoothing:
                return nll
            uniform_loss = -(log_pi[rows].exp() * log_probs.mean(dim=2)).sum()
            return (1 - label_smoothing) * nll + label_smoothing * uniform_loss

        c, log_pi = self.compute_components(hidden)
        weight, bias = candidates._replace(logit_correction=0.0).select_parameters(self)
        balance_loss = self.balance_weight * len(hidden) * compute_balance_loss(log_pi.exp())
        return compute_chunked_loss(compute_chunk_loss, weight, c, log_pi, bias) + balance_loss

    def build_shortlist_head(self) -> Callable[[Tensor], Tensor]:
        return self


def build_head(
    settings: HeadSettings,
    vocab_size: int,
    width: int,
    last_width: int | None = None,
    penultimate_width: int | None = None,
    learned_bias: bool = False,
    normalize: bool = True,
) -> SoftmaxHead:
    """Return the output layer that `settings` describe, for embeddings of size `width`.

    `last_width` and `penultimate_width` are the sizes of the model's last two layers, if they
    differ from `width`. `learned_bias` and `normalize` are passed to the layer.
    """
    if settings.uses_standard_softmax:
        return SoftmaxHead(vocab_size, width, learned_bias)
    input_widths = last_width or width, penultimate_width or width
    return MixtureOfSoftmaxes(settings, vocab_size, width, *input_widths, learned_bias, normalize)

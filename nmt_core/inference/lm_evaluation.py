"""Test-time adaptation: Monte Carlo dropout, dynamic evaluation and the neural cache.

Each method scores every token of `text` [B, T + 1] after the first.
"""

import copy
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from nmt_core.layers.dropout import Dropout
from nmt_core.layers.recurrent import flatten_rnn_parameters
from nmt_core.models.word_model import ScoredBatches, WordLanguageModel
from nmt_core.settings.word_lm import EvaluationSettings

DAMPING = 0.1  # ε, relative to the average RMS gradient
MASKED_SCORE = -1e30


def evaluate_mc_dropout(model: WordLanguageModel, text: Tensor, sample_count: int) -> Tensor:
    """Return the log [B·T] of the mean probability over `sample_count` passes with dropout.

    This is Monte Carlo dropout (Gal and Ghahramani 2016).
    """
    stochastic_model = copy.deepcopy(model).train()
    flatten_rnn_parameters(stochastic_model)
    log_total = torch.tensor(-math.inf, device=text.device)
    with torch.random.fork_rng([text.device] if text.is_cuda else []):
        torch.manual_seed(0)
        for _ in range(sample_count):
            log_total = stochastic_model.score_streams(text).logaddexp(log_total)
    return log_total - math.log(sample_count)


def evaluate_dynamic(
    trained_model: WordLanguageModel,
    grad_mean_squares: Mapping[str, Tensor],
    text: Tensor,
    settings: EvaluationSettings,
) -> ScoredBatches:
    """Score each segment of `text`, and then train a copy of `trained_model` on it.

    This is the RMS rule of Krause et al. (2018): θ ← θ - η g / (r + ε) + min(λ r, 1) (θ₀ - θ).
    r is the root of `grad_mean_squares`, divided by its mean so that η transfers between models.
    """
    model = copy.deepcopy(trained_model).train()  # cuDNN has no gradients in eval mode
    flatten_rnn_parameters(model)
    for module in model.modules():
        if isinstance(module, Dropout):
            module.p = 0.0
    parameters: Any = [model.get_parameter(name) for name in grad_mean_squares]
    initial_parameters = [parameter.detach().clone() for parameter in parameters]
    grad_rms = [mean_square.sqrt() for mean_square in grad_mean_squares.values()]
    mean_rms = torch.stack([rms.mean() for rms in grad_rms]).mean().clamp(min=1e-20)
    relative_rms = [(rms / mean_rms).to(text.device) for rms in grad_rms]
    step_sizes = [-settings.dynamic_rate / (r + DAMPING) for r in relative_rms]
    decay_rates = [(settings.dynamic_decay * r).clamp(max=1) for r in relative_rms]
    for log_probs, hidden in model.iter_bptt_log_probs(text, settings.dynamic_window):
        yield log_probs.detach(), hidden.detach()
        loss = -log_probs.sum() / settings.dynamic_window
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        with torch.no_grad():
            torch._foreach_lerp_(parameters, initial_parameters, decay_rates)
            torch._foreach_addcmul_(parameters, gradients, step_sizes)


def apply_neural_cache(
    batches: ScoredBatches, labels: Tensor, settings: EvaluationSettings
) -> Iterator[Tensor]:
    """Yield the log-probabilities of `batches`, interpolated with a cache (Grave et al. 2017).

    The cache attends to recent hidden states, and predicts the `labels` [T] that followed them.
    """
    start = 0
    keys = None
    for log_probs, hidden in batches:
        keys = hidden if keys is None else torch.cat([keys[-settings.cache :], hidden])
        end = start + len(hidden)
        query_positions = torch.arange(start, end, device=labels.device)
        key_positions = torch.arange(end - len(keys), end, device=labels.device)
        distances = query_positions[:, None] - key_positions
        is_cached = (distances > 0) & (distances <= settings.cache)  # stored only once scored
        scores = (settings.cache_sharpness * hidden @ keys.T).where(is_cached, MASKED_SCORE)
        is_same_label = labels[query_positions, None] == labels[key_positions]
        cache_probs = scores.softmax(dim=1).where(is_same_label, 0).sum(dim=1)
        weight = torch.where(query_positions > 0, settings.cache_share, 0.0)  # empty at first
        yield (log_probs + (1 - weight).log()).logaddexp((weight * cache_probs).log())
        start = end


def compute_log_probs(
    model: WordLanguageModel,
    grad_mean_squares: Mapping[str, Tensor],
    text: Tensor,
    settings: EvaluationSettings,
) -> Tensor:
    """Return the log-probabilities [T] of `text` [1, T + 1], by the methods of `settings`."""
    if settings.samples:
        return evaluate_mc_dropout(model, text, settings.samples)
    with torch.set_grad_enabled(settings.dynamic):
        if settings.dynamic:
            batches = evaluate_dynamic(model, grad_mean_squares, text, settings)
        else:
            batches = model.iter_bptt_log_probs(text)
        if settings.cache:
            return torch.cat(list(apply_neural_cache(batches, text[0, 1:], settings)))
        return torch.cat([log_probs for log_probs, _ in batches])

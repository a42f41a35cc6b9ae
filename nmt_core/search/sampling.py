"""Ancestral sampling: drawing translations from the model's distribution."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from nmt_core.data.tokenizer import BOS, EOS
from nmt_core.search.base import Generators, Hypothesis, HypothesisLists, IncrementalDecoder
from nmt_core.search.logits_processor import LogitsProcessor
from nmt_core.settings.search import SearchSettings


def filter_top_k_top_p(log_probs: Tensor, settings: SearchSettings) -> Tensor:
    """Apply the temperature and truncation of `settings` to `log_probs`; return probs [..., V].

    Top-k keeps the k most probable tokens (Fan et al. 2018). Nucleus sampling keeps the fewest
    whose probability reaches p (Holtzman et al. 2020). Epsilon sampling keeps those of probability
    epsilon or more (Hewitt et al. 2022). The most probable token is always kept, and so are ties.
    """
    probs = (log_probs / (settings.temperature or 1)).softmax(dim=-1)
    threshold = probs.amax(dim=-1, keepdim=True).clamp(max=settings.epsilon or 0)
    if settings.top_k:
        top_probs = probs.topk(min(settings.top_k, probs.size(-1))).values
        threshold = threshold.maximum(top_probs[..., -1:])
    if settings.top_p:
        sorted_probs = probs.sort(descending=True).values
        is_below_p = sorted_probs.cumsum(dim=-1)[..., :-1] < settings.top_p
        last_index = is_below_p.sum(dim=-1, keepdim=True)
        threshold = threshold.maximum(sorted_probs.gather(-1, last_index))
    probs = probs * (probs >= threshold)
    return probs / probs.sum(dim=-1, keepdim=True)


def sample_inverse_cdf(probs: Tensor, uniform_samples: Tensor) -> Tensor:
    """Sample token ids [B, K] from `probs` [B, K, V] by inverse transform sampling.

    `uniform_samples` [B, K] holds one value in [0, 1) for each hypothesis.
    """
    cdf = probs.cumsum(dim=-1)
    quantiles = (1 - uniform_samples).to(cdf.dtype)[..., None] * cdf[..., -1:]  # in (0, total]
    return torch.searchsorted(cdf, quantiles).squeeze(-1).clamp(max=probs.size(-1) - 1)


@torch.inference_mode()
def sample_translations(
    model: IncrementalDecoder,
    source: Tensor,
    max_lengths: Sequence[int],
    processor: LogitsProcessor,
    settings: SearchSettings,
    generators: Generators,
) -> HypothesisLists:
    """Return K = `settings.beam` independent samples of each sentence in `source` [B, S].

    Sentence b gets at most `max_lengths[b]` tokens, constrained by `processor`, and draws from
    `generators[b]`, so the others cannot affect its samples. They are sorted by the score of beam
    search, which uses the model's distribution before temperature and truncation.
    """
    batch_size, sample_count = len(max_lengths), settings.beam
    samples: HypothesisLists = [[] for _ in range(batch_size)]
    active = np.arange(batch_size)  # the sentence in each row of the batch
    prefixes = np.full((batch_size, sample_count, 1), BOS)  # [B, K, length]
    cumulative_log_probs = np.zeros((batch_size, sample_count))
    unfinished = np.ones((batch_size, sample_count), bool)
    to_device = partial(torch.as_tensor, device=source.device)
    first_hypothesis = np.zeros((batch_size, sample_count), np.int64)  # copied K times
    state = model.reorder(model.start(source), to_device(active), to_device(first_hypothesis))

    while len(active):
        length, last_tokens = prefixes.shape[2], prefixes[:, :, -1]
        log_probs, state = model.step(state, to_device(last_tokens))
        at_max_length = length > np.take(max_lengths, active)
        processor.mask_log_probs(log_probs, last_tokens, at_max_length)
        uniform_samples = np.stack(
            [generators[sentence].random(sample_count, np.float32) for sentence in active.tolist()]
        )
        probs = filter_top_k_top_p(log_probs, settings)
        sampled_ids = sample_inverse_cdf(probs, to_device(uniform_samples))  # [B, K]
        cumulative_log_probs += log_probs.gather(2, sampled_ids[:, :, None])[:, :, 0].cpu().numpy()

        tokens = sampled_ids.cpu().numpy()
        unfinished &= np.isfinite(cumulative_log_probs)
        for row, column in np.argwhere(unfinished & (tokens == EOS)):
            score = float(cumulative_log_probs[row, column] / length**settings.length_penalty)
            output_ids = prefixes[row, column, 1:].tolist()
            samples[active[row]].append(Hypothesis(output_ids, score, bool(at_max_length[row])))
        unfinished &= tokens != EOS
        prefixes = np.concatenate([prefixes, tokens[:, :, None]], axis=2)

        rows = np.flatnonzero(unfinished.any(axis=1))
        if len(rows) < len(active):
            active, prefixes = active[rows], prefixes[rows]
            cumulative_log_probs, unfinished = cumulative_log_probs[rows], unfinished[rows]
            beam_indices = np.tile(np.arange(sample_count), (len(rows), 1))
            state = model.reorder(state, to_device(rows), to_device(beam_indices))

    return [sorted(hypotheses, key=lambda h: -h.score) for hypotheses in samples]

"""Beam search, for every model that has `start`, `step` and `reorder`.

Tensors as wide as the vocabulary stay in torch, on the model's device. The bookkeeping of each
beam is in NumPy, where small operations have far less overhead.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from nmt_core.data.tokenizer import BOS, EOS
from nmt_core.search.base import Hypothesis, HypothesisLists, IncrementalDecoder
from nmt_core.search.logits_processor import LogitsProcessor


@torch.inference_mode()
def beam_search(
    model: IncrementalDecoder,
    source: Tensor,
    max_lengths: Sequence[int],
    processor: LogitsProcessor,
    beam_size: int,
    length_penalty: float = 1.0,
) -> HypothesisLists:
    """Return the finished hypotheses of each sentence in `source` [B, S], best first.

    Sentence b gets at most `max_lengths[b]` tokens, constrained by `processor`. A score is the
    log-probability over length ** `length_penalty`. A sentence leaves the batch once `beam_size`
    finished hypotheses outscore its best unfinished one, so the others cannot affect its result.
    """
    batch_size = len(max_lengths)
    finished: HypothesisLists = [[] for _ in range(batch_size)]
    worst_scores = np.full(batch_size, -np.inf)  # of each sentence's K best finished hypotheses
    active = np.arange(batch_size)  # the sentence in each row of the batch
    prefixes = np.full((batch_size, 1, 1), BOS)  # [B, K, length]
    cumulative_log_probs = np.zeros((batch_size, 1))  # [B, K]
    to_device = partial(torch.as_tensor, device=source.device)
    state = model.start(source)

    while len(active):
        length, last_tokens = prefixes.shape[2], prefixes[:, :, -1]
        log_probs, state = model.step(state, to_device(last_tokens))
        at_max_length = length > np.take(max_lengths, active)
        processor.mask_log_probs(log_probs, last_tokens, at_max_length)

        # At most K candidates end in EOS, so the best 2K include K that continue.
        cumulative_log_probs, beam_indices, tokens = select_top_candidates(
            cumulative_log_probs, log_probs, 2 * beam_size
        )  # each [B, 2K]
        is_eos, normalizer = tokens == EOS, length**length_penalty
        for row, rank in np.argwhere((is_eos & np.isfinite(cumulative_log_probs))[:, :beam_size]):
            output_ids = prefixes[row, beam_indices[row, rank], 1:].tolist()
            score = float(cumulative_log_probs[row, rank] / normalizer)
            hypotheses = finished[active[row]]
            hypotheses.append(Hypothesis(output_ids, score, bool(at_max_length[row])))
            hypotheses.sort(key=lambda hypothesis: -hypothesis.score)
            if len(hypotheses) >= beam_size:
                worst_scores[active[row]] = hypotheses[beam_size - 1].score

        # Keep the sentences that can still improve, and the K best unfinished candidates of each.
        cumulative_log_probs[is_eos] = -np.inf
        rows = np.flatnonzero(cumulative_log_probs.max(axis=1) / normalizer > worst_scores[active])
        best = rows[:, None], np.argsort(-cumulative_log_probs[rows], kind="stable")[:, :beam_size]
        active, cumulative_log_probs = active[rows], cumulative_log_probs[best]
        beam_indices, tokens = beam_indices[best], tokens[best]
        prefixes = np.concatenate([prefixes[rows[:, None], beam_indices], tokens[:, :, None]], 2)
        state = model.reorder(state, to_device(rows), to_device(beam_indices))

    return finished


def select_top_candidates(
    cumulative_log_probs: np.ndarray, log_probs: Tensor, count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Select the `count` most probable one-token extensions of each sentence's hypotheses.

    To save a copy, `cumulative_log_probs` [B, K] are added to `log_probs` [B, K, V] in place.
    Returns the extensions' log-probabilities, beam indices and token ids, each [B, count].
    """
    log_probs.add_(log_probs.new_tensor(cumulative_log_probs[:, :, None]))
    candidates = log_probs.flatten(1)  # [B, K·V]
    values, indices = _blockwise_topk(candidates, min(count, candidates.size(1)))
    beam_indices, tokens = np.divmod(indices.cpu().numpy(), log_probs.size(2))
    return values.cpu().numpy(), beam_indices, tokens


def _blockwise_topk(x: Tensor, k: int, block_size: int = 64) -> tuple[Tensor, Tensor]:
    """Return `x.topk(k)` for `x` [B, N], faster on a CPU.

    The k largest values lie in the k blocks with the largest maxima, and a maximum is far cheaper
    to compute than a ranking.
    """
    block_count = x.size(1) // block_size
    if x.device.type != "cpu" or block_count <= k or x.numel() < 20_000:
        return x.topk(k)
    blocked_width = block_count * block_size
    block_maxima = x[:, :blocked_width].unflatten(1, (block_count, block_size)).amax(dim=2)
    _, best_blocks = block_maxima.topk(k)
    block_columns = (best_blocks[:, :, None] * block_size + torch.arange(block_size)).flatten(1)
    remainder_columns = torch.arange(blocked_width, x.size(1)).expand(len(x), -1)
    columns = torch.cat([block_columns, remainder_columns], dim=1)
    values, indices = x.gather(1, columns).topk(k)
    return values, columns.gather(1, indices)

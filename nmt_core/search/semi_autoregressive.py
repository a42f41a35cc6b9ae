"""Greedy decoding for SAT and RecoverSAT, which generate K tokens at each step."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from nmt_core.data.tokenizer import BOS, PAD
from nmt_core.layers.output import ShortlistHead, SoftmaxHead
from nmt_core.search.base import Hypothesis

EXTRA_STEPS = 10  # beyond max_length / K, since segments differ in length


class SemiAutoregressiveDecoder(Protocol):
    """What this search requires of a model. `SemiAutoregressiveTransformer` documents it."""

    head: SoftmaxHead
    tokens_per_step: int

    def start(self, source: Tensor) -> Any: ...

    def reorder(self, state: Any, batch_indices: Tensor, beam_indices: Tensor) -> Any: ...

    def decode_parallel_step(self, state: Any, input_ids: Tensor) -> tuple[Tensor, Any]: ...

    def get_next_inputs(self, tokens: np.ndarray) -> np.ndarray: ...

    def flatten_output(self, tokens: np.ndarray) -> list[int]: ...


class SegmentOutput(NamedTuple):
    """The tokens that were generated for one sentence."""

    tokens: np.ndarray  # [steps, K], with PAD after the end of a segment
    log_prob: float
    cut_off: bool  # whether it was truncated at the maximum number of steps


@torch.inference_mode()
def decode_semi_autoregressive(
    model: SemiAutoregressiveDecoder,
    source: Tensor,
    max_lengths: Sequence[int],
    logit_mask: Tensor,
    forced_prefixes: Mapping[int, Sequence[int]] | None = None,
) -> list[SegmentOutput]:
    """Decode each sentence in `source` [B, S] greedily, to about `max_lengths[b]` tokens at most.

    `logit_mask` is the model's `build_logit_mask`. Segment i starts with `forced_prefixes[i]`.
    """
    batch_size, k = len(max_lengths), model.tokens_per_step
    max_steps = np.array(max_lengths) // k + EXTRA_STEPS
    output_ids = np.full((batch_size, max_steps.max(), k), PAD)
    for segment, prefix in (forced_prefixes or {}).items():
        output_ids[:, : len(prefix), segment] = prefix[: max_steps.max()]
    outputs: dict[int, SegmentOutput] = {}
    cumulative_log_probs = np.zeros(batch_size)
    active = np.arange(batch_size)  # the sentence in each row of the batch
    input_ids = np.full((batch_size, 1, k), BOS)  # [B, steps so far, K]
    to_device = partial(torch.as_tensor, device=source.device)
    state, head = model.start(source), ShortlistHead(model.head)

    while len(active):
        step = input_ids.shape[1] - 1
        is_open = input_ids[:, -1] != PAD  # [B, K], False for a segment that has ended
        hidden, state = model.decode_parallel_step(state, to_device(input_ids))
        log_probs, best_ids = head.select_argmax(hidden, logit_mask[min(step, 1)])
        forced_ids = output_ids[active, step]
        is_predicted = is_open & (forced_ids == PAD)
        tokens = np.where(is_predicted, best_ids.cpu().numpy(), np.where(is_open, forced_ids, PAD))
        output_ids[active, step] = tokens
        cumulative_log_probs[active] += (log_probs.cpu().numpy() * is_predicted).sum(axis=1)

        input_ids = np.concatenate([input_ids, model.get_next_inputs(tokens)[:, None]], axis=1)
        unfinished = (input_ids[:, -1] != PAD).any(axis=1)
        continues = unfinished & (step + 1 < max_steps[active])
        if not continues.all():
            for b, cut_off in zip(active[~continues], unfinished[~continues], strict=True):
                log_prob = float(cumulative_log_probs[b])
                outputs[b] = SegmentOutput(output_ids[b, : step + 1], log_prob, bool(cut_off))
            rows = np.flatnonzero(continues)
            active, input_ids = active[rows], input_ids[rows]
            if len(rows):
                beam_indices = np.zeros((len(rows), 1), np.int64)
                state = model.reorder(state, to_device(rows), to_device(beam_indices))
    return [outputs[b] for b in range(batch_size)]


def build_hypotheses(
    model: SemiAutoregressiveDecoder, output: SegmentOutput, max_length: int, length_penalty: float
) -> list[Hypothesis]:
    """Return the one hypothesis in `output`, of at most `max_length` tokens.

    The list is empty if its score is not finite, as after training has diverged.
    """
    tokens = model.flatten_output(output.tokens)
    score = output.log_prob / (len(tokens) + 1) ** length_penalty
    if not math.isfinite(score):
        return []
    cut_off = output.cut_off or len(tokens) > max_length
    return [Hypothesis(tokens[:max_length], score, cut_off, steps=len(output.tokens))]

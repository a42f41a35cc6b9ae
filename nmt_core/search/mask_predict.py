"""Non-autoregressive decoding: predict target lengths, then fill in all positions of each."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from nmt_core.data.tokenizer import EOS, MASK, PAD
from nmt_core.layers.output import ShortlistHead, SoftmaxHead
from nmt_core.search.base import Generators, Hypothesis, HypothesisLists
from nmt_core.search.logits_processor import LogitsProcessor
from nmt_core.settings.search import SearchSettings

MAX_LENGTH_OFFSET = 128  # target length minus source length lies in [-128, 128)
INVALID_LOG_PROB = -1e9  # of a length that is out of range


class NonAutoregressiveDecoder(Protocol):
    """What this search requires of a model. `NonAutoregressiveTransformer` documents it."""

    head: SoftmaxHead

    def start(self, source: Tensor) -> Any: ...

    def predict_length_offset(self, state: Any) -> Tensor: ...

    def initialize_output_tokens(
        self, source: Tensor, lengths: Tensor, max_length: int, jitter: Tensor | float
    ) -> Tensor: ...

    def forward_decoder(self, state: Any, input_ids: Tensor) -> Tensor: ...


def select_argmax_tokens(
    head: SoftmaxHead, hidden: Tensor, suppressed_token_ids: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the log-probability and the id, each [N], of the best token for `hidden` [N, D]."""
    logit_mask = torch.zeros_like(head.bias).index_fill_(0, suppressed_token_ids, -math.inf)
    logit_mask, shortlist = logit_mask[head.active_token_ids], ShortlistHead(head)
    results = [shortlist.select_argmax(chunk, logit_mask) for chunk in hidden.split(256)]
    log_probs, tokens = zip(*results, strict=True)
    return torch.cat(log_probs), torch.cat(tokens)


def mask_predict(
    model: NonAutoregressiveDecoder,
    state: Any,
    input_ids: Tensor,
    is_output: Tensor,
    suppressed_token_ids: Tensor,
    iterations: int,
) -> tuple[Tensor, Tensor]:
    """Predict the positions `is_output` of `input_ids` [B·C, T] (Ghazvininejad et al. 2019).

    The first of the `iterations` predicts all of them, which is all that a NAT does. Each later
    one masks the least probable tokens, fewer each time, and predicts them again; the others keep
    their probabilities. Returns the token ids and their log-probabilities, each [B·C, T].
    """
    tokens = input_ids.clone()
    log_probs = model.head.bias.new_zeros(input_ids.shape)
    is_masked = is_output
    for remaining in reversed(range(iterations)):
        hidden = model.forward_decoder(state, input_ids)[is_masked]
        log_probs[is_masked], tokens[is_masked] = select_argmax_tokens(
            model.head, hidden, suppressed_token_ids
        )
        if remaining:
            mask_counts = is_output.sum(dim=1, keepdim=True) * remaining // iterations
            ranks = log_probs.masked_fill(~is_output, math.inf).argsort(stable=True).argsort()
            is_masked = ranks < mask_counts.clamp(min=1)
            input_ids = tokens.masked_fill(is_masked, MASK)
    return tokens, log_probs


def select_target_lengths(
    offset_log_probs: np.ndarray,
    source_lengths: np.ndarray,
    max_lengths: np.ndarray,
    count: int,
    gumbel_noise: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return `count` target lengths for each source, [B, count], and their log-probabilities.

    They are the most probable under `offset_log_probs` [B, 2 MAX_LENGTH_OFFSET] that leave room
    for 1 to `max_lengths` [B] tokens before EOS. Given `gumbel_noise`
    [B, count, 2 MAX_LENGTH_OFFSET], they are independent samples instead.
    """
    lengths = source_lengths[:, None] + np.arange(-MAX_LENGTH_OFFSET, MAX_LENGTH_OFFSET)
    valid_lengths = lengths.clip(2, max_lengths[:, None] + 1)
    log_probs = np.where(lengths == valid_lengths, offset_log_probs, INVALID_LOG_PROB)
    if gumbel_noise is None:
        indices = (-log_probs).argsort()[:, :count]
    else:
        indices = (log_probs[:, None] + gumbel_noise).argmax(axis=2)
    return np.take_along_axis(valid_lengths, indices, 1), np.take_along_axis(log_probs, indices, 1)


@torch.inference_mode()
def decode_non_autoregressive(
    model: NonAutoregressiveDecoder,
    source: Tensor,
    max_lengths: Sequence[int],
    processor: LogitsProcessor,
    settings: SearchSettings,
    iterations: int,
    generators: Generators = (),
) -> HypothesisLists:
    """Return C = `settings.beam` hypotheses of each sentence in `source` [B, S], best first.

    They have the C most probable lengths up to `max_lengths` (length-parallel decoding), and each
    is refined for `iterations`. Given `generators`, each samples its length and the positions that
    it copies from the source (noisy parallel decoding).
    """
    to_device = partial(torch.as_tensor, device=source.device)
    state = model.start(source)
    gumbel_noise = None
    if generators:
        shape = settings.beam, 2 * MAX_LENGTH_OFFSET
        gumbel_noise = np.stack([generator.gumbel(size=shape) for generator in generators])
    lengths, length_log_probs = select_target_lengths(
        model.predict_length_offset(state).cpu().numpy(),
        (source != PAD).sum(dim=1).cpu().numpy(),
        np.array(max_lengths),
        settings.beam,
        gumbel_noise,
    )  # each [B, C]

    max_length, device_lengths = int(lengths.max()), to_device(lengths)
    jitter: Tensor | float = 0.0
    if generators:
        noise = [g.uniform(-0.5, 0.5, (max_length, settings.beam)).T for g in generators]
        jitter = to_device(np.array(noise, np.float32))
    input_ids = model.initialize_output_tokens(source, device_lengths, max_length, jitter)
    is_output = torch.arange(1, max_length + 1, device=source.device) < device_lengths.view(-1, 1)
    suppressed_token_ids = torch.cat([processor.suppressed_token_ids, torch.tensor([EOS])])
    tokens, token_log_probs = mask_predict(
        model,
        state,
        input_ids.flatten(0, 1),
        is_output,
        to_device(suppressed_token_ids),
        iterations,
    )

    log_probs = length_log_probs + token_log_probs.sum(dim=1).view(lengths.shape).cpu().numpy()
    scores = log_probs / lengths**settings.length_penalty
    is_valid = log_probs > INVALID_LOG_PROB
    is_valid[:, 0] = np.isfinite(log_probs[:, 0])  # a sentence keeps one, even if out of range
    output_ids = tokens.view(*lengths.shape, -1).tolist()
    return [
        [
            Hypothesis(
                output_ids[b][c][: lengths[b, c] - 1], float(scores[b, c]), False, iterations
            )
            for c in np.argsort(-scores[b], kind="stable")
            if is_valid[b, c]
        ]
        for b in range(len(source))
    ]

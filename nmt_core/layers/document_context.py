"""Adapters that give a recurrent decoder the preceding sentences of its document."""

import torch
from torch import Tensor, nn

from nmt_core.data.tokenizer import EOS, PAD
from nmt_core.layers.adapter import DecoderAdapter
from nmt_core.layers.attention import masked_softmax
from nmt_core.settings.models import ContinuousCacheSettings, CrossSentenceSettings


def extract_context_sentence(source: Tensor, distance: int) -> Tensor:
    """Return from each row of `source` [B, S] the sentence `distance` before its last one.

    A row holds several sentences, each ending in EOS. If it has too few, the result is padding.
    """
    sentence_number = (source == EOS).flip(1).cumsum(dim=1).flip(1)  # 1 for the last
    is_selected = (sentence_number == distance + 1) & (source != PAD)
    selected_first = is_selected.argsort(dim=1, descending=True, stable=True)
    sentences = source.where(is_selected, PAD).gather(1, selected_first)
    return sentences[:, : max(1, int(is_selected.sum(dim=1).max()))]


class CrossSentenceAdapter(DecoderAdapter):
    """CS-NMT (Wang et al. 2017): a hierarchical encoder of the preceding source sentences.

    One GRU encodes each sentence, and another the sequence of those encodings. The resulting
    document state is the adapter's state, and is gated into the decoder at each step.
    """

    def __init__(self, settings: CrossSentenceSettings) -> None:
        super().__init__()
        width = settings.width
        self.sentence_rnn = nn.GRU(width, width, batch_first=True)
        self.document_rnn = nn.GRUCell(width, width)
        self.gate = nn.Linear(3 * width, width)

    def update_document_state(self, document_state: Tensor, x: Tensor, src_mask: Tensor) -> Tensor:
        """Return `document_state` [B, D] after one more sentence, embedded as `x` [B, S, D].

        A row that is all padding, False in `src_mask` [B, S], keeps its state.
        """
        with torch.autocast("cpu", enabled=False):
            hidden_states, _ = self.sentence_rnn(x)
        sentence_state = hidden_states[torch.arange(len(x)), src_mask.sum(dim=1) - 1]
        next_state = self.document_rnn(sentence_state, document_state)
        return next_state.where(src_mask[:, :1], document_state)

    def compute_context(
        self, y: Tensor, s: Tensor, c: Tensor, adapter_state: Tensor
    ) -> tuple[Tensor, Tensor]:
        gate = self.gate(torch.cat([y, s, c], dim=1)).sigmoid()
        return gate * adapter_state, adapter_state


def fill_cache_slots(tokens: Tensor, entries: Tensor, slot_count: int) -> Tensor:
    """Return the cache [B, slot_count, E + 1] after `tokens` [B, T] with `entries` [B, T, E].

    A token that has a slot averages its entry into it. Any other replaces the least recently used
    slot. Special tokens are skipped. The last column is 1 where a slot is in use.
    """
    rows = torch.arange(len(tokens), device=tokens.device)
    slot_tokens = tokens.new_zeros(len(tokens), slot_count)
    last_used = torch.zeros_like(slot_tokens)
    cache = entries.new_zeros(len(tokens), slot_count, entries.size(2))
    for time, (token, entry) in enumerate(zip(tokens.T, entries.transpose(0, 1), strict=True), 1):
        is_hit = slot_tokens == token[:, None]
        slot = last_used.where(~is_hit, -1).argmin(dim=1)
        entry = ((entry + cache[rows, slot]) / 2).where(is_hit.any(dim=1, keepdim=True), entry)
        is_stored = token > EOS
        index = rows[is_stored], slot[is_stored]
        slot_tokens[index] = token[is_stored]
        last_used[index] = time
        cache[index] = entry[is_stored]
    return torch.cat([cache, (last_used > 0)[:, :, None]], dim=2)


class ContinuousCacheAdapter(DecoderAdapter):
    """CC-NMT (Tu et al. 2018). The adapter's state is a cache of recently generated tokens.

    A slot's key is the context vector, and its value the decoder's output, at that token's step.
    """

    has_context = False

    def __init__(self, settings: ContinuousCacheSettings) -> None:
        super().__init__()
        self.gate = nn.Linear(3 * settings.width, settings.width)
        nn.init.constant_(self.gate.bias, -3)  # so the gate starts near 0

    def transform_output(self, output: Tensor, c: Tensor, adapter_state: Tensor) -> Tensor:
        keys, values, in_use = adapter_state.split(c.size(1), dim=2)
        weights = masked_softmax(c[:, None] @ keys.mT, in_use.mT > 0)
        retrieved = (weights @ values)[:, 0]
        gate = self.gate(torch.cat([output, c, retrieved], dim=1)).sigmoid() * in_use.amax(dim=1)
        return output + gate * (retrieved - output)

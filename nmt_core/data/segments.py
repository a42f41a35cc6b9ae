"""RecoverSAT's training examples, sampled again in each epoch (Ran et al. 2020, section 3)."""

from itertools import pairwise
from random import Random

from nmt_core.data.tokenizer import BOS, DEL, EOS, PAD


def split_target(target: list[int], k: int, at_random: bool, generator: Random) -> list[list[int]]:
    """Split the ids `target` into `k` segments, of equal length or `at_random`.

    Equal segments teach the model to finish in few steps, and random ones to recover from errors.
    """
    length = len(target)
    if at_random and length >= k:
        boundaries = sorted(generator.sample(range(1, length + 1), k - 1))
    else:
        boundaries = [i * (length // k) + min(i, length % k) for i in range(1, k)]
    return [target[start:end] for start, end in pairwise([0, *boundaries, length])]


def build_segments(
    target: list[int], k: int, p: float, q: float, generator: Random
) -> list[list[int]]:
    """Return `k` segments of the ids `target`, each ending in EOS or DEL.

    With probability `p` the split is random. With probability `q` one segment is a pseudo
    repetition: a prefix of the segment before it, followed by DEL.
    """
    has_repetition = k > 1 and generator.random() < q
    at_random = generator.random() < p
    spans = split_target(target, k - 1 if has_repetition else k, at_random, generator)
    segments = [[*span, EOS] for span in spans]
    if has_repetition:
        index = generator.choice([i for i, span in enumerate(spans) if span])
        prefix_length = generator.randint(1, len(spans[index]))
        segments.insert(index + 1, [*spans[index][:prefix_length], DEL])
    return segments


def build_inputs_and_labels(segments: list[list[int]]) -> tuple[list[int], list[int]]:
    """Return the decoder's input ids and labels for the concatenated `segments`.

    The tokens of a repetition have the label PAD, which means no loss: the model must learn to
    delete a repetition, not to generate one.
    """
    input_ids, labels = [], []
    for *tokens, end_token in segments:
        input_ids += [BOS, *tokens]
        labels += tokens if end_token == EOS else [PAD] * len(tokens)
        labels.append(end_token)
    return input_ids, labels

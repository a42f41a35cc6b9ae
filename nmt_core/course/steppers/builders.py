"""Steppers for attention, beam search and RecoverSAT, built from plain data."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nmt_core.course.steppers.stepper import Frame, Row, RowStyle, Stepper, Token

EOS_TOKEN, DELETE_TOKEN = "</s>", "<delete>"
STATUS_STYLES: dict[str, RowStyle] = {
    "kept": "default",
    "finished": "finished",
    "pruned": "discarded",
}


class BeamCandidate(NamedTuple):
    """One extension of a hypothesis, at one step of beam search."""

    tokens: Sequence[str]  # the whole prefix, ending in the new token
    log_prob: float  # cumulative
    status: str  # "kept", "pruned" or "finished"


def _build_tokens(texts: Sequence[str], current_index: int | None = None) -> list[Token]:
    """Return a `Token` for each of `texts`, with the one at `current_index` highlighted."""
    return [Token(text, index == current_index) for index, text in enumerate(texts)]


def build_attention_stepper(
    source_tokens: Sequence[str], target_tokens: Sequence[str], weights: ArrayLike
) -> Stepper:
    """Return a stepper with one frame for each of the T `target_tokens`.

    Frame t shows row t of the attention `weights` [T, S] over the S `source_tokens`. `weights` is
    a nested list, an array or a tensor, with values from 0 to 1.
    """
    matrix = np.array(weights.tolist() if hasattr(weights, "tolist") else weights, dtype=float)
    expected_shape = len(target_tokens), len(source_tokens)
    if 0 in expected_shape:
        raise ValueError("source_tokens and target_tokens must each have at least one token")
    if matrix.shape != expected_shape:
        raise ValueError(f"weights has shape {matrix.shape}, expected [T, S] = {expected_shape}")
    if not ((matrix >= 0) & (matrix <= 1.001)).all():  # with a tolerance for rounding
        raise ValueError(f"weights range from {matrix.min()} to {matrix.max()}, expected 0 to 1")

    frames = []
    for step, (target_token, row) in enumerate(zip(target_tokens, matrix, strict=True)):
        argmax = int(row.argmax())
        source = [
            Token(text, index == argmax, float(row[index]))
            for index, text in enumerate(source_tokens)
        ]
        caption = (
            f"Step {step + 1} predicts “{target_token}”. "
            f"The largest attention weight, {row[argmax]:.2f}, is on “{source_tokens[argmax]}”."
        )
        target = _build_tokens(target_tokens[: step + 1], step)
        frames.append(Frame(caption, [Row("source", source), Row("target", target)]))
    return Stepper("Attention", frames)


def build_beam_search_stepper(
    steps: Sequence[Sequence[tuple[Sequence[str], float, str]]],
) -> Stepper:
    """Return a stepper with one frame for each of `steps`, its candidates sorted best first.

    A step lists `BeamCandidate`s, or equivalent tuples (tokens, log_prob, status). If `tokens` is
    a string, it is split on whitespace.
    """
    if not steps or not all(steps):
        raise ValueError("steps must have at least one step, each with at least one candidate")
    frames = []
    for step, candidates in enumerate(steps, start=1):
        rows = []
        for tokens, log_prob, status in sorted(candidates, key=lambda candidate: -candidate[1]):
            if status not in STATUS_STYLES:
                raise ValueError(
                    f"step {step} has status {status!r}, expected one of {list(STATUS_STYLES)}"
                )
            texts = tokens.split() if isinstance(tokens, str) else tokens
            prefix = _build_tokens(texts, len(texts) - 1)
            rows.append(Row(status, prefix, f"log p = {log_prob:.2f}", STATUS_STYLES[status]))
        counts = Counter(row.label for row in rows)
        summary = ", ".join(f"{counts[name]} {name}" for name in STATUS_STYLES if counts[name])
        frames.append(Frame(f"Step {step}: {summary}.", rows))
    return Stepper("Beam search", frames)


def _build_segment_row(number: int, segment: Sequence[str], step: int) -> Row:
    """Return the row of `segment`, labelled with `number`, after `step` decoder passes."""
    label, tokens = f"segment {number}", _build_tokens(segment[:step], step - 1)
    if DELETE_TOKEN in segment[:step]:
        return Row(label, tokens, "deleted", "discarded")
    if EOS_TOKEN in segment[:step]:
        return Row(label, tokens, "finished", "finished")
    return Row(label, tokens)


def build_recoversat_stepper(segments: Sequence[Sequence[str]]) -> Stepper:
    """Return a stepper with one frame for each decoder pass, and a last one for the translation.

    `segments` is the result of `Translator.segments`: lists of tokens that end in "</s>" or
    "<delete>". A segment with neither was truncated, and is kept, as in the search.
    """
    if not segments or not all(segments):
        raise ValueError("segments must have at least one segment, each with at least one token")
    for index, segment in enumerate(segments):
        if isinstance(segment, str) or {EOS_TOKEN, DELETE_TOKEN} & set(segment[:-1]):
            raise ValueError(
                f"segments[{index}] is {segment!r}, expected a list of tokens "
                f"with {EOS_TOKEN} or {DELETE_TOKEN} only at its end"
            )

    frames = []
    step_count = max(map(len, segments))
    for step in range(1, step_count + 1):
        rows = [_build_segment_row(i, segment, step) for i, segment in enumerate(segments, start=1)]
        active_count = sum(len(segment) >= step for segment in segments)
        caption = f"Step {step}: one decoder pass extends {active_count} of the segments."
        frames.append(Frame(caption, rows))

    kept_segments = [segment for segment in segments if DELETE_TOKEN not in segment]
    output = [token for segment in kept_segments for token in segment if token != EOS_TOKEN]
    rows = [_build_segment_row(i, segment, step_count + 1) for i, segment in enumerate(segments, 1)]
    caption = "The translation is the concatenation of the segments that were not deleted."
    frames.append(Frame(caption, [*rows, Row("translation", _build_tokens(output))]))
    return Stepper("RecoverSAT", frames)

"""Steppers show the right frames, escape their text and need no external resource."""

import math

import lxml.html
import pytest
import torch

from nmt_core.course.steppers import (
    BeamCandidate,
    build_attention_stepper,
    build_beam_search_stepper,
    build_recoversat_stepper,
)

MARKUP = '</script><img src=x onerror="alert(1)">{{7*7}}&amp;$x$'


def build_all_steppers(token):
    return [
        build_attention_stepper([token, "Hund"], ["a", token], [[0.9, 0.1], [0.2, 0.8]]),
        build_beam_search_stepper([[(["a"], -0.1, "kept")], [(["a", token], -0.5, "finished")]]),
        build_recoversat_stepper([[token, "</s>"], [token, "<delete>"]]),
    ]


def get_row_texts(frame):
    return [str(row) for row in frame.rows]


def test_attention_frame_shows_its_row_of_weights_and_the_target_prefix():
    weights = torch.tensor([[0.9, 0.1], [0.25, 0.75], [0.5, 0.5]], requires_grad=True)
    stepper = build_attention_stepper(["ein", "Hund"], ["a", "dog", "</s>"], weights)
    assert len(stepper.frames) == 3
    assert get_row_texts(stepper.frames[1]) == ["source: ein (0.25) Hund (0.75)", "target: a dog"]
    assert "0.75, is on “Hund”" in stepper.frames[1].caption


def test_beam_candidates_are_sorted_by_log_probability():
    candidates = [
        ("the cat", -math.inf, "pruned"),
        BeamCandidate(["a", "dog"], -0.5, "kept"),
        (["a", "</s>"], -1.25, "finished"),
    ]
    (frame,) = build_beam_search_stepper([candidates]).frames
    assert frame.caption == "Step 1: 1 kept, 1 finished, 1 pruned."
    assert get_row_texts(frame) == [
        "kept: a dog  [log p = -0.50]",
        "finished: a </s>  [log p = -1.25]",
        "pruned: the cat  [log p = -inf]",
    ]


def test_recoversat_translation_omits_deleted_segments_and_keeps_truncated_ones():
    segments = [["a", "dog", "</s>"], ["a", "<delete>"], ["</s>"], ["runs", "home"]]
    frames = build_recoversat_stepper(segments).frames
    assert len(frames) == 4
    assert get_row_texts(frames[0])[1] == "segment 2: a"
    assert get_row_texts(frames[1])[1] == "segment 2: a <delete>  [deleted]"
    assert get_row_texts(frames[-1])[-1] == "translation: a dog runs home"


@pytest.mark.parametrize("stepper", build_all_steppers(MARKUP), ids=lambda stepper: stepper.title)
def test_tokens_remain_text(stepper):
    root = lxml.html.fromstring(stepper._repr_html_())
    assert MARKUP in [token.text_content().strip() for token in root.find_class("stepper-token")]
    assert len(root.findall(".//script")) == 1
    assert not root.xpath("//img | //*[@src or @href or @onerror]")
    assert MARKUP in str(stepper)


@pytest.mark.parametrize("stepper", build_all_steppers("dog"), ids=lambda stepper: stepper.title)
def test_html_without_scripts_shows_only_the_last_frame(stepper):
    root = lxml.html.fromstring(stepper._repr_html_())
    assert root.get("class") == "stepper tex2jax_ignore"
    is_hidden = ["hidden" in frame.attrib for frame in root.find_class("stepper-frame")]
    assert is_hidden == [True] * (len(stepper.frames) - 1) + [False]
    assert "hidden" in root.find_class("stepper-controls")[0].attrib


def test_html_is_deterministic_and_has_no_ids_or_urls():
    for first, second in zip(build_all_steppers("dog"), build_all_steppers("dog"), strict=True):
        html = first._repr_html_()
        assert html == second._repr_html_()
        assert not any(text in html for text in (" id=", "http", "url(", "@import"))


@pytest.mark.parametrize(
    ("build_stepper", "arguments", "message"),
    [
        (build_attention_stepper, (["a", "b"], ["c"], [[1], [0]]), r"shape \(2, 1\), expected"),
        (build_attention_stepper, ([], [], []), "at least one token"),
        (build_attention_stepper, (["a"], ["b"], [[-2.0]]), "expected 0 to 1"),
        (build_attention_stepper, (["a"], ["b"], [[math.nan]]), "expected 0 to 1"),
        (build_beam_search_stepper, ([[]],), "at least one candidate"),
        (build_beam_search_stepper, ([[(["a"], 0.0, "open")]],), "status 'open'"),
        (build_recoversat_stepper, ([],), "at least one segment"),
        (build_recoversat_stepper, ([["</s>", "a"]],), "only at its end"),
        (build_recoversat_stepper, (["a </s>"],), "expected a list of tokens"),
    ],
)
def test_invalid_arguments_raise_value_error(build_stepper, arguments, message):
    with pytest.raises(ValueError, match=message):
        build_stepper(*arguments)

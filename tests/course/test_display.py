import sys

import pytest

from nmt_core.course import Chapter, display, plots, table
from nmt_core.course.steppers.stepper import Frame, Stepper

STEPPER = Stepper("Title", [Frame("First frame", []), Frame("Second frame", [])])


@pytest.fixture
def outputs(monkeypatch):
    """The MIME bundle and metadata of everything displayed."""
    captured = []

    def capture_output(text, mime_bundle, metadata=None):
        captured.append((mime_bundle, metadata))

    monkeypatch.setattr(display, "_display_output", capture_output)
    return captured


@pytest.fixture
def chapter(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(tmp_path / "example.py")])
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setenv("NMT_RUNS", str(tmp_path))
    return Chapter("example")


def test_table_escapes_markup_and_keeps_number_formats(outputs):
    table([{"<i>": "<script>", "number": "1.50"}])
    mime_bundle, _ = outputs[0]
    assert all(part in mime_bundle["text/html"] for part in ("&lt;i&gt;", "&lt;script&gt;", "1.50"))


def test_dollar_signs_in_labels_are_not_parsed_as_mathtext(outputs, tmp_path):
    figure = plots.plot_alignment([r"$\broken{$"], ["$5"], [(0, 0)])
    display.show_figure(figure, tmp_path / "figure.png", "")
    mime_bundle, _ = outputs[0]
    assert mime_bundle["image/png"].startswith(b"\x89PNG")


@pytest.mark.filterwarnings("error")  # matplotlib warns of each glyph that its fonts lack
def test_japanese_labels_have_glyphs(tmp_path):
    for name, word in (("cat", "▁猫が"), ("dog", "▁犬が")):  # placeholder glyphs would be equal
        display.show_figure(plots.plot_alignment(["größe"], [word], [(0, 0)]), tmp_path / name, "")
    assert (tmp_path / "cat").read_bytes() != (tmp_path / "dog").read_bytes()


@pytest.mark.parametrize(("alt", "expected"), [(None, "Caption"), ("Description", "Description")])
def test_alt_text_defaults_to_the_caption(chapter, outputs, alt, expected):
    chapter.show(plots.create_figure()[0], "figure", "Caption", alt=alt)
    _, metadata = outputs[0]
    assert metadata == {"image/png": {"alt": expected}}


def test_stepper_is_html_in_a_notebook(chapter, outputs):
    chapter.show_stepper(STEPPER, "Caption")
    (stepper_bundle, _), (caption_bundle, _) = outputs
    assert "<button" in stepper_bundle["text/html"]
    assert "Caption" in caption_bundle["text/html"]


def test_stepper_prints_all_frames_in_a_script(chapter, capsys):
    chapter.show_stepper(STEPPER, "Caption")
    assert capsys.readouterr().out == "Title\nFirst frame\nSecond frame\n\nCaption\n\n"

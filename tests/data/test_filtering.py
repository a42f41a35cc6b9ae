from collections import Counter
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from nmt_core.data import filtering
from nmt_core.data.filtering import filter_rows, get_rejection_reason
from nmt_core.data.formats import read_pairs

ENGLISH = "The old woman is waiting for the last train to the city."
GERMAN = "Die alte Frau wartet auf den letzten Zug in die Stadt."
FRENCH = "La vieille femme attend le dernier train pour la ville."


@pytest.mark.parametrize("workers", [1, 2])
def test_filter_rows_counts_each_rejection_reason(tmp_path, workers):
    rows = [
        (f" {ENGLISH}", GERMAN),
        ("Hello", " "),
        (ENGLISH * 30, GERMAN * 30),
        ("Yes.", GERMAN),
        ("Size", "Gr\ufffde"),
        (ENGLISH, ENGLISH),
        (ENGLISH, FRENCH),
        (GERMAN, ENGLISH),
        ("Good night!", "Schlaf gut!"),
        (ENGLISH.upper(), GERMAN.rstrip(".")),
        ("Yes.", "Selbstverständlich."),
    ]
    drop_counts = Counter()
    kept_rows = filter_rows(
        rows, ("en", "de"), ["good night"], drop_counts, tmp_path / "seen", workers
    )
    assert list(kept_rows) == [(ENGLISH, GERMAN), rows[-1]]
    reasons = ["empty", "too long", "length ratio", "broken characters", "untranslated"]
    assert drop_counts == Counter([*reasons, *["wrong language"] * 2, "held out", "duplicate"])


@pytest.mark.parametrize("language", ["de", "ja"])
def test_filter_accepts_professional_translations(real_corpus, language):
    directory = real_corpus("ntrex")
    paths = [
        next(directory.rglob(f"*{code}*")) for code in ("eng", {"de": "deu", "ja": "jpn"}[language])
    ]
    reasons = [
        get_rejection_reason(pair, ("en", language)) for pair in read_pairs(paths, "en", language)
    ]
    assert reasons.count(None) > 0.97 * len(reasons) > 1900


def test_filter_rows_limits_workers_on_windows(tmp_path, monkeypatch):
    executor = MagicMock()
    monkeypatch.setattr(filtering, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(filtering, "ProcessPoolExecutor", executor)
    assert list(filter_rows([], ("en", "de"), [], Counter(), tmp_path / "seen", workers=128)) == []
    assert executor.call_args.args[0] == 61

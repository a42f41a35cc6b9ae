import gzip

import pytest

from nmt_core import Translator, read_lines, translate_file
from nmt_core.data.toy import corpus as toy

LINES = ["", *(english for english, _ in toy.pairs(99, "test"))]
OPTIONS = {"batch_size": 1, "beam": 1}  # which makes a shard 32 lines


@pytest.fixture
def shard_starts(monkeypatch):
    """Record the first line number of each translated shard, and interrupt the third."""
    first_lines = []
    stream = Translator.stream

    def record_stream(self, lines, *arguments, first_line=None, **options):
        if first_line:
            first_lines.append(first_line)
            if len(first_lines) == 3:
                raise KeyboardInterrupt
        return stream(self, lines, *arguments, first_line=first_line or 1, **options)

    monkeypatch.setattr("nmt_core.inference.shards.LINES_PER_SHARD", 1)
    monkeypatch.setattr(Translator, "stream", record_stream)
    return first_lines


@pytest.mark.parametrize("options", [OPTIONS, {"batch_size": 1, "temperature": 1.1}])
def test_interrupted_job_resumes_and_matches_translate(trained, file, shard_starts, options):
    source = file("in.en", "\n".join(LINES))
    out = source.with_name("out.de")
    with pytest.raises(KeyboardInterrupt):
        translate_file(trained.directory, source, out, **options)
    assert not out.exists()
    translate_file(trained.directory, source, out, **options)
    assert shard_starts == [1, 33, 65, 65, 97]
    assert read_lines(out) == trained.translator().translate(LINES, **options)
    assert sorted(path.name for path in out.parent.iterdir()) == ["in.en", "out.de"]


@pytest.mark.parametrize(
    ("change", "expected_starts"),
    [("line", [33, 65, 97]), ("option", [1, 33, 65, 97]), ("model", [1, 33, 65, 97])],
)
def test_stale_shards_are_not_reused(trained, file, shard_starts, change, expected_starts):
    source = file("in.en", "\n".join(LINES))
    with pytest.raises(KeyboardInterrupt):
        translate_file(trained.directory, source, source.with_name("out"), **OPTIONS)
    if change == "line":
        file("in.en", "\n".join([*LINES[:40], "A man.", *LINES[41:]]))
    options = OPTIONS | ({"length_penalty": 0.5} if change == "option" else {})
    model = "en-de" if change == "model" else trained.directory
    translate_file(model, source, source.with_name("out"), **options)
    assert shard_starts[3:] == expected_starts


def test_empty_input_gives_empty_output(file):
    source = file("in", "")
    assert translate_file("de-en", source, source.with_name("out")).read_bytes() == b""


def test_translate_file_writes_gzip_and_keeps_neighbouring_files(file, tmp_path):
    source = file("in", "Das ist gut.\n")
    draft = file("out.gz.partial", "user data")
    translate_file("de-en", source, tmp_path / "out.gz")
    (expected,) = Translator.load("de-en").translate(["Das ist gut."])
    assert gzip.decompress((tmp_path / "out.gz").read_bytes()).decode() == expected + "\n"
    assert draft.read_text() == "user data"


def test_translate_file_refuses_standard_output_and_dangling_symlinks(file, tmp_path, refused):
    source = file("in", "Hallo.\n")
    link = tmp_path / "link"
    link.symlink_to("absent")
    with refused("output must be a file"):
        translate_file("de-en", source, "-")
    with refused(link, "exists"):
        translate_file("de-en", source, link)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "link"]


def test_translate_file_reads_source_column_in_given_encoding(file, tmp_path):
    source = file("in.tsv", "en\tde\nThat is nice.\tDas ist schön.\n".encode("cp1252"))
    output = translate_file("de-en", source, tmp_path / "out", encoding="cp1252")
    assert read_lines(output) == Translator.load("de-en").translate(["Das ist schön."])

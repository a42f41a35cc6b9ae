import bz2
import gzip
import lzma
import os
import random

import pytest

from nmt_core.data import text_io
from nmt_core.data.languages import parse_file_language
from nmt_core.data.text_io import iter_lines, read_lines


def test_only_lf_ends_a_line(file):
    assert read_lines(file("a", "a\rb\u2028c\x85d\x0ce\n")) == ["a\rb\u2028c\x85d\x0ce"]


@pytest.mark.parametrize("seed", range(20))
def test_lines_round_trip_with_any_bom_line_ending_and_compression(file, seed):
    rng = random.Random(seed)
    lines = ["".join(rng.choices('aß何😀 \t"\x0b\u2029', k=rng.randrange(6))) for _ in range(9)] + [
        "z"
    ]
    line_ending = rng.choice(["\n", "\r\n"])
    content = (
        rng.choice(["", "\ufeff"]) + line_ending.join(lines) + rng.choice(["", line_ending])
    ).encode()
    suffix, compress = rng.choice(
        [
            ("", bytes),
            (".gz", gzip.compress),
            (".GZ", gzip.compress),
            (".bz2", bz2.compress),
            (".xz", lzma.compress),
        ]
    )
    assert read_lines(file("a.txt" + suffix, compress(content))) == lines


@pytest.mark.parametrize("preceding_line_count", [0, 2, 30_000])
def test_other_encodings_are_refused_by_line(file, refused, preceding_line_count):
    with refused(f"sjis.txt, line {preceding_line_count + 1}:", "not valid UTF-8", "--encoding"):
        read_lines(
            file("sjis.txt", b"ok\n" * preceding_line_count + "日本語\n".encode("shift_jis"))
        )


def test_unreadable_files_are_named(file, refused, tmp_path):
    compressed = gzip.compress(b"line\n" * 999)
    for path in (
        tmp_path / "absent",
        tmp_path,
        file("cut.gz", compressed[:-9]),
        file("uncompressed.gz", "x"),
    ):
        with refused("cannot read", path):
            read_lines(path)


def test_line_limit_is_exact(file, refused):
    assert list(iter_lines(file("a", "12345\r\n"), max_length=5)) == ["12345"]
    with refused("line 2", "longer than 5"):
        list(iter_lines(file("a", "1\n123456\n"), max_length=5))


@pytest.mark.parametrize(
    ("name", "language"),
    [
        ("train.de", "de"),
        ("a.en-de.EN.gz", "en"),
        ("x.jpn.txt", "ja"),
        ("ref.txt", None),
        ("a.src", None),
    ],
)
def test_parse_file_language_reads_the_suffix(name, language):
    assert parse_file_language(name) == language


@pytest.mark.parametrize("text", ["a\rb", "a\rb\rc", "Hund\rKatze\rMaus\r\n", "a\rb\rc\n\n"])
def test_file_with_only_lone_crs_is_refused(file, refused, text):
    with refused("old.txt", "lone CR"):
        read_lines(file("old.txt", text))


def test_crs_in_the_first_of_several_lines_are_text(file):
    assert read_lines(file("a", "a\rb\rc\nd\n")) == ["a\rb\rc", "d"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("block_size", [1, 2, 3, 7, 4096])
def test_bom_decides_the_encoding_at_any_block_size(file, monkeypatch, encoding, block_size):
    monkeypatch.setattr(text_io, "BLOCK_SIZE", block_size)
    path = file("a", "\ufeffTür 😀\r\n\r\n上\r\nEnde".encode(encoding))
    assert read_lines(path) == read_lines(path, "cp1252") == ["Tür 😀", "", "上", "Ende"]


@pytest.mark.parametrize(
    ("encoding", "text"), [("cp1252", "„Tür“"), ("shift_jis", "日本語"), ("cp850", "Tür")]
)
def test_encoding_names_any_other_codec(file, encoding, text):
    assert read_lines(file("a", text.encode(encoding)), encoding) == [text]


@pytest.mark.parametrize("encoding", ["klingon", "base64"])
def test_unknown_encoding_is_refused(file, refused, encoding):
    with refused("--encoding", encoding):
        read_lines(file("a", "text"), encoding)


def test_utf16_without_bom_needs_the_encoding(file, refused):
    path = file("a", "one\ntwo\n".encode("utf-16-le"))
    with refused("NUL", "--encoding"):
        read_lines(path)
    assert read_lines(path, "utf-16le") == ["one", "two"]


@pytest.mark.skipif(os.name == "nt", reason="needs /dev/fd")
def test_iter_lines_yields_a_line_before_the_pipe_closes():
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(read_descriptor), os.fdopen(write_descriptor, "wb", buffering=0) as writer:
        writer.write(b"first\nsec")
        assert next(iter_lines(f"/dev/fd/{read_descriptor}")) == "first"

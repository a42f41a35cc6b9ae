import bz2
import gzip
import lzma

import pytest

from nmt_core.inference.shards import clear_shards, write_in_shards


def convert_to_upper(lines, first_line):
    return [line.upper() for line in lines]


@pytest.mark.parametrize(
    ("suffix", "module"), [(".gz", gzip), (".GZ", gzip), (".bz2", bz2), (".xz", lzma)]
)
@pytest.mark.parametrize(("lines", "expected"), [(["ä", "", "c"], "Ä\n\nC\n"), ([], "")])
def test_output_is_compressed_by_its_suffix(tmp_path, monkeypatch, suffix, module, lines, expected):
    monkeypatch.setattr("nmt_core.inference.shards.LINES_PER_SHARD", 2)
    output = tmp_path / f"out{suffix}"
    write_in_shards(lines, convert_to_upper, "job", output)
    assert output.stat().st_size > 0
    assert module.decompress(output.read_bytes()).decode() == expected


def test_output_created_during_job_is_kept_with_the_shards(tmp_path, file, refused):
    def create_output(lines, first_line):
        file("out", "user data")
        return ["first attempt"]

    output = tmp_path / "out"
    with refused(output, "exists"):
        write_in_shards(["a"], create_output, "job", output)
    assert output.read_text() == "user data"
    output.unlink()
    write_in_shards(["a"], convert_to_upper, "job", output)
    assert output.read_text() == "first attempt\n"


def test_clear_shards_keeps_a_users_files(tmp_path, file):
    (tmp_path / "out.shards").mkdir()
    names = ["1.shard", "data.shards.txt", "lock", "notes.txt"]
    for name in names:
        file(f"out.shards/{name}", "user data")
    write_in_shards(["a"], convert_to_upper, "job", tmp_path / "out")
    clear_shards(tmp_path / "out")
    assert sorted(path.name for path in (tmp_path / "out.shards").iterdir()) == names


def test_shards_of_version_0_2_0_are_reused_and_cleared(tmp_path, file):
    (tmp_path / "out.shards").mkdir()
    file("out.shards/lock", "")
    file("out.shards/750c4947a4c9f77bc883a9d17cbe00e6.shard", "earlier\n")
    file(f"out.shards/{'0' * 32}.shard.partial", "cut sh")
    write_in_shards(["a"], convert_to_upper, "job", tmp_path / "out")
    clear_shards(tmp_path / "out")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier\n"]

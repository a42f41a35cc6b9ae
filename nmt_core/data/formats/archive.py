"""Zip archives, such as OPUS's Moses downloads, and the limits on what an archive may unpack to."""

import re
import zipfile
from collections import defaultdict

from nmt_core.data.formats.table import warn_once
from nmt_core.data.languages import parse_file_language, select_language_pair
from nmt_core.data.text_io import ZipMember, get_file_type, open_input
from nmt_core.errors import UserError
from nmt_core.files import PathLike

MAX_ARCHIVE_SIZE = 100_000_000_000  # uncompressed bytes; members are streamed
MAX_COMPRESSION_RATIO = 100  # text compresses about 3 times, and a worksheet about 10
MIN_BOMB_SIZE = 20_000_000  # uncompressed bytes below which any ratio is harmless

_DOCUMENTATION = re.compile(r"(^|/)(__MACOSX/|\.|(readme|licen[cs]e|citation|_about)\b)", re.I)
_COMPRESSED_SUFFIXES = (".zip", ".gz", ".bz2", ".xz", ".xlsx", ".xlsm")
_OPUS_METADATA_SUFFIXES = (".ids", ".xml", ".scores", ".domain")


def list_checked_members(path: PathLike, max_size: int) -> list[str]:
    """Return the names of the files in the zip archive `path`, without unpacking any.

    An archive is refused if it unpacks to more than `max_size` bytes or looks like a zip bomb.
    `zipfile` never reads more from a member than the size that it declares.
    """
    with open_input(path, "rb") as file, zipfile.ZipFile(file) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
        packed_size = file.seek(0, 2)
    size = sum(member.file_size for member in members)
    if size > max_size:
        raise UserError(f"{path} unpacks to {size:,} bytes; the limit is {max_size:,}")
    if size > max(MIN_BOMB_SIZE, MAX_COMPRESSION_RATIO * packed_size):
        limit = f"the limit is {MAX_COMPRESSION_RATIO} times its size of {packed_size:,}"
        raise UserError(f"{path} unpacks to {size:,} bytes; {limit}")
    for member in members:
        is_encrypted = member.flag_bits & 1
        if is_encrypted or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            cause = "is encrypted" if is_encrypted else "is not compressed with Deflate"
            raise UserError(f"{path}: {member.filename} {cause}; unpack the archive first")
    names = [member.filename for member in members]
    if len(set(names)) < len(names):
        raise UserError(f"{path} has several files of the same name; unpack the archive first")
    return names


def list_corpus_files(path: PathLike, src_lang: str, tgt_lang: str) -> list[PathLike]:
    """Return the members of the zip archive `path` that hold text, with aligned files adjacent.

    Of a corpus in more than two languages, the files in `src_lang` and `tgt_lang` are returned.
    """
    names = list_checked_members(path, MAX_ARCHIVE_SIZE)
    names = sorted(name for name in names if not _DOCUMENTATION.search(name))
    groups: dict[str, dict[str, str]] = defaultdict(dict)  # stem -> language -> member name
    for name in names:
        if name.lower().endswith(_COMPRESSED_SUFFIXES):
            raise UserError(f"{path} holds the compressed file {name}; unpack the archive first")
        if language := parse_file_language(name):
            stem = name.removesuffix(".txt").rpartition(".")[0]
            groups[stem][language] = name

    selected: list[str] = []
    for stem, files in groups.items():
        if len(files) < 2:
            continue
        # OPUS puts sentence ids and alignments beside the two texts.
        metadata = [stem + suffix for suffix in _OPUS_METADATA_SUFFIXES]
        names = [name for name in names if name not in (*files.values(), *metadata)]
        selected += _select_aligned_files(f"{path}/{stem}", files, src_lang, tgt_lang)
    if selected:  # any other plain text has no translation
        skipped = [name for name in names if get_file_type(name) in ("", ".txt", ".md", ".pdf")]
        names = [name for name in names if name not in skipped]
        if skipped:
            warn_once(f"{path}: skipped {', '.join(skipped)}")
    if not selected and not names:
        raise UserError(f"{path} holds no corpus")
    if len(selected) // 2 + len(names) > 1:
        warn_once(f"{path}: reading all of {', '.join(selected + names)}")
    return [ZipMember(path, name) for name in selected + names]


def _select_aligned_files(
    name: str, files: dict[str, str], src_lang: str, tgt_lang: str
) -> list[str]:
    """Return two of `files`, which are keyed by language. The caller checks their languages."""
    if len(files) == 2:
        return list(files.values())
    source, target = select_language_pair(src_lang, tgt_lang, list(files))
    if (src_lang and not source) or (tgt_lang and not target):
        missing = src_lang if src_lang and not source else tgt_lang
        raise UserError(f"{name} has no {missing!r} text, only: {', '.join(files)}")
    others = [language for language in files if language not in (source, target)]
    return [files[source or others[0]], files[target or others[-1]]]

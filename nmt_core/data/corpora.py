"""The built-in corpora: small enough to hold in memory, and each with a fixed split."""

import os
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import compress
from pathlib import Path

from nmt_core.data import leakage
from nmt_core.data.downloads import fetch_file
from nmt_core.data.formats import Pair, read_pairs
from nmt_core.data.large_corpora import LARGE_CORPORA, get_prepared_paths
from nmt_core.data.toy import corpus as toy
from nmt_core.errors import UserError, make_unknown_name_error
from nmt_core.files import PathLike, wrap_write_errors, write_bytes

SPLITS = ("train", "valid", "test")


@dataclass(frozen=True, repr=False)
class Corpus:
    """The training, validation and test pairs of one translation direction, in memory."""

    src_lang: str
    tgt_lang: str
    train: list[Pair]
    valid: list[Pair]
    test: list[Pair]

    def __repr__(self) -> str:
        sizes = ", ".join(f"{len(getattr(self, split)):,} {split}" for split in SPLITS)
        return f"{self.pair}: {sizes} pairs"

    @property
    def pair(self) -> str:
        """The language pair, such as "de-en"."""
        return f"{self.src_lang}-{self.tgt_lang}"

    def swap_languages(self) -> "Corpus":
        """Return the corpus for the opposite direction."""
        splits = (_swap_sides(getattr(self, split)) for split in SPLITS)
        return Corpus(self.tgt_lang, self.src_lang, *splits)

    def write(self, directory: PathLike) -> None:
        """Write one text file for each split and language, such as train.de.

        Args:
            directory: The output directory. An existing file with other content is an error.
        """
        contents = {}
        for split in SPLITS:
            for side, language in enumerate((self.src_lang, self.tgt_lang)):
                text = "".join(f"{pair[side]}\n" for pair in getattr(self, split))
                contents[f"{split}.{language}"] = text.encode()
        write_text_files(directory, contents)


def write_text_files(directory: PathLike, contents: dict[str, bytes]) -> None:
    """Write the files of `contents`, by name, that `directory` lacks. None is overwritten."""
    with wrap_write_errors(Path(directory)):
        missing = {}
        for name, content in contents.items():
            path = Path(directory, name)
            if not os.path.lexists(path):
                missing[path] = content
            elif not path.is_file() or path.read_bytes() != content:
                raise UserError(f"{path} exists and holds other text; use another --out")
        Path(directory).mkdir(parents=True, exist_ok=True)
    for path, content in missing.items():
        write_bytes(path, content, overwrite=False)


def _swap_sides(pairs: list[Pair]) -> list[Pair]:
    return [(target, source) for source, target in pairs]


def _orient_splits(splits: list[list[Pair]], src_lang: str) -> list[list[Pair]]:
    """Return `splits`, whose pairs have English first, with `src_lang` first."""
    return splits if src_lang == "en" else [_swap_sides(pairs) for pairs in splits]


def _load_multi30k(pattern: str, src_lang: str, tgt_lang: str) -> list[list[Pair]]:
    splits = []
    for split in ("train", "val", "test_2016_flickr"):
        paths = [fetch_file(pattern.format(split, language)) for language in (src_lang, tgt_lang)]
        splits.append(list(read_pairs(paths, src_lang, tgt_lang)))
    return splits


def _load_tatoeba(archive: str, member: str, src_lang: str, tgt_lang: str) -> list[list[Pair]]:
    """Split by group: Tatoeba has no official split, and a sentence has several translations."""
    text = zipfile.Path(fetch_file(archive), member).read_bytes().decode("utf-8-sig")
    rows = (line.split("\t") for line in text.split("\n") if line)
    pairs = [(row[0].strip(), row[1].strip()) for row in rows]
    split_indices = leakage.split_by_group(leakage.hash_pairs(pairs), [1000, 2000])
    splits = [list(compress(pairs, split_indices == index)) for index in range(len(SPLITS))]
    return _orient_splits(splits, src_lang)


def _generate_toy_splits(src_lang: str, tgt_lang: str) -> list[list[Pair]]:
    splits = [toy.pairs(6000, "train"), toy.pairs(200, "valid"), toy.pairs(400, "test")]
    return _orient_splits(splits, src_lang)


@dataclass(frozen=True)
class CorpusInfo:
    """The description and the loader of a built-in corpus."""

    about: str
    languages: tuple[str, ...]  # the first two are the default direction
    load: Callable[[str, str], list[list[Pair]]]


_MULTI30K_CREDIT = "Elliott et al. 2016; non-commercial research and education"
_TATOEBA_CREDIT = "tatoeba.org contributors, by way of manythings.org; CC BY 2.0"
CORPORA = {
    "toy": CorpusInfo(
        "synthetic sentences from a grammar; needs no network", ("en", "de"), _generate_toy_splits
    ),
    "multi30k": CorpusInfo(
        f"29,000 image captions ({_MULTI30K_CREDIT})",
        ("de", "en", "fr"),
        partial(_load_multi30k, "multi30k/task1/{}.{}.gz"),
    ),
    "multi30k-tok": CorpusInfo(
        "the same, lower-cased and tokenized by its publishers",
        ("en", "de"),
        partial(_load_multi30k, "multi30k/task1-tok/{}.lc.norm.tok.{}"),
    ),
    "tatoeba-en-de": CorpusInfo(
        f"169,000 everyday sentences ({_TATOEBA_CREDIT})",
        ("en", "de"),
        partial(_load_tatoeba, "tatoeba-en-de/deu-eng.zip", "deu.txt"),
    ),
    "tatoeba-en-ja": CorpusInfo(
        f"62,000 everyday sentences ({_TATOEBA_CREDIT} FR)",
        ("en", "ja"),
        partial(_load_tatoeba, "tatoeba-en-ja/jpn-eng.zip", "jpn.txt"),
    ),
}


def load_corpus(name: str, src_lang: str | None = None, tgt_lang: str | None = None) -> Corpus:
    """Return a built-in corpus, downloaded on first use, or a prepared large one.

    Args:
        name: A corpus that `nmt data` lists, such as "toy" or "multi30k".
        src_lang: The source language. By default, the corpus's first that is not `tgt_lang`.
        tgt_lang: The target language. By default English, or else the first that is not `src_lang`.
    """
    languages = resolve_language_pair(name, src_lang, tgt_lang)
    if name in LARGE_CORPORA:
        splits = (
            read_pairs(get_prepared_paths(name, split, *languages), *languages) for split in SPLITS
        )
        return Corpus(*languages, *map(list, splits))
    return Corpus(*languages, *CORPORA[name].load(*languages))


def resolve_language_pair(name: str, src_lang: str | None, tgt_lang: str | None) -> tuple[str, str]:
    """Return `src_lang` and `tgt_lang`, with the defaults of the corpus `name` for None."""
    if name not in CORPORA | LARGE_CORPORA:
        raise make_unknown_name_error("corpus", name, CORPORA | LARGE_CORPORA)
    languages = (LARGE_CORPORA.get(name) or CORPORA[name]).languages
    src_lang = src_lang or next(language for language in languages if language != tgt_lang)
    target_languages = [language for language in languages if language != src_lang]
    tgt_lang = tgt_lang or ("en" if "en" in target_languages else target_languages[0])
    if src_lang not in languages or tgt_lang not in target_languages:
        raise UserError(
            f"--src-lang and --tgt-lang must be two of {name}'s {', '.join(languages)}, "
            f"got {src_lang!r} and {tgt_lang!r}"
        )
    return src_lang, tgt_lang

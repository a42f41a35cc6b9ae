"""Resolving a job's arguments into corpora and languages."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from nmt_core.data.arguments import (
    PairFiles,
    PairSource,
    complete_languages,
    detect_languages,
    list_paths,
    parse_pairs,
)
from nmt_core.data.corpora import load_corpus, resolve_language_pair
from nmt_core.data.corpus import CorpusStats, ParallelCorpus
from nmt_core.data.formats import Pair
from nmt_core.data.languages import parse_file_language
from nmt_core.data.large_corpora import LARGE_CORPORA, get_prepared_paths
from nmt_core.errors import UserError
from nmt_core.settings.base import to_cli_flag
from nmt_core.settings.training import DataSettings

MAX_VALIDATION_TOKENS = 4096  # --max-length does not apply to validation pairs
MIXING_FIELDS = {"tag", "upsample"}  # the settings that apply only with synthetic data


def read_held_out_pairs(
    source: PairSource | None,
    src_lang: str,
    tgt_lang: str,
    max_length: int = MAX_VALIDATION_TOKENS,
    *,
    encoding: str | None = None,
) -> list[Pair]:
    """Return the cleaned pairs of `source`, or [] for None. A source without any is an error."""
    if source is None:
        return []
    source = parse_pairs(source, "held-out pairs", encoding)
    corpus = ParallelCorpus(source, src_lang, tgt_lang, max_length)
    corpus.compute_stats()  # raises if no pair is usable
    return list(corpus)


def validate_mixing_options(overrides: Mapping[str, Any], missing_flag: str) -> None:
    """Raise `UserError` if `overrides` set a mixing option, which requires `missing_flag`.

    Default values are accepted, so that the settings of one run can be passed to another.
    """
    for name in sorted(MIXING_FIELDS & overrides.keys()):
        if overrides[name] != getattr(DataSettings, name):
            raise UserError(f"{to_cli_flag(name)} has no effect without {missing_flag}")


def load_synthetic_corpus(
    synthetic: PairSource | None,
    authentic_corpus: ParallelCorpus,
    overrides: Mapping[str, Any],
    has_teachers: bool,
    encoding: str | None = None,
) -> tuple[ParallelCorpus, CorpusStats] | None:
    """Return the back-translated pairs `synthetic` and their statistics; None if there are none.

    They take the languages and the length limit of `authentic_corpus`.
    """
    if synthetic is None:
        validate_mixing_options(overrides, "--synthetic")
        return None
    if has_teachers and overrides.get("distil") != "word":
        raise UserError("--teacher would replace the targets of --synthetic; use --distil word")
    corpus = replace(authentic_corpus, source=parse_pairs(synthetic, "synthetic", encoding))
    return corpus, corpus.compute_stats()


def enable_documents(
    corpus: ParallelCorpus, valid: ParallelCorpus | None
) -> tuple[ParallelCorpus, ParallelCorpus]:
    """Return `corpus` and `valid` with their document boundaries, for a document-level model.

    `valid` is required, because sentences held out at random would have no context.
    """
    if valid is None:
        raise UserError("a document-level model needs documents as --valid, but none were given")
    return replace(corpus, documents=True), replace(valid, documents=True)


def resolve_corpora(
    train: PairSource | None,
    valid: PairSource | None,
    data: str | None,
    src_lang: str | None,
    tgt_lang: str | None,
    max_length: int,
    resolve_languages: Callable[[Any, Any], tuple[Any, Any]] | None = None,
    encoding: str | None = None,
) -> tuple[ParallelCorpus, ParallelCorpus | None]:
    """Return the training corpus, and the validation corpus if there is one.

    A language comes from the first of these that has it: `src_lang` or `tgt_lang`; the file
    names; `resolve_languages(src_lang, tgt_lang)`, which may also reject one; and the files'
    headers or attributes. The other arguments are those of `nmt_core.train`.
    """
    if (train is None) == (data is None):
        received = "neither" if train is None else "both"
        raise UserError(f"give either --train FILES or --data NAME; got {received}")
    train = None if train is None else parse_pairs(train, "train", encoding)
    valid = None if valid is None else parse_pairs(valid, "valid", encoding)
    if isinstance(train, PairFiles) and len(paths := list_paths(train)) == 2:
        file_languages = (parse_file_language(paths[0]), parse_file_language(paths[1]))
        src_lang, tgt_lang = complete_languages(src_lang, tgt_lang, file_languages)
    if resolve_languages:
        src_lang, tgt_lang = resolve_languages(src_lang, tgt_lang)
    if train is not None and not (src_lang and tgt_lang):
        src_lang, tgt_lang = complete_languages(src_lang, tgt_lang, detect_languages(train))

    if data in LARGE_CORPORA:  # streamed from disk
        src_lang, tgt_lang = resolve_language_pair(data, src_lang, tgt_lang)
        train = get_prepared_paths(data, "train", src_lang, tgt_lang)
        if valid is None:
            valid = get_prepared_paths(data, "valid", src_lang, tgt_lang)
    elif data is not None:
        corpus = load_corpus(data, src_lang, tgt_lang)
        src_lang, tgt_lang = corpus.src_lang, corpus.tgt_lang
        train = corpus.train
        if valid is None:
            valid = corpus.valid
    if not src_lang or not tgt_lang:
        raise UserError(
            "the training data does not name both languages; "
            "give --src-lang and --tgt-lang, such as de and en"
        )
    valid_corpus = None
    if valid is not None:
        valid_corpus = ParallelCorpus(valid, src_lang, tgt_lang, MAX_VALIDATION_TOKENS)
    return ParallelCorpus(train, src_lang, tgt_lang, max_length), valid_corpus

"""The five corpora that a system is built from, and the removal of overlap between them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, compress, filterfalse
from typing import Self

from nmt_core.data.arguments import (
    MonolingualCorpus,
    PairSource,
    TextSource,
    parse_pairs,
    parse_text,
)
from nmt_core.data.corpora import load_corpus
from nmt_core.data.corpus import ParallelCorpus
from nmt_core.data.formats import Pair
from nmt_core.data.large_corpora import LARGE_CORPORA, get_prepared_paths
from nmt_core.data.leakage import HeldOutIndex, hash_pairs, split_by_group
from nmt_core.data.preprocessing import MAX_SAMPLE_PAIRS
from nmt_core.errors import UserError
from nmt_core.files import hash_json
from nmt_core.log import log
from nmt_core.tasks.inputs import read_held_out_pairs, resolve_corpora

MAX_HELD_OUT_PAIRS = 1000  # in a tuning or test set that is split from the training data


@dataclass(frozen=True)
class CorpusSizes:
    """The sizes of the corpora, which are all that a plan depends on."""

    authentic_pairs: int  # including the in-domain pairs
    mean_length: float  # tokens per sentence
    in_domain_pairs: int
    mono_lines: int
    held_out_pairs: int  # tuning and test pairs


@dataclass(frozen=True)
class SystemInputs:
    """A system's corpora. `train` and `mono` are streamed, and the others are in memory."""

    train: ParallelCorpus
    mono: ParallelCorpus | None
    in_domain: list[Pair]
    valid: list[Pair]
    test: list[Pair]
    sizes: CorpusSizes
    content_hash: str

    @classmethod
    def load(
        cls,
        train: PairSource | None,
        valid: PairSource | None,
        test: PairSource | None,
        in_domain: PairSource | None,
        mono: TextSource | None,
        data: str | None,
        src_lang: str | None,
        tgt_lang: str | None,
        max_length: int,
        encoding: str | None = None,
    ) -> Self:
        """Read every corpus once. The arguments are those of `nmt_core.system`.

        A missing tuning or test set is held out from the in-domain pairs, or else from `train`.
        """
        corpus, valid_corpus = resolve_corpora(
            train, valid, data, src_lang, tgt_lang, max_length, encoding=encoding
        )
        test = None if test is None else parse_pairs(test, "test", encoding)
        in_domain = None if in_domain is None else parse_pairs(in_domain, "in_domain", encoding)
        mono = None if mono is None else parse_text(mono, "mono", encoding)
        languages = (corpus.src_lang, corpus.tgt_lang)
        stats = corpus.compute_stats()
        if data in LARGE_CORPORA:
            test = test or get_prepared_paths(data, "test", *languages)
            mono_path = get_prepared_paths(data, "mono", *languages)[1]
            mono = mono or (mono_path if mono_path.exists() else None)
        elif data:
            test = test or load_corpus(data, *languages).test

        in_domain_pairs = read_held_out_pairs(in_domain, *languages, max_length)
        valid_pairs = read_held_out_pairs(valid_corpus.source if valid_corpus else None, *languages)
        test_pairs = read_held_out_pairs(test, *languages)
        _require_disjoint(valid_pairs, test_pairs)
        if not valid_pairs or not test_pairs:
            candidates = in_domain_pairs or corpus.sample_pairs(MAX_SAMPLE_PAIRS, stats.pairs)
            valid_pairs, test_pairs = _hold_out_missing_sets(candidates, valid_pairs, test_pairs)
        if in_domain_pairs:
            in_domain_pairs = _remove_overlap(in_domain_pairs, valid_pairs + test_pairs)
            if not in_domain_pairs:
                raise UserError(
                    "every --in-domain pair shares a sentence with the tuning or test set; "
                    "expected at least one that does not"
                )

        mono_corpus = None if mono is None else replace(corpus, source=MonolingualCorpus(mono))
        mono_stats = mono_corpus.compute_stats() if mono_corpus else None
        mono_hash = mono_stats.sha256 if mono_stats else None
        sizes = CorpusSizes(
            authentic_pairs=stats.pairs + len(in_domain_pairs),
            mean_length=max(1, stats.tokens / stats.pairs),
            in_domain_pairs=len(in_domain_pairs),
            mono_lines=mono_stats.pairs if mono_stats else 0,
            held_out_pairs=len(valid_pairs) + len(test_pairs),
        )
        digest = hash_json([stats.sha256, mono_hash, in_domain_pairs, valid_pairs, test_pairs])
        log.info(corpus.describe_first_pair())
        return cls(corpus, mono_corpus, in_domain_pairs, valid_pairs, test_pairs, sizes, digest)

    def iter_authentic_pairs(self) -> Iterator[Pair]:
        """Yield the general pairs that are neither in-domain nor held out, then the in-domain."""
        held_out = HeldOutIndex(self.valid + self.test)
        in_domain = set(self.in_domain)
        general = (
            pair
            for pair in self.train
            if pair not in in_domain and not held_out.shares_sentence(pair)
        )
        return chain(general, self.in_domain)

    def iter_monolingual_lines(self) -> Iterator[str]:
        """Yield the monolingual lines that occur in no tuning or test pair."""
        held_out = HeldOutIndex(self.valid + self.test)
        return (line for line, _ in filterfalse(held_out.shares_sentence, self.mono or []))


def _remove_overlap(pairs: list[Pair], held_out_pairs: list[Pair]) -> list[Pair]:
    """Return those `pairs` that share no sentence with `held_out_pairs`."""
    return list(filterfalse(HeldOutIndex(held_out_pairs).shares_sentence, pairs))


def _require_disjoint(valid_pairs: list[Pair], test_pairs: list[Pair]) -> None:
    overlap = list(filter(HeldOutIndex(valid_pairs).shares_sentence, test_pairs))
    if overlap:
        raise UserError(
            f"--valid and --test overlap in {len(overlap):,} of {len(test_pairs):,} test pairs, "
            f"such as {overlap[0][0][:60]!r}. Tuning on them would inflate the test score; "
            "remove them from one set"
        )


def _hold_out_missing_sets(
    candidates: list[Pair], valid_pairs: list[Pair], test_pairs: list[Pair]
) -> tuple[list[Pair], list[Pair]]:
    """Return `valid_pairs` and `test_pairs`; an empty one becomes a tenth of `candidates`."""
    candidates = _remove_overlap(candidates, valid_pairs + test_pairs)
    set_size = min(MAX_HELD_OUT_PAIRS, max(1, len(candidates) // 10))
    split_ids = split_by_group(hash_pairs(candidates), [set_size, set_size])
    valid_pairs = valid_pairs or list(compress(candidates, split_ids == 1))
    test_pairs = test_pairs or list(compress(candidates, split_ids == 2))
    log.info(f"tuning on {len(valid_pairs):,} pairs and testing on {len(test_pairs):,}")
    return valid_pairs, test_pairs

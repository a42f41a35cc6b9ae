"""From a corpus to what training reads: a validation set, subwords and arrays of ids."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, compress, filterfalse
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from nmt_core.data import leakage
from nmt_core.data.arguments import MonolingualCorpus
from nmt_core.data.cleaning import describe_drop_counts, get_length_rejection_reason
from nmt_core.data.corpus import CorpusStats, ParallelCorpus
from nmt_core.data.documents import DocumentContext
from nmt_core.data.formats import Pair
from nmt_core.data.indexed_dataset import IndexedDataset, open_dataset_writer
from nmt_core.data.normalization import VocabularyNormalizer, normalize_text
from nmt_core.data.tokenizer import BT, EOS, SentencePieceTokenizer
from nmt_core.errors import UserError
from nmt_core.files import read_json, write_bytes, write_json
from nmt_core.log import log
from nmt_core.settings.training import DataSettings

PAIRS_PER_SUBWORD = 5  # the size of the sample that subwords are learnt from
MAX_SAMPLE_PAIRS = 250_000  # pairs; those for validation and for the subwords are drawn from these
SIDES, DISTILLED = ("source", "target"), "distilled-"


class CorpusPartition(NamedTuple):
    """A part of the training data."""

    pairs: Iterable[Pair]
    dropped: Counter[str]
    tag: Sequence[int] = ()  # what each source begins with
    copies: int = 1
    history: DocumentContext | None = None  # puts the earlier sentences before each source


@dataclass(frozen=True)
class PreprocessedCorpus:
    tokenizer: SentencePieceTokenizer
    source: IndexedDataset
    target: IndexedDataset
    valid: list[Pair]
    encoding_seconds: float  # that the corpus took to turn into ids
    distilled: bool  # the targets are a teacher's
    right_to_left: bool
    normalized_vocabulary: bool = False  # `subwords` was learnt from normalized sources

    @classmethod
    def load(cls, folder: Path) -> Self:
        subwords, facts = (
            SentencePieceTokenizer.load(folder / "subwords.model"),
            read_json(folder / "data.json"),
        )
        if subwords.digest != facts["subwords_sha256"]:
            raise UserError(f"{folder / 'subwords.model'} has changed since this run began")
        prefix = DISTILLED if facts.get("distilled") else ""
        source, target = (
            IndexedDataset.load(folder / (prefix + side), len(subwords)) for side in SIDES
        )
        valid = [(src, tgt) for src, tgt in facts["valid"]]
        seconds, turned = facts.get("encoding_seconds", 0), facts.get("right_to_left", False)
        normalized = facts.get("normalized_vocabulary", False)
        return cls(subwords, source, target, valid, seconds, bool(prefix), turned, normalized)

    def iter_pairs(self) -> Iterator[Pair]:
        """The training pairs, as text again."""
        decode, step = self.tokenizer.decode, -1 if self.right_to_left else 1
        return (
            (decode(x[::step]), decode(y[::step]))
            for x, y in zip(self.source, self.target, strict=True)
        )


def preprocess_corpus(
    corpus: ParallelCorpus,
    survey: CorpusStats,
    valid: list[Pair] | None,
    settings: DataSettings,
    folder: Path,
    subwords: SentencePieceTokenizer | None = None,
    synthetic: tuple[ParallelCorpus, CorpusStats] | None = None,
    history: DocumentContext | None = None,
) -> None:
    """Write into `folder` what `Prepared.open` reads. Only a sample is ever held in memory."""
    wanted, given = max(20_000, PAIRS_PER_SUBWORD * settings.vocab_size), valid is not None
    sample = corpus.sample_pairs(max(MAX_SAMPLE_PAIRS, wanted), survey.pairs)
    if valid is None:
        valid, sample = _hold_out(sample)
    rows = np.sort(np.random.default_rng(0).permutation(len(sample))[:wanted])
    normalize = _select_normalizer(corpus, subwords)
    sampled_pairs = _normalize_sources((sample[row] for row in rows), normalize)
    lines = (line for pair in sampled_pairs for line in pair)
    subwords = subwords or SentencePieceTokenizer.train(
        lines, settings.vocab_size, settings.subword_type
    )
    sample.clear()

    held_out, dropped = leakage.HeldOutIndex(filter(any, valid)), survey.dropped.copy()
    training = (
        held_out.track_overlap(corpus) if given else filterfalse(held_out.shares_sentence, corpus)
    )
    began, portions = time.monotonic(), [CorpusPartition(training, dropped, history=history)]
    if synthetic:
        portions = mix_synthetic_data(portions[0], survey.pairs, *synthetic, held_out, settings)
    portions = [p._replace(pairs=_normalize_sources(p.pairs, normalize)) for p in portions]
    kept, *more = _write_ids(portions, subwords, settings, folder)
    seconds = time.monotonic() - began
    unseen = survey.pairs - kept - (dropped - survey.dropped).total() - (0 if given else len(valid))
    dropped += Counter({"like a held-out pair": unseen})
    if history:
        dropped -= Counter(empty=history.boundaries)
        log.info(f"data: {history.boundaries + 1:,} documents, as marked by blank lines")
    if held_out.overlap:
        log.warning(
            f"{held_out.overlap:,} of {len(held_out.keys):,} validation pairs also occur in the "
            "training data, so validation scores will be too high"
        )
    log.info(
        f"data: {kept:,} training pairs (dropped: {describe_drop_counts(dropped)}), "
        f"{len(held_out.keys):,} validation pairs, {len(subwords):,} subwords"
    )
    if synthetic:
        log.info(
            f"data: {more[0]:,} synthetic pairs, {'' if settings.tag else 'not '}tagged (dropped: "
            f"{describe_drop_counts(portions[1].dropped)}), beside {portions[0].copies} x the real ones"
        )
    write_bytes(folder / "subwords.model", subwords.model)
    facts = {"pairs": kept, "dropped": dict(dropped), "subwords_sha256": subwords.digest}
    facts["right_to_left"] = settings.right_to_left
    facts["normalized_vocabulary"] = normalize is normalize_text
    valid = list(_normalize_sources(valid, normalize))
    write_json(folder / "data.json", facts | {"encoding_seconds": seconds, "valid": valid})


def _select_normalizer(
    corpus: ParallelCorpus, subwords: SentencePieceTokenizer | None
) -> Callable[[str], str]:
    """Return the function that normalizes the sources of `corpus` for inherited `subwords`."""
    if isinstance(corpus.source, MonolingualCorpus):
        return lambda text: text  # a language model's source must equal its target
    if subwords is None:
        return normalize_text
    return VocabularyNormalizer(subwords, corpus.src_lang, corpus.tgt_lang)


def _normalize_sources(pairs: Iterable[Pair], normalize: Callable[[str], str]) -> Iterator[Pair]:
    return ((normalize(source).strip(), target) for source, target in pairs)


def mix_synthetic_data(
    real: CorpusPartition,
    pairs: int,
    synthetic: ParallelCorpus,
    survey: CorpusStats,
    held_out: leakage.HeldOutIndex,
    s: DataSettings,
) -> list[CorpusPartition]:
    """Real `pairs`, repeated to weigh as much as the synthetic ones, which are tagged as such."""
    copies = s.upsample or max(1, round(survey.pairs / pairs))
    unseen = filterfalse(held_out.shares_sentence, synthetic)
    return [
        real._replace(copies=copies),
        CorpusPartition(unseen, survey.dropped.copy(), [BT] if s.tag else []),
    ]


def replace_targets(folder: Path, targets: Iterable[str], settings: DataSettings) -> None:
    """From now on, `Prepared.open` gives these targets, one for each of its sources."""
    data, dropped = PreprocessedCorpus.load(folder), Counter[str]()
    pairs = zip(map(data.tokenizer.decode, data.source), targets, strict=True)
    (kept,) = _write_ids(
        [CorpusPartition(pairs, dropped)], data.tokenizer, settings, folder, DISTILLED
    )
    log.info(
        f"data: {kept:,} pairs with the teacher's targets (dropped: {describe_drop_counts(dropped)})"
    )
    write_json(folder / "data.json", read_json(folder / "data.json") | {"distilled": True})


def _hold_out(pairs: list[Pair]) -> tuple[list[Pair], list[Pair]]:
    """The validation pairs and the others."""
    chosen = (
        leakage.split_by_group(leakage.hash_pairs(pairs), [min(1000, max(1, len(pairs) // 20))]) > 0
    )
    log.info(f"holding out {chosen.sum():,} pairs that share no sentence with the rest")
    return list(compress(pairs, chosen)), list(compress(pairs, ~chosen))


def _write_ids(
    portions: Sequence[CorpusPartition],
    subwords: SentencePieceTokenizer,
    s: DataSettings,
    folder: Path,
    prefix: str = "",
) -> list[int]:
    """Encode the pairs, drop those of unusable length, and return how many of each are left."""
    kept, step = [0] * len(portions), -1 if s.right_to_left else 1
    with (
        open_dataset_writer(folder / f"{prefix}source", len(subwords)) as sources,
        open_dataset_writer(folder / f"{prefix}target", len(subwords)) as targets,
    ):
        for number, (pairs, dropped, tag, copies, history) in enumerate(portions):
            for chunk in batched(pairs, 10_000):
                encoded = list(zip(*map(subwords.encode, zip(*chunk, strict=True)), strict=True))
                faults = [
                    get_length_rejection_reason(source, target, s) for source, target in encoded
                ]
                dropped.update(filter(None, faults))
                openings = history.iter_context_ids(encoded) if history else [tag] * len(encoded)
                good = [
                    row for *row, fault in zip(openings, encoded, faults, strict=True) if not fault
                ]
                sources.write([[*opening, *x[::step], EOS] for opening, (x, _) in good] * copies)
                targets.write([[*y[::step], EOS] for _, (_, y) in good] * copies)
                kept[number] += len(good)
            if not kept[number]:
                left = f"no {'synthetic' if number else 'training'} pairs are left"
                limits = "see --max-length and --max-ratio"
                raise UserError(f"{left} (dropped: {describe_drop_counts(dropped)}); {limits}")
    return kept

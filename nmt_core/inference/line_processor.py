"""The steps between lines of text and an engine: normalize, split, search and detokenize."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nmt_core.data.documents import DocumentContext
from nmt_core.data.languages import get_word_separator
from nmt_core.errors import UserError
from nmt_core.inference.attention import (
    ATTENTION_READ_AHEAD_BATCHES,
    AttentionResult,
    iter_attention_results,
)
from nmt_core.inference.documents import DocumentEngine
from nmt_core.inference.engines import Engine
from nmt_core.inference.input_lines import (
    InputLine,
    encode_pair,
    encode_sentences,
    iter_line_chunks,
)
from nmt_core.inference.nbest import Translation, combine_nbest_lists, decode_hypotheses
from nmt_core.inference.passthrough import copy_line, get_indentation, has_translatable_text
from nmt_core.inference.scoring import IdPair, Likelihood, score_pairs
from nmt_core.models.base import TranslationModel
from nmt_core.models.serialization import TextConfig
from nmt_core.search.base import Hypothesis
from nmt_core.search.mbr import rank_by_mbr
from nmt_core.settings.models import DocumentContextSettings
from nmt_core.settings.search import SearchSettings

DIVERGED_MESSAGE = "the model's probabilities are not finite; its training diverged"


class SentenceResult(NamedTuple):
    """The outcome of the search for one sentence of a line."""

    source_ids: list[int]
    hypotheses: list[Hypothesis]  # best first


@dataclass
class LineProcessor:
    """Processes the lines of one call of a `Translator`, in order."""

    engine: Engine
    text: TextConfig
    settings: SearchSettings
    document_settings: DocumentContextSettings | None  # those of a document-level model
    normalizes_lines: bool
    copies_lines: bool  # whether lines without translatable text bypass the model
    warn: Callable[[str], None]

    def __post_init__(self) -> None:
        if self.document_settings is not None:
            self.engine = DocumentEngine(self.engine, self.document_settings)

    def normalize_line(self, line: InputLine) -> InputLine:
        """Return `line` with its source in the form that the model was trained on."""
        if not self.normalizes_lines:
            return line
        return InputLine(line.number, self.text.normalize_source(line.source), line.translation)

    def search_lines(self, lines: Sequence[InputLine]) -> list[list[SentenceResult]]:
        """Return a result for each sentence of each of the `lines`; none if blank or copied."""
        sentences_by_line = []
        for line in lines:
            normalized = self.normalize_line(line)
            sentences = []
            if not self.copies_lines or has_translatable_text(line.source):
                split = self.settings.split_sentences
                sentences = encode_sentences(normalized, self.text, split, self.warn)
            is_copied = not sentences and bool(normalized.source.strip())
            if is_copied and isinstance(self.engine, DocumentEngine):
                self.engine.copied_lines.add(line.number)
            sentences_by_line.append(sentences)

        all_sentences = [sentence for sentences in sentences_by_line for sentence in sentences]
        hypothesis_lists = self.engine.translate_batch(all_sentences, self.settings)
        if not all(hypothesis_lists):
            raise UserError(DIVERGED_MESSAGE)
        if self.settings.mbr:
            tokenizer = self.text.tokenizer
            hypothesis_lists = [rank_by_mbr(samples, tokenizer) for samples in hypothesis_lists]
        remaining_lists = iter(hypothesis_lists)
        return [
            [SentenceResult(sentence.ids, next(remaining_lists)) for sentence in sentences]
            for sentences in sentences_by_line
        ]

    def build_translations(
        self, line: InputLine, results: Sequence[SentenceResult], n: int
    ) -> list[Translation]:
        """Return up to `n` translations of `line`, from the `results` of its sentences."""
        if not results:
            return [Translation(copy_line(line.source), 0.0)]
        tokenizer = self.text.tokenizer
        nbest_lists = [decode_hypotheses(result.hypotheses, tokenizer, n) for result in results]
        translations = combine_nbest_lists(nbest_lists, n, get_word_separator(self.text.tgt_lang))
        if translations[0].cut_off:
            self.warn(
                f"line {line.number}: the translation was truncated at its maximum length "
                f"(--max-output-ratio {self.settings.max_output_ratio:g})"
            )
        indentation = get_indentation(line.source)
        return [entry._replace(text=indentation + entry.text) for entry in translations]

    def iter_scores(
        self, model: TranslationModel, lines: Iterable[str], translations: Iterable[str]
    ) -> Iterator[Likelihood]:
        """Yield the likelihood under `model` of each of the `translations` of `lines`."""
        apply_direction = self.text.apply_direction
        context = DocumentContext(self.document_settings) if self.document_settings else None
        for chunk in iter_line_chunks(lines, translations, self.settings.batch_size):
            pairs = [
                (apply_direction(source), apply_direction(target))
                for source, target in map(self.encode_pair, chunk)
            ]
            if context is not None:
                rows = zip(context.iter_context_ids(pairs), pairs, strict=True)
                pairs = [(context_ids + source, target) for context_ids, (source, target) in rows]
            yield from score_pairs(model, pairs, self.settings.batch_size)

    def iter_attention(
        self, model: TranslationModel, lines: Iterable[str], translations: Iterable[str] | None
    ) -> Iterator[AttentionResult]:
        """Yield the attention of `model` for `lines` and their `translations`, or else its own."""
        batch_size = self.settings.batch_size
        chunks = iter_line_chunks(lines, translations, batch_size, ATTENTION_READ_AHEAD_BATCHES)
        for chunk in chunks:
            pairs_by_line = [[self.encode_pair(line)] for line in chunk]  # also limits the length
            normalized_lines = [self.normalize_line(line) for line in chunk]
            if translations is None:
                for index, results in enumerate(self.search_lines(chunk)):
                    (best,) = self.build_translations(chunk[index], results, n=1)
                    normalized_lines[index] = normalized_lines[index]._replace(
                        translation=best.text
                    )
                    pairs_by_line[index] = [
                        (result.source_ids, result.hypotheses[0].tokens) for result in results
                    ]
            yield from iter_attention_results(
                model, self.text, normalized_lines, pairs_by_line, batch_size
            )

    def encode_pair(self, line: InputLine) -> IdPair:
        """Return the ids of the normalized source of `line`, and of its translation."""
        return encode_pair(self.normalize_line(line), self.text.tokenizer)

"""`Translator`: the text interface to a model, an ensemble, an export or a system."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import torch

from nmt_core.data.arguments import parse_path
from nmt_core.devices import select_device
from nmt_core.errors import UserError
from nmt_core.files import PathLike
from nmt_core.inference.attention import AttentionResult
from nmt_core.inference.engines import Engine, TorchEngine
from nmt_core.inference.input_lines import iter_line_chunks
from nmt_core.inference.line_processor import LineProcessor
from nmt_core.inference.loading import load_engine, load_rescorer, resolve_model_directory
from nmt_core.inference.nbest import Translation
from nmt_core.inference.passthrough import is_symbolic_vocabulary
from nmt_core.inference.reranking import Reranker
from nmt_core.inference.scoring import Likelihood
from nmt_core.log import log
from nmt_core.models.averaging import ModelPaths, resolve_model_paths
from nmt_core.models.base import TranslationModel
from nmt_core.models.serialization import ModelBundle, TextConfig
from nmt_core.settings.features import Feature
from nmt_core.settings.models import DocumentContextSettings
from nmt_core.settings.search import SearchSettings, build_search_settings


class Translator:
    """Translates lines of text. Its methods take any field of `SearchSettings` as a keyword."""

    def __init__(self, engine: Engine, text: TextConfig, quiet: bool = False) -> None:
        self.engine = engine
        self.text = text
        self.tokenizer = text.tokenizer
        self.warn = (lambda message: None) if quiet else log.warning
        self.directory: Path | None = None  # set by `load` for a single model, export or system
        self.normalizes_lines = True
        self.copies_lines = not is_symbolic_vocabulary(text.tokenizer)

    def __fspath__(self) -> str:
        """Return the directory that was loaded, so that a translator can stand for its path."""
        if self.directory is None:
            raise UserError(
                "expected a Translator loaded from one directory, but this one is an ensemble, "
                "rescores or is only in memory; pass the directories of its models"
            )
        return str(self.directory)

    @classmethod
    def from_bundle(cls, bundle: ModelBundle, quiet: bool = False) -> Self:
        """Return a translator for a model in memory, which it shares rather than copies.

        Args:
            bundle: The model and its text configuration.
            quiet: Whether to suppress the warnings about divided and truncated sentences.
        """
        return cls(TorchEngine(bundle.model, bundle.text), bundle.text, quiet)

    @classmethod
    def load(
        cls,
        path: ModelPaths,
        device: str | None = None,
        quiet: bool = False,
        rescore: PathLike | None = None,
    ) -> Self:
        """Return a translator for a saved model.

        Args:
            path: A directory that `train`, `system` or `export` wrote, or the name of a bundled
                model, such as "de-en". A list of models makes an ensemble.
            device: A torch device, such as "cpu" or "cuda:1". By default the best available.
            quiet: Whether to suppress the warnings about divided and truncated sentences.
            rescore: A model whose mean log-probability reorders the search's hypotheses.
        """
        paths = resolve_model_paths(path)
        if rescore is not None:
            rescorer = load_rescorer(paths, parse_path(rescore, "rescore"), select_device(device))
            return cls(rescorer, rescorer.text, quiet)
        engine, text = load_engine(paths, select_device(device))
        translator = cls(engine, text, quiet)
        if len(paths) == 1:
            translator.directory = resolve_model_directory(paths[0])
        return translator

    @property
    def model(self) -> TranslationModel:
        """The torch module. An ensemble, an export or a reranked system raises `UserError`."""
        return self._get_single_model("Translator.model")

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def context(self) -> DocumentContextSettings | None:
        """The settings of a document-level model, for which a blank line ends a document."""
        if not isinstance(self.engine, TorchEngine):
            return None
        settings: Any = self.engine.members[0].settings
        return settings if settings.is_document_level else None

    def require_feature(self, feature: Feature) -> None:
        """Raise `UserError`, naming the model, unless every model that searches has a feature.

        Args:
            feature: What the translator is about to be used for.
        """
        engine = self.engine.engine if isinstance(self.engine, Reranker) else self.engine
        if isinstance(engine, TorchEngine):
            engine.require_feature(feature)

    def __call__(self, line: str, **options: Any) -> str:
        """Return the best translation of one line.

        Args:
            line: The source text, which may hold several sentences.
            **options: Search settings, such as `beam=1`.
        """
        return self.translate([line], **options)[0]

    def translate(self, lines: Iterable[str], **options: Any) -> list[str]:
        """Return the best translation of each line, in order. A line without words is copied.

        Args:
            lines: The source lines.
            **options: Search settings.
        """
        return [translations[0].text for translations in self.stream(lines, **options)]

    def nbest(self, lines: Iterable[str], n: int, **options: Any) -> list[list[Translation]]:
        """Return distinct translations of each line, best first, as (text, score, cut_off).

        Args:
            lines: The source lines.
            n: The maximum number of translations of each line.
            **options: Search settings.
        """
        return list(self.stream(lines, n, **options))

    def stream(
        self, lines: Iterable[str], n: int = 1, *, first_line: int = 1, **options: Any
    ) -> Iterator[list[Translation]]:
        """Yield the results of `nbest`, reading 32 batches ahead, or none if `batch_size=1`.

        Args:
            lines: The source lines.
            n: The maximum number of translations of each line.
            first_line: The number of the first line, for messages and for seeding a random search.
            **options: Search settings.
        """
        settings = build_search_settings(options, n)
        processor = self._build_line_processor(settings)
        for chunk in iter_line_chunks(lines, None, settings.batch_size, first_line=first_line):
            for line, results in zip(chunk, processor.search_lines(chunk), strict=True):
                yield processor.build_translations(line, results, n)

    def steps(self, lines: Iterable[str], **options: Any) -> list[int]:
        """Return the number of sequential decoder passes that each line's translation takes.

        Args:
            lines: The source lines.
            **options: Search settings.
        """
        settings = build_search_settings(options)
        processor = self._build_line_processor(settings)
        step_counts = []
        for chunk in iter_line_chunks(lines, None, settings.batch_size):
            for results in processor.search_lines(chunk):
                best_hypotheses = [result.hypotheses[0] for result in results]
                step_counts.append(sum(h.steps or len(h.tokens) + 1 for h in best_hypotheses))
        return step_counts

    def segments(self, line: str, forced: Mapping[int, str] | None = None) -> list[list[str]]:
        """Return the tokens of each segment that a RecoverSAT generates, with its EOS or DEL.

        Args:
            line: The source, taken as one sentence.
            forced: For some segment indices, from 0, the text that the segment must start with.
        """
        model: Any = self._require_single_model(Feature.SEGMENTS)
        forced = forced or {}
        for index in forced:
            if index not in range(model.tokens_per_step):
                raise UserError(
                    f"forced has segment index {index!r}, "
                    f"expected one from 0 to {model.tokens_per_step - 1}"
                )
        settings = SearchSettings()
        (input_line,) = next(iter_line_chunks([line], None, batch_size=1))
        source_ids, _ = self._build_line_processor(settings).encode_pair(input_line)
        prefixes = {index: self.tokenizer.encode([text])[0] for index, text in forced.items()}
        segments = TorchEngine(model, self.text).generate_segments(source_ids, prefixes, settings)
        return [self.tokenizer.convert_ids_to_tokens(segment) for segment in segments]

    def score(
        self, lines: Iterable[str], translations: Iterable[str], **options: Any
    ) -> list[Likelihood]:
        """Return log p(translation | line) in nats, and its token count, for each line.

        Args:
            lines: The source lines, each taken as one sentence.
            translations: The translation of each line.
            **options: Search settings, of which `batch_size` applies.
        """
        return list(self.stream_scores(lines, translations, **options))

    def stream_scores(
        self, lines: Iterable[str], translations: Iterable[str], **options: Any
    ) -> Iterator[Likelihood]:
        """Return an iterator over the results of `score`, which reads 32 batches ahead.

        Args:
            lines: The source lines, each taken as one sentence.
            translations: The translation of each line.
            **options: Search settings, of which `batch_size` applies.
        """
        model = self._require_single_model(Feature.FORCED_SCORING)
        if translations is None:
            raise UserError("the given text is None, expected an iterable of str")
        settings = build_search_settings(options)
        return self._build_line_processor(settings).iter_scores(model, lines, translations)

    def attention(
        self, line: str, translation: str | None = None, **options: Any
    ) -> AttentionResult:
        """Return the tokens, cross-attention [layers, H, T, S] and word alignment of one line.

        Args:
            line: The source text.
            translation: The target text. By default the model's best translation.
            **options: Search settings.
        """
        translations = None if translation is None else [translation]
        return next(self.stream_attention([line], translations, **options))

    def stream_attention(
        self, lines: Iterable[str], translations: Iterable[str] | None = None, **options: Any
    ) -> Iterator[AttentionResult]:
        """Return an iterator over the `attention` of each line.

        Args:
            lines: The source lines. Each sentence of a line attends only to its own source.
            translations: The translation of each line, which is then taken as one sentence. By
                default the model's best translations.
            **options: Search settings.
        """
        model = self._require_single_model(Feature.ATTENTION)
        settings = build_search_settings(options)
        return self._build_line_processor(settings).iter_attention(model, lines, translations)

    def _build_line_processor(self, settings: SearchSettings) -> LineProcessor:
        """Return the state of one call, which includes the document context."""
        return LineProcessor(
            engine=self.engine,
            text=self.text,
            settings=settings,
            document_settings=self.context,
            normalizes_lines=self.normalizes_lines,
            copies_lines=self.copies_lines,
            warn=self.warn,
        )

    def _require_single_model(self, feature: Feature) -> TranslationModel:
        """Return the one torch model, raising `UserError` unless it supports `feature`."""
        model = self._get_single_model(feature.description)
        self.require_feature(feature)
        return model

    def _get_single_model(self, purpose: str) -> TranslationModel:
        """Return the one torch model, or raise a `UserError` saying that `purpose` requires one."""
        if isinstance(self.engine, Reranker):
            cause = "is a reranked system; load one of its models"
        elif not isinstance(self.engine, TorchEngine):
            cause = "is exported; load the original"
        elif len(self.engine.members) > 1:
            cause = "is an ensemble; load one of its models"
        else:
            return self.engine.members[0]
        name = self.directory or "this translator"
        raise UserError(f"{purpose} requires a single torch model, but {name} {cause}")

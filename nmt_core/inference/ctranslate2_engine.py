"""Translating with a model that `nmt export` has converted for CTranslate2."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from nmt_core.data.tokenizer import EOS
from nmt_core.errors import UserError
from nmt_core.files import wrap_load_errors
from nmt_core.inference.engines import SourceSentence
from nmt_core.log import log
from nmt_core.models.serialization import TextConfig
from nmt_core.search.base import Hypothesis, HypothesisLists
from nmt_core.settings.models import TransformerSettings
from nmt_core.settings.search import SearchSettings

EXPORT_CONFIG_FILE = "nmt_core.json"  # CTranslate2 has its own config.json
EXPORT_WEIGHTS_FILE = "model.bin"


def import_ctranslate2() -> Any:
    """Return the module `ctranslate2`, or raise a `UserError` that says how to install it."""
    try:
        import ctranslate2
    except ImportError as error:
        raise UserError("exported models require CTranslate2: pip install ctranslate2") from error
    return ctranslate2


def get_max_positions(text: TextConfig) -> int:
    """Return the number of position embeddings that an export with the configuration `text` has.

    They must cover our default length limits and CTranslate2's.
    """
    return max(1024, SearchSettings().get_max_output_length(text.max_input_length) + 2)


class CTranslate2Engine:
    """Runs CTranslate2's beam search on the export in `directory`."""

    def __init__(self, directory: Path, text: TextConfig, device: torch.device) -> None:
        self.directory = directory
        self.tokenizer = text.tokenizer
        self.max_output_length = get_max_positions(text) - 2
        self.apply_direction = text.apply_direction
        thread_count = torch.get_num_threads()
        try:
            self.translator = self._load_translator(device, thread_count)
        finally:
            torch.set_num_threads(thread_count)  # loading has overwritten torch's thread count

    def _load_translator(self, device: torch.device, thread_count: int) -> Any:
        """Load the model on `device` if CTranslate2 can run there, and otherwise on the CPU."""
        ctranslate2 = import_ctranslate2()
        cuda_error = None
        if device.type == "cuda":
            try:
                translator = ctranslate2.Translator(
                    str(self.directory), device="cuda", device_index=device.index
                )
                # cuBLAS is loaded by the first matrix product, so only translating can test it.
                translator.translate_batch(
                    [self.tokenizer.convert_ids_to_tokens([EOS])], max_decoding_length=1
                )
                return translator
            except (RuntimeError, ValueError) as error:
                cuda_error = " ".join(str(error).split())
        # Concurrent batches with one thread each are far faster than one batch with all threads.
        with wrap_load_errors(self.directory / EXPORT_WEIGHTS_FILE):
            translator = ctranslate2.Translator(
                str(self.directory), intra_threads=1, inter_threads=thread_count
            )
        if cuda_error is not None:  # the file has loaded, so it was not the cause
            log.warning(
                f"using the CPU: CTranslate2 failed on {device} ({cuda_error}). It does not use "
                "torch's CUDA libraries, and needs cuBLAS of CUDA 12 on the library path"
            )
        return translator

    def translate_batch(
        self, sentences: Sequence[SourceSentence], settings: SearchSettings
    ) -> HypothesisLists:
        """Return the hypotheses of each of the `sentences`, best first, in reading order."""
        if settings.sampling:
            raise UserError(
                f"sampling (--sample, --mbr) requires a torch model, but {self.directory} is "
                "exported; load the original"
            )
        settings.validate_for_family(TransformerSettings())
        sources = [self.apply_direction(sentence.ids) for sentence in sentences]
        max_lengths = [
            min(settings.get_max_output_length(len(source)), self.max_output_length)
            for source in sources
        ]
        results = self.translator.translate_batch(
            [self.tokenizer.convert_ids_to_tokens([*source, EOS]) for source in sources],
            max_batch_size=settings.batch_size,
            beam_size=settings.beam,
            num_hypotheses=settings.beam,
            patience=2,  # with 1 it stops at the first `beam` to finish, which are the short ones
            length_penalty=settings.length_penalty,
            max_input_length=0,  # never truncate
            max_decoding_length=max(max_lengths, default=1) + 1,
            return_scores=True,
        )
        return [
            self._convert_result(result, max_length)
            for result, max_length in zip(results, max_lengths, strict=True)
        ]

    def _convert_result(self, result: Any, max_length: int) -> list[Hypothesis]:
        """Return the hypotheses of CTranslate2's `result`, truncated to `max_length` tokens."""
        hypotheses = []
        for tokens, score in zip(result.hypotheses, result.scores, strict=True):
            ids = self.apply_direction(self.tokenizer.convert_tokens_to_ids(tokens[:max_length]))
            hypotheses.append(Hypothesis(ids, score, cut_off=len(tokens) >= max_length))
        return hypotheses

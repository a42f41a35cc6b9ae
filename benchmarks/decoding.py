"""Decoding speed in sentences per second, with the same weights in every engine."""

import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

from benchmarks.environments import WORK_DIRECTORY, run_python
from benchmarks.training import CORE_COUNT
from benchmarks.workload import create_scratch_directory
from nmt_core import Translator, export, load_corpus, score, train
from nmt_core.models.serialization import ModelBundle

TimedTranslations = tuple[float, list[str]]  # seconds, and the output

REFERENCE_MODEL = {"width": 256, "feed_forward": 1024, "encoder_layers": 3, "decoder_layers": 3}
RECIPE = {"vocab_size": 8000, "steps": 500, "batch_tokens": 1024, "learning_rate": 0.004}
RECIPE |= {"softmax_sample": 0, "weight_decay": 0.1, "warmup": 40}


def train_reference_model() -> Path:
    """Return the directory of a German-English model, which is trained on first use."""
    options: dict[str, Any] = (
        REFERENCE_MODEL
        | RECIPE
        | {"positions": "sinusoidal", "position_scale": 1.0, "dropout": 0.0, "valid_every": 500}
    )
    return train(data="multi30k", out=WORK_DIRECTORY / "reference-model", **options).directory


def measure_decoding_speed() -> Iterator[dict[str, Any]]:
    """Yield each engine's speed on test_2016: all of it at batch size 32, and 100 lines at 1."""
    model = train_reference_model()
    exports = create_scratch_directory("exports")
    float32_model = export(model, exports / "float32", "float32")
    int8_model = export(model, exports / "int8", "int8")
    engines = {
        "nmt_core": partial(_time_nmt_core, model),
        "transformers": partial(_time_transformers, model),
        "CTranslate2 fp32": partial(_time_ctranslate2, float32_model),
        "CTranslate2 int8": partial(_time_ctranslate2, int8_model),
        "nmt_core, exported int8": partial(_time_nmt_core, int8_model),
    }
    test = load_corpus("multi30k", "de", "en").test
    for batch_size, beam in product((32, 1), (1, 5)):
        sources, references = zip(*test[: 1000 if batch_size > 1 else 100], strict=True)
        baseline_lines: list[str] = []
        for name, time_engine in engines.items():
            torch.set_num_threads(CORE_COUNT)  # calling CTranslate2 directly changes it
            seconds, lines = time_engine(list(sources), beam, batch_size)
            baseline_lines = baseline_lines or lines
            yield {
                "system": name,
                "beam": beam,
                "batch_size": batch_size,
                "speed": len(lines) / seconds,
                "bleu": score(lines, references, "en").bleu,
                "same": sum(a == b for a, b in zip(baseline_lines, lines, strict=True))
                / len(lines),
            }


def _time_best_of_two(translate: Callable[[], list[str]]) -> TimedTranslations:
    timings = []
    for _ in range(2):
        start_time = time.monotonic()
        translations = translate()
        timings.append((time.monotonic() - start_time, translations))
    return min(timings)


def _time_nmt_core(
    model_directory: Path, sources: list[str], beam: int, batch_size: int
) -> TimedTranslations:
    translator = Translator.load(model_directory, "cpu")
    options = {"beam": beam, "batch_size": batch_size, "split_sentences": False}
    return _time_best_of_two(lambda: translator.translate(sources, **options))


def _time_ctranslate2(
    model_directory: Path, sources: list[str], beam: int, batch_size: int
) -> TimedTranslations:
    """Call CTranslate2 directly, with the faster of inter-op and intra-op parallelism."""
    import ctranslate2

    tokenizer = Translator.load(model_directory, "cpu").tokenizer
    options = {"max_batch_size": batch_size, "beam_size": beam, "max_decoding_length": 80}

    def translate_sources(engine: Any) -> list[str]:
        batch = [
            [*tokenizer.convert_ids_to_tokens(ids), "</s>"] for ids in tokenizer.encode(sources)
        ]
        # At batch size 1, each request completes before the next is sent.
        requests = [batch] if batch_size > 1 else [[tokens] for tokens in batch]
        return [
            tokenizer.decode(tokenizer.convert_tokens_to_ids(result.hypotheses[0]))
            for request in requests
            for result in engine.translate_batch(request, **options)
        ]

    timings = []
    for thread_options in (
        {"intra_threads": 1, "inter_threads": CORE_COUNT},
        {"intra_threads": CORE_COUNT},
    ):
        engine = ctranslate2.Translator(str(model_directory), **thread_options)
        timings.append(_time_best_of_two(partial(translate_sources, engine)))
    return min(timings)


def _time_transformers(
    model_directory: Path, sources: list[str], beam: int, batch_size: int
) -> TimedTranslations:
    """Run `generate` in the transformers environment, with the faster of all cores and one."""
    bundle = ModelBundle.load(model_directory)
    tokenizer = Translator.load(model_directory, "cpu").tokenizer
    directory = create_scratch_directory("generate")
    bundle.save(directory / "model")  # in the current format, whose weight names the peer maps
    path = directory / "request.json"
    request = {"sources": tokenizer.encode(sources), "beam": beam, "batch_size": batch_size}
    arguments = "-m", "benchmarks.peers.hf_generate", directory / "model", path
    timings = []
    for threads in (CORE_COUNT, 1):
        path.write_text(json.dumps(request))
        run_python("transformers", *arguments, threads=threads)
        response = json.loads(path.read_text())
        timings.append((response["seconds"], [tokenizer.decode(ids) for ids in response["ids"]]))
    return min(timings)

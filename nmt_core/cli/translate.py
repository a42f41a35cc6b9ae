"""Translate standard input to standard output, one line for each line."""

import json
import os
import sys
from argparse import ArgumentParser
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from nmt_core.cli.options import (
    add_checkpoint_options,
    add_device_option,
    add_encoding_option,
    add_settings,
)
from nmt_core.data.formats import TextFile, read_texts
from nmt_core.errors import UserError
from nmt_core.settings.search import MAX_LINE_CHARACTERS, SearchSettings, build_search_settings

if TYPE_CHECKING:
    from nmt_core.inference.translator import Translator

# Each of these changes what is printed, and is not a search setting.
OUTPUT_FORMAT_OPTIONS = {"nbest", "alignments", "attention"}


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "models",
        nargs="+",
        metavar="MODEL",
        help="a model directory, de-en or en-de; several form an ensemble",
    )
    add_checkpoint_options(parser)
    add("--input", metavar="FILE", help="input file: text, or pairs, whose source side is used")
    add("--output", metavar="FILE", help="output file; resumes, and runs under torchrun")
    add("--given", metavar="FILE", help="forced decoding: score or align these translations")
    add_encoding_option(parser)
    add("--rescore", metavar="MODEL", help="rescore the --beam candidates with this model")
    add_format = parser.add_mutually_exclusive_group().add_argument
    add_format("--nbest", type=int, metavar="N", help="print n-best lists: index, score and text")
    add_format(
        "--alignments",
        action="store_true",
        help="append a tab and word alignments, such as 0-0 2-1",
    )
    add_format(
        "--attention", action="store_true", help="print JSON lines with the attention weights"
    )
    add_device_option(parser)
    add_settings(parser, SearchSettings)


def run_command(
    models: list[str],
    last: int | None = None,
    best: int | None = None,
    input: str = "-",
    output: str = "-",
    encoding: str | None = None,
    given: str | None = None,
    device: str | None = None,
    rescore: str | None = None,
    **options: Any,
) -> None:
    search_options = {
        name: value for name, value in options.items() if name not in OUTPUT_FORMAT_OPTIONS
    }
    build_search_settings(search_options)  # reports invalid values before torch is imported
    from nmt_core.inference.translator import Translator
    from nmt_core.models.averaging import resolve_model_paths

    model_paths = resolve_model_paths(models, last, best)
    if output != "-":
        from nmt_core.pipelines.translate_file import translate_file

        if given is not None or options.keys() & OUTPUT_FORMAT_OPTIONS:
            raise UserError(
                "--output cannot be combined with --given, --nbest, --alignments or --attention; "
                "redirect standard output with > instead"
            )
        translate_file(
            model_paths, input, output, device=device, rescore=rescore, encoding=encoding, **options
        )
        return
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise UserError("under torchrun, give files as --input and --output")
    if given is not None and "nbest" in options:
        raise UserError(f"--given cannot be combined with --nbest {options['nbest']}")
    if given == input == "-":
        raise UserError("--given and --input cannot both be standard input; give a file for one")
    translator = Translator.load(model_paths, device, rescore=rescore)
    if input == "-" and sys.stdin.isatty():
        languages = f"{translator.text.src_lang} to {translator.text.tgt_lang}"
        print(f"Translating {languages}. Type a line; Ctrl-C ends.", file=sys.stderr)
        options["batch_size"] = 1
    files: list[TextFile] = [(input, "src", translator.text.src_lang)]
    if given is not None:
        files.append((given, "ref", translator.text.tgt_lang))
    named_texts = read_texts(files, MAX_LINE_CHARACTERS, encoding=encoding)
    texts = [next(iter(lines_by_name.values())) for lines_by_name in named_texts]
    translations = None if given is None else texts[1]
    for line in _generate_output_lines(translator, texts[0], translations, **options):
        print(line, flush=True)


def _generate_output_lines(
    translator: "Translator",
    sources: Iterable[str],
    translations: Iterable[str] | None,
    nbest: int | None = None,
    alignments: bool = False,
    attention: bool = False,
    **search_options: Any,
) -> Iterator[str]:
    """Yield the lines to print for `sources`. Given `translations`, decoding is forced."""
    if alignments:
        for result in translator.stream_attention(sources, translations, **search_options):
            links = " ".join(f"{i}-{j}" for i, j in result.links)
            yield f"{' '.join(result.translation.split())}\t{links}"
    elif attention:
        for result in translator.stream_attention(sources, translations, **search_options):
            # The mean over layers and heads.
            weights = result.weights.mean(axis=(0, 1), dtype=float).round(4).tolist()
            yield json.dumps(vars(result) | {"weights": weights}, ensure_ascii=False)
    elif translations is not None:
        for log_prob, token_count in translator.stream_scores(
            sources, translations, **search_options
        ):
            yield f"{log_prob:.4f}\t{token_count}"
    else:
        nbest_lists = translator.stream(sources, 1 if nbest is None else nbest, **search_options)
        for index, hypotheses in enumerate(nbest_lists):
            for text, score, _ in hypotheses:
                yield f"{index}\t{score:.4f}\t{text}" if nbest else text

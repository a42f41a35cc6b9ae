"""Tune an n-best reranker for trained models, and save them as a system."""

from argparse import ArgumentParser
from typing import Any

from nmt_core.cli.options import (
    add_corpus_option,
    add_device_option,
    add_encoding_option,
    add_settings,
)
from nmt_core.settings.system import RerankSettings


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "models",
        nargs="+",
        metavar="MODEL",
        help="the model that generates; several form an ensemble",
    )
    add(
        "--scorers",
        nargs="+",
        action="extend",
        required=True,
        metavar="MODEL",
        help="scoring models: forward, reverse, right-to-left or language models",
    )
    add_corpus_option(
        parser, "--valid", "pairs on which MERT tunes the feature weights", required=True
    )
    add_encoding_option(parser)
    add("--out", required=True, metavar="DIR", help="output directory, which must not exist")
    add("--seed", type=int, metavar="N", help="seed of MERT's random restarts (default: 1)")
    add(
        "--bleu-tokenizer",
        metavar="NAME",
        help="sacreBLEU's tokenizer (default: by the target language)",
    )
    add_device_option(parser)
    add_settings(parser, RerankSettings)


def run_command(**options: Any) -> None:
    from nmt_core.pipelines.rerank import rerank

    print(f"saved {rerank(**options)}")

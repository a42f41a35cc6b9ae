"""Train a language model, or measure its perplexity."""

import json
import time
from argparse import ArgumentParser
from typing import Any

from nmt_core.cli.options import (
    add_config_option,
    add_device_option,
    add_encoding_option,
    add_settings,
    add_text_option,
)
from nmt_core.settings.models import HeadSettings
from nmt_core.settings.word_lm import EvaluationSettings, Word2VecSettings
from nmt_core.settings.word_lm_presets import (
    LM_PRESET_FIELDS,
    LM_PRESETS,
    LM_SETTINGS_GROUPS,
    SUBWORD_ONLY_FIELDS,
)


def add_arguments(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    _add_train_arguments(
        actions.add_parser("train", help="train a model; the same command again resumes it")
    )
    _add_eval_arguments(actions.add_parser("eval", help="print the perplexity of a text"))


def _add_train_arguments(parser: ArgumentParser) -> None:
    parser.usage = "nmt lm train (--train FILE... | --data ptb) --out DIR [options]"
    add = parser.add_argument
    add("--out", metavar="DIR", required=True, help="directory for the model, log and checkpoint")
    add_text_option(parser, "--train", "training text: one sentence per line, spaces between words")
    add_text_option(parser, "--valid", "validation text (default: hold out the last lines)")
    add("--data", metavar="NAME", help="ptb, the Penn Treebank, instead of --train")
    add(
        "--preset",
        choices=LM_PRESETS,
        help="an autosized architecture, or a paper's configuration (default: lstm)",
    )
    add("--init", metavar="MODEL", help="fine-tune this model, with its vocabulary and shape")
    add("--subwords", metavar="MODEL", help="a transformer-lm or masked-lm reuses its tokenizer")
    add("--lang", help="the text's language: it selects a side of pairs, and reranking checks it")
    add_encoding_option(parser)
    add_config_option(parser)
    add_device_option(parser)
    for group in (*LM_SETTINGS_GROUPS, HeadSettings):
        # The word LMs' group already has --width.
        excluded_fields = {"width"} if group is Word2VecSettings else SUBWORD_ONLY_FIELDS
        add_settings(parser, group, LM_PRESET_FIELDS, excluded_fields)


def _add_eval_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help="a model directory; several form an ensemble")
    add("text", metavar="FILE", help="the text, or - for standard input")
    add("--lang", help="selects a side of a file of pairs (default: the model's, or the last)")
    add_encoding_option(parser)
    add("--json", action="store_true", dest="as_json", help="print unrounded JSON")
    add_device_option(parser)
    add_settings(parser, EvaluationSettings)


def run_command(action: str, as_json: bool = False, **options: Any) -> None:
    start_time = time.monotonic()  # importing torch is part of --minutes
    if action == "train":
        from nmt_core.pipelines.train_lm import train_lm

        train_lm(started=start_time, **options)
    else:
        from nmt_core.inference.perplexity import perplexity

        result = perplexity(options.pop("models"), **options)
        print(json.dumps(result.to_dict()) if as_json else result)

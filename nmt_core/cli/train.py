"""Train a translation model. The same command again resumes it."""

import os
import time
from argparse import ArgumentParser
from dataclasses import fields
from typing import Any

from nmt_core.cli.options import (
    OptionContainer,
    add_config_option,
    add_corpus_option,
    add_device_option,
    add_encoding_option,
    add_language_options,
    add_setting,
    add_settings,
)
from nmt_core.errors import UserError
from nmt_core.settings.paper_presets import PAPER_PRESETS
from nmt_core.settings.presets import DEFAULT_PRESET, PRESET_FIELDS, PRESETS
from nmt_core.settings.training import (
    BUDGET_FIELDS,
    SETTINGS_GROUPS,
    DataSettings,
    TrainingSettings,
)


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "nmt train (--train FILE... | --data NAME) --out DIR [options]"
    common = parser.add_argument_group("Common options")
    add = common.add_argument
    add("--out", metavar="DIR", help="output directory, for the model, log and checkpoint")
    _add_common_arguments(common)
    add("--dry-run", action="store_true", help="print data, parameters, memory and cost, and exit")
    _add_advanced_arguments(parser, pretrained_models=True)


def add_training_arguments(parser: ArgumentParser, pretrained_models: bool = True) -> None:
    """Add the options that describe a training run to another command's `parser`.

    Those that take a trained model or its translations are added only if `pretrained_models`.
    """
    _add_common_arguments(parser.add_argument_group("Common training options"))
    _add_advanced_arguments(parser, pretrained_models)


def _add_common_arguments(group: OptionContainer) -> None:
    """Add the options that most runs need: the corpus, the preset, the budget and the device."""
    add = group.add_argument
    add_corpus_option(
        group, "--train", "training data: files of pairs, or aligned files two by two; repeatable"
    )
    add_corpus_option(group, "--valid", "validation data (default: hold out some training pairs)")
    add("--data", metavar="NAME", help="a built-in corpus instead of --train; see nmt data")
    add_language_options(group)
    add(
        "--preset",
        choices=PRESETS | PAPER_PRESETS,
        metavar="NAME",
        help="an architecture, sized to the data and budget, or a paper's configuration: "
        f"%(choices)s (default: {DEFAULT_PRESET})",
    )
    for spec in (*fields(TrainingSettings), *fields(DataSettings)):
        if spec.name in BUDGET_FIELDS:
            add_setting(group, spec)
    add_device_option(group)


def _add_advanced_arguments(parser: ArgumentParser, pretrained_models: bool) -> None:
    """Add the remaining inputs, and a group of flags for each settings class."""
    group = parser.add_argument_group("Further inputs")
    add = group.add_argument
    add_config_option(group)
    add_encoding_option(group)
    if pretrained_models:
        add_corpus_option(group, "--synthetic", "back-translated pairs, source first")
        add("--subwords", metavar="MODEL", help="reuse this model's tokenizer and vocabulary")
        add(
            "--teacher",
            nargs="+",
            action="extend",
            metavar="MODEL",
            help="teachers for knowledge distillation; see --distil",
        )
        add(
            "--source-lm",
            metavar="MODEL",
            help="pre-trained LM that initializes the encoder; apt fuses it",
        )
        add(
            "--target-lm",
            metavar="MODEL",
            help="pre-trained LM that initializes the decoder; apt distils it",
        )
        add("--init", metavar="MODEL", help="fine-tune this model, with its vocabulary and shape")
    add_corpus_option(
        group, "--general", "general-domain pairs, to measure catastrophic forgetting"
    )
    for settings_class in SETTINGS_GROUPS:
        add_settings(parser, settings_class, PRESET_FIELDS, excluded_fields=BUDGET_FIELDS)


def run_command(out: str | None = None, dry_run: bool = False, **options: Any) -> None:
    start_time = time.monotonic()  # importing torch is part of --minutes
    if dry_run:
        from nmt_core.costs.totals import cost

        if os.environ.get("RANK", "0") == "0":  # under torchrun, rank 0 prints for all ranks
            print(cost(gpu="here", gpus=int(os.environ.get("WORLD_SIZE", 1)), **options))
            print("For other hardware, or to calibrate on this machine, see nmt cost --help.")
    elif out is None:
        raise UserError("give --out DIR, or --dry-run (see nmt train --help)")
    else:
        from nmt_core.pipelines.train import train

        train(out=out, started=start_time, **options)

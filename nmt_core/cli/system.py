"""Build a whole system: back-translation, fine-tuning, an ensemble and reranking."""

import os
from argparse import ArgumentParser
from typing import Any

from nmt_core.cli.options import add_corpus_option, add_settings, add_text_option
from nmt_core.cli.train import add_training_arguments
from nmt_core.errors import UserError
from nmt_core.settings.system import RerankSettings, SystemSettings


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "nmt system (--train FILE... | --data NAME) --out DIR [options]"
    parser.epilog = "--minutes is the budget of all the stages, and --steps that of each member."
    add = parser.add_argument
    add("--out", metavar="DIR", help="output directory for the stages, the system and its report")
    add_text_option(parser, "--mono", "monolingual target-language text, to back-translate")
    add_corpus_option(parser, "--in-domain", "in-domain pairs, for training and then fine-tuning")
    add_corpus_option(parser, "--test", "test pairs (default: hold out some training pairs)")
    add("--dry-run", action="store_true", help="print the plan and its cost, and exit")
    add("--gpu", metavar="NAME", help="with --dry-run: the GPU to assume, such as h100")
    add("--gpus", type=int, metavar="N", help="with --dry-run: the number of GPUs")
    add_settings(parser, SystemSettings)
    add_settings(parser, RerankSettings)
    add_training_arguments(parser, pretrained_models=False)


def run_command(out: str | None = None, dry_run: bool = False, **options: Any) -> None:
    if not dry_run and out is None:
        raise UserError("give --out DIR, or --dry-run (see nmt system --help)")
    if not dry_run and options.keys() & {"gpu", "gpus"}:
        raise UserError("--gpu and --gpus require --dry-run; for several devices, use torchrun")
    from nmt_core.pipelines.system.command import plan_system, system

    if out is not None and not dry_run:
        system(out=out, **options)
    elif os.environ.get("RANK", "0") == "0":
        options.setdefault("gpus", int(os.environ.get("WORLD_SIZE", 1)))
        print(plan_system(**options))

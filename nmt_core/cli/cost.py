"""Estimate the FLOPs, memory, GPU-hours, price and energy of training, before it starts."""

import json
from argparse import ArgumentParser
from dataclasses import asdict
from typing import Any

from nmt_core.cli.options import add_settings
from nmt_core.cli.train import add_training_arguments
from nmt_core.settings.cost import CostSettings


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "nmt cost [--preset NAME] [--gpu NAME] [--gpus N] [options of nmt train]"
    parser.add_argument(
        "--plan", metavar="FILE", help="TOML file with one table of options for each job"
    )
    parser.add_argument("--json", dest="as_json", action="store_true", help="print unrounded JSON")
    add_settings(parser, CostSettings)
    add_training_arguments(parser)


def run_command(as_json: bool = False, **options: Any) -> None:
    from nmt_core.costs.totals import cost

    estimate = cost(**options)
    print(json.dumps(asdict(estimate), indent=2) if as_json else estimate)

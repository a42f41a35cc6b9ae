"""Run benchmarks, save their rows in benchmarks/results, and rewrite docs/performance.md.

With no name, all are run, which takes about three hours. Keep the machine otherwise idle.
"""

import argparse
import json

from benchmarks import (
    commands,
    decoding,
    drop_connect,
    report,
    reranking,
    scale,
    techniques,
    training,
)
from benchmarks.environments import PEER_REQUIREMENTS, get_installed_version
from nmt_core.course.records import describe_hardware, get_current_commit
from nmt_core.files import write_json

BENCHMARKS = {
    "throughput": training.measure_throughput,
    "recurrent": training.measure_rnn_throughput,
    "quality": training.measure_time_to_quality,
    "recipe": commands.measure_default_recipe,
    "published": commands.measure_published_setup,
    "longer": commands.measure_longer_training,
    "techniques": techniques.measure_technique_overhead,
    "language": drop_connect.measure_drop_connect_overhead,
    "commands": commands.measure_commands,
    "scale": scale.measure_preprocessing_scale,
    "decoding": decoding.measure_decoding_speed,
    "reranking": reranking.measure_reranking_cost,
}
# The packages, besides torch, whose versions each benchmark records.
RECORDED_PACKAGES = {
    "throughput": [*PEER_REQUIREMENTS],
    "recurrent": ["joeynmt"],
    "quality": [*PEER_REQUIREMENTS],
    "decoding": ["transformers", "ctranslate2"],
}


def run_benchmark(name: str) -> None:
    """Run the benchmark `name`, and save its result file after every row."""
    packages = ["torch", *RECORDED_PACKAGES.get(name, [])]
    metadata = {
        "commit": get_current_commit(),
        "hardware": describe_hardware(),
        "versions": {package: get_installed_version(package) for package in packages},
    }
    rows = []
    for row in BENCHMARKS[name]():
        print(json.dumps(row), flush=True)
        rows.append(row)
        write_json(report.RESULTS_DIRECTORY / f"{name}.json", metadata | {"rows": rows})


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; or report alone")
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown_names := sorted(set(names) - {*BENCHMARKS, "report"}):
        parser.error(
            f"unknown benchmark {unknown_names[0]!r}; expected {', '.join(BENCHMARKS)} or report"
        )
    for name in BENCHMARKS:
        if name in names:
            run_benchmark(name)
    report.update_documentation()


if __name__ == "__main__":
    main()

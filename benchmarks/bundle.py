"""Train one of the bundled models and put it into the package: python -m benchmarks.bundle de-en"""

import sys
from dataclasses import asdict
from typing import Any

from benchmarks.environments import WORK_DIRECTORY
from nmt_core import Translator, load_corpus, score, train
from nmt_core.course.records import describe_hardware, get_current_commit
from nmt_core.files import write_json
from nmt_core.models.serialization import BUNDLED_DIRECTORY, ModelBundle

SETTINGS: dict[str, Any] = {
    "steps": 4600,
    "batch_tokens": 3072,
    "vocab_size": 8000,
    "width": 160,
    "feed_forward": 320,
    "encoder_layers": 4,
    "decoder_layers": 3,
    "dropout": 0.07,
    "learning_rate": 0.006,
    "weight_decay": 0.15,
}


def train_bundled_model(name: str) -> None:
    """Train the direction `name`, such as "de-en", and save it in the package with its scores."""
    commit = get_current_commit()
    src_lang, tgt_lang = name.split("-")
    out = WORK_DIRECTORY / "bundled" / name
    run = train(data="tatoeba-en-de", src_lang=src_lang, tgt_lang=tgt_lang, out=out, **SETTINGS)

    model_directory = BUNDLED_DIRECTORY / name
    bundle = ModelBundle.load(run.directory)
    bundle.model.half()  # stored in float16; loading converts to float32
    bundle.save(model_directory)

    sources, references = zip(*load_corpus("tatoeba-en-de", src_lang, tgt_lang).test, strict=True)
    test_score = score(Translator.load(model_directory).translate(sources), references, tgt_lang)
    metadata = {
        "command": f"python -m benchmarks.bundle {name}",
        "commit": commit,
        "hardware": describe_hardware(),
    }
    write_json(
        model_directory / "record.json", metadata | run.record | {"test": asdict(test_score)}
    )
    print(name, test_score)


if __name__ == "__main__":
    train_bundled_model(sys.argv[1])

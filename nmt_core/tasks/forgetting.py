"""Catastrophic forgetting: the BLEU that fine-tuning loses in the base model's domain."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nmt_core.data.arguments import PairSource
from nmt_core.data.formats import Pair
from nmt_core.errors import UserError
from nmt_core.evaluation.scores import compare
from nmt_core.files import PathLike, read_json
from nmt_core.inference.loading import load_text_config
from nmt_core.inference.translator import Translator
from nmt_core.models.serialization import ModelBundle
from nmt_core.tasks.inputs import read_held_out_pairs
from nmt_core.training.run import Run


def load_general_domain_pairs(
    general: PairSource | None, init: PathLike | None, encoding: str | None = None
) -> list[Pair]:
    """Return the pairs in `general`, or else the validation pairs that the run `init` has kept."""
    if init is None:
        if general is not None:
            raise UserError("--general has no effect without --init")
        return []
    if general is not None:
        text = load_text_config(init)
        return read_held_out_pairs(general, text.src_lang, text.tgt_lang, encoding=encoding)
    metadata_path = Run(Path(init)).state_directory / "data.json"
    if not metadata_path.exists():
        return []
    return [(source, target) for source, target in read_json(metadata_path)["valid"]]


def measure_forgetting(
    base: ModelBundle, fine_tuned: ModelBundle, pairs: list[Pair], tokenizer: str | None
) -> dict[str, Any]:
    """Score `base` and `fine_tuned` on `pairs`, with greedy search and sacreBLEU's `tokenizer`.

    Return BLEU `before` and `after`, and the paired confidence `interval` of the difference.
    """
    sources, references = zip(*pairs, strict=True)
    base.model.to(fine_tuned.model.head.weight.device)
    fine_tuned.model.eval()
    hypotheses = [
        Translator.from_bundle(bundle, quiet=True).translate(sources, beam=1, batch_size=256)
        for bundle in (base, fine_tuned)
    ]
    before, after = compare(hypotheses, references, fine_tuned.text.tgt_lang, tokenizer=tokenizer)
    assert after.bleu_gap
    return {"before": before.bleu, "after": after.bleu, "interval": after.bleu_gap.interval}


def describe_forgetting(scores: Mapping[str, Any]) -> str:
    """Return one line that reports the `scores` from `measure_forgetting`."""
    before, after = scores["before"], scores["after"]
    lower, upper = scores["interval"]
    delta = f"{after - before:+.2f} [{lower:+.2f}, {upper:+.2f}]"
    return f"general domain: BLEU {before:.2f} before fine-tuning and {after:.2f} after, {delta}"

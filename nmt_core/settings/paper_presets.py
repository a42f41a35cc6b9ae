"""Presets that reproduce a published configuration. docs/scaling.md gives their sources."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class PaperPreset:
    """The settings of a published model."""

    corpus: str  # the name of its training corpus
    settings: dict[str, Any]


_TRANSFORMER_BASE = {  # Vaswani et al. 2017, section 5 and table 3
    "vocab_size": 37_000,
    "subword_type": "bpe",
    "width": 512,
    "feed_forward": 2048,
    "heads": 8,
    "encoder_layers": 6,
    "decoder_layers": 6,
    "norm_position": "post",
    "positions": "sinusoidal",
    "position_scale": 1.0,
    "dropout": 0.1,
    "steps": 100_000,
    "batch_tokens": 25_000,
    "optimiser": "adamw",
    "learning_rate": (512 * 4000) ** -0.5,  # the peak of their equation 3
    "schedule": "inverse-sqrt",
    "warmup": 4000,
    "weight_decay": 0.0,
    "clip": 0.0,
    "softmax_sample": 0,
    "valid_every": 2000,
}
_TRANSFORMER_BIG = _TRANSFORMER_BASE | {
    "width": 1024,
    "feed_forward": 4096,
    "heads": 16,
    "dropout": 0.3,
    "steps": 300_000,
    "learning_rate": (1024 * 4000) ** -0.5,
}
_IWSLT14 = _TRANSFORMER_BASE | {  # fairseq's transformer_iwslt_de_en; the number of updates is ours
    "vocab_size": 10_000,
    "feed_forward": 1024,
    "heads": 4,
    "dropout": 0.3,
    "steps": 50_000,
    "batch_tokens": 4096,
    "learning_rate": 5e-4,
    "weight_decay": 1e-4,
}
_WMT20 = (
    _TRANSFORMER_BIG
    | {  # the baseline of Kiyono et al. 2020; some of these values are unverified
        "vocab_size": 32_000,
        "tie_embeddings": False,
        "feed_forward": 8192,
        "encoder_layers": 9,
        "decoder_layers": 9,
        "norm_position": "pre",
        "steps": 40_000,
        "batch_tokens": 512_000,
        "device_tokens": 8000,
        "learning_rate": 1e-3,
        "clip": 1.0,
    }
)

PAPER_PRESETS = {
    "wmt14-base": PaperPreset("wmt14-en-de", _TRANSFORMER_BASE),
    "wmt14-big": PaperPreset("wmt14-en-de", _TRANSFORMER_BIG),
    "iwslt14": PaperPreset("iwslt14-de-en", _IWSLT14),
    "wmt20": PaperPreset("wmt20-en-de", _WMT20),
}

_WITHOUT_TOKENIZER = {
    name: value
    for name, value in _TRANSFORMER_BASE.items()
    if name not in ("vocab_size", "subword_type")
}
# For a teacher and its RecoverSAT students alike, as in the code of Ran et al. (2020). On IWSLT
# their learning rate decays to 1e-5, and ours to 0. The peak on WMT is that of Vaswani et al.
_RECOVERSAT = _WITHOUT_TOKENIZER | {
    "feed_forward": 512,
    "norm_position": "pre",
    "label_smoothing": 0.15,
    "steps": 200_000,
}
_RECOVERSAT_IWSLT16 = {
    "width": 278,
    "feed_forward": 507,
    "heads": 2,
    "encoder_layers": 5,
    "decoder_layers": 5,
    "steps": 250_000,
    "batch_tokens": 2048,
    "learning_rate": 3e-4,
    "schedule": "linear",
    "warmup": 0,
}
RECOVERSAT_PAPER_SETTINGS = {
    "wmt14-en-de": _RECOVERSAT | {"batch_tokens": 60_000},
    "wmt16-en-ro": _RECOVERSAT | {"batch_tokens": 30_000},
    "iwslt16-en-de": _RECOVERSAT | _RECOVERSAT_IWSLT16,
}

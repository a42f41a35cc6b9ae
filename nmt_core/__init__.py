"""Neural machine translation, small enough to read.

Names are imported on first use, so that commands such as scoring never import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nmt_core.costs.totals import cost
    from nmt_core.data.corpora import load_corpus
    from nmt_core.data.text_io import read_lines
    from nmt_core.errors import UserError
    from nmt_core.evaluation.analysis import by_length
    from nmt_core.evaluation.repetition import faults
    from nmt_core.evaluation.scores import compare, score
    from nmt_core.inference.perplexity import perplexity
    from nmt_core.inference.translator import Translator
    from nmt_core.models.averaging import checkpoints
    from nmt_core.models.registry import register
    from nmt_core.models.word_bundle import WordFolder
    from nmt_core.pipelines.average import average
    from nmt_core.pipelines.export import export
    from nmt_core.pipelines.map_embeddings import adopt_words
    from nmt_core.pipelines.rerank import rerank
    from nmt_core.pipelines.system.command import plan_system, system
    from nmt_core.pipelines.train import train, train_language_model
    from nmt_core.pipelines.train_lm import train_lm
    from nmt_core.pipelines.translate_file import translate_file
    from nmt_core.training.trainer import Hook

# The module that defines each export, relative to this package.
_EXPORT_MODULES = {
    "Hook": "training.trainer",
    "Translator": "inference.translator",
    "UserError": "errors",
    "WordFolder": "models.word_bundle",
    "adopt_words": "pipelines.map_embeddings",
    "average": "pipelines.average",
    "by_length": "evaluation.analysis",
    "checkpoints": "models.averaging",
    "compare": "evaluation.scores",
    "cost": "costs.totals",
    "export": "pipelines.export",
    "faults": "evaluation.repetition",
    "load_corpus": "data.corpora",
    "perplexity": "inference.perplexity",
    "plan_system": "pipelines.system.command",
    "read_lines": "data.text_io",
    "register": "models.registry",
    "rerank": "pipelines.rerank",
    "score": "evaluation.scores",
    "system": "pipelines.system.command",
    "train": "pipelines.train",
    "train_language_model": "pipelines.train",
    "train_lm": "pipelines.train_lm",
    "translate_file": "pipelines.translate_file",
}
__all__ = list(_EXPORT_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'nmt_core' has no attribute {name!r}")
    return getattr(import_module(f"nmt_core.{_EXPORT_MODULES[name]}"), name)

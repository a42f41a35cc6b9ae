"""One rank of the two-process test: trains and validates with world size 1, and then 2."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from nmt_core import Translator
from nmt_core.data.batching import TranslationBatchIterator
from nmt_core.data.indexed_dataset import IndexedDataset
from nmt_core.data.toy import corpus as toy
from nmt_core.distributed import _destroy_process_groups
from nmt_core.evaluation.scores import Scorer
from nmt_core.losses.cross_entropy import CrossEntropy
from nmt_core.models.transformer import Transformer
from nmt_core.settings.models import TransformerSettings
from nmt_core.settings.training import TrainingSettings
from nmt_core.tasks.translation import validate_translator
from nmt_core.training.trainer import Trainer


def train_weights(grad_accum_steps):
    torch.manual_seed(0)
    model = Transformer(TransformerSettings(width=8, feed_forward=8, dropout=0.1), 9).double()
    sentences = IndexedDataset.from_lists([[5, 3], [6] * 19 + [3]])
    batches = TranslationBatchIterator(sentences, sentences, 20 * grad_accum_steps, 20, seed=1)
    Trainer(model, CrossEntropy(0.1), batches, TrainingSettings(steps=3)).train()
    return torch.cat([p.detach().flatten() for p in model.parameters()])


def train_and_validate(translator):
    scores = []
    for pair_count in (1, 5):
        pairs = toy.pairs(pair_count, "valid")
        scorer = Scorer([target for _, target in pairs])
        scores.append(validate_translator(translator, pairs, scorer))
    return torch.cat([train_weights(steps) for steps in (1, 2, 5)]), scores


def main(output_directory, model_directory, rank):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    translator = Translator.load(model_directory, "cpu")
    expected_weights, expected_scores = train_and_validate(translator)
    rendezvous_uri = (output_directory / "rendezvous").as_uri()
    dist.init_process_group("gloo", init_method=rendezvous_uri, rank=rank, world_size=2)
    weights, scores = train_and_validate(translator)
    _destroy_process_groups(include_default_group=True)
    result = {
        "max_weight_error": (weights - expected_weights).abs().max().item(),
        "scores": scores,
        "expected_scores": expected_scores,
    }
    (output_directory / f"{rank}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))

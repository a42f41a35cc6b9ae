"""The batches, objective and hooks of word-level language models."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from nmt_core.data.bptt import BPTTBatch, BPTTIterator
from nmt_core.losses.cross_entropy import CrossEntropy
from nmt_core.models.word_model import LMOutput, WordLanguageModel
from nmt_core.settings.training import TrainingSettings
from nmt_core.settings.word_lm import BPTTSettings, RegularizerSettings, WordLMSettings
from nmt_core.training.hooks.asgd import NTASGDHook, is_nonmonotonic
from nmt_core.training.hooks.bptt import BPTTLoss, EpochLRDecayHook, compute_activation_penalty
from nmt_core.training.hooks.frage import FRAGEHook, discriminator_loss
from nmt_core.training.trainer import Hook, Trainer

IDS = np.random.default_rng(0).integers(10, size=403)
BATCH = BPTTBatch(torch.from_numpy(IDS[:40]).view(4, 10), starts_epoch=True)


def build_model(**options):
    torch.manual_seed(0)
    return WordLanguageModel(WordLMSettings(width=6, **options), 10).double()


def build_loss(**options):
    return BPTTLoss(CrossEntropy(), RegularizerSettings(**options))


@pytest.mark.parametrize("variable_window", [False, True])
def test_epoch_predicts_each_token_once_except_first_of_each_stream(variable_window):
    settings = BPTTSettings(columns=4, window=14, variable_window=variable_window)
    iterator = BPTTIterator(np.arange(403), settings, 1)
    for epoch in (1, 2):
        batches = []
        while iterator.epochs < epoch:
            batches += iterator.next_update(0, 1)
        labels = torch.cat([batch.labels for batch in batches]).tolist()
        assert sorted(labels) == [i for i in range(400) if i % 100 != 0]
        assert [batch.starts_epoch for batch in batches] == [True] + (len(batches) - 1) * [False]
        assert (len({batch.tokens for batch in batches[:-1]}) > 1) == variable_window


def test_lr_follows_bptt_length_and_epoch_without_compounding():
    settings = BPTTSettings(window=70, variable_window=True, decay_after=2, decay_by=2.0)
    iterator = SimpleNamespace(settings=settings, bptt_length=35)
    hook = EpochLRDecayHook(iterator)
    learning_rates = []
    for epoch in (0, 1, 2, 3, 3):
        iterator.epoch = epoch
        learning_rates.append(hook.rate(None, 8.0))
    assert learning_rates == [4, 4, 2, 1, 1]


def test_activation_penalty_matches_worked_examples():
    def compute_penalty(hidden):
        output = LMOutput(hidden, [torch.ones_like(hidden)], hidden, None)
        return compute_activation_penalty(output, ar=2, tar=10).item()

    assert compute_penalty(torch.full((2, 3, 4), 5.0)) == 2
    assert compute_penalty(torch.ones(2, 1, 4)) == 2
    assert compute_penalty(torch.tensor([[[0.0], [3.0], [4.0]]])) == 2 + 10 * (9 + 1) / 2


def test_fraternal_loss_without_dropout_equals_nll():
    assert_close(
        build_loss(fraternal=9.0)(build_model(), BATCH), build_loss()(build_model(), BATCH)
    )


def test_fraternal_loss_adds_logit_distance_of_two_passes():
    model = build_model(output_dropout=0.5)

    def compute_logits():
        return model(BATCH.inputs).hidden.flatten(0, 1) @ model.head.weight.T + model.head.bias

    torch.manual_seed(1)
    actual = build_loss(fraternal=9.0)(model, BATCH)
    torch.manual_seed(1)
    first, second = compute_logits(), compute_logits()
    nll = (cross_entropy(first, BATCH.labels) + cross_entropy(second, BATCH.labels)) / 2
    expected = BATCH.tokens * (nll + 9 * (first - second).square().mean())
    assert_close(actual, expected)
    parameters = list(model.parameters())
    assert_close(torch.autograd.grad(actual, parameters), torch.autograd.grad(expected, parameters))


def test_frage_discriminator_minimizes_and_embeddings_maximize_adversarial_loss():
    model = build_model()
    embeddings = model.embed_tokens.weight
    initial_embeddings = embeddings.detach().clone()
    token_counts = torch.tensor([1, 9, 1, 1, 1, 7, 1, 7, 1, 1])
    frage = FRAGEHook(build_loss(), embeddings, token_counts, 0.3)
    assert frage.is_frequent.nonzero().flatten().tolist() == [1, 5]
    frage.on_step_end(None)
    adversarial_loss = discriminator_loss(embeddings, frage.discriminator, frage.is_frequent)
    assert adversarial_loss < 2 * np.log(2)
    assert embeddings.equal(initial_embeddings)
    added_loss = (frage(model, BATCH) - build_loss()(model, BATCH)) / BATCH.tokens
    assert_close(
        torch.autograd.grad(added_loss, embeddings),
        torch.autograd.grad(-0.3 * adversarial_loss, embeddings),
    )


def test_nonmonotonic_trigger_ignores_latest_losses():
    losses = [5, 4, 3, 3.5, 3.4, 3.3]
    actual = [is_nonmonotonic(losses[:epoch], nonmono=2) for epoch in range(1, 7)]
    assert actual == 5 * [False] + [True]


def test_asgd_returns_mean_of_iterates_without_changing_them():
    def train_bias(**hooks):
        """Return the output bias after training, and its value after each update."""
        iterates = []

        class RecordBiasHook(Hook):
            def on_step_end(self, trainer):
                iterates.append(trainer.model.head.bias.detach().clone())

        settings = TrainingSettings(
            steps=8, optimiser="sgd", learning_rate=1.0, warmup=0, valid_every=1
        )
        model = build_model()
        batches = BPTTIterator(IDS, BPTTSettings(columns=4, window=9), 1)
        Trainer(model, build_loss(), batches, settings, hooks | {"bias": RecordBiasHook()}).train()
        return model.head.bias, torch.stack(iterates)

    scores = iter([-3, -2, -4, -5, -1, -0.5, -0.4, -0.3])  # the third one triggers averaging
    validation = NTASGDHook(
        lambda: {"score": next(scores)}, "score", nonmono=1, start_immediately=False
    )
    final_bias, iterates = train_bias(validation=validation)
    _, iterates_without_averaging = train_bias()
    assert iterates.equal(iterates_without_averaging)
    assert_close(final_bias, iterates[3:].mean(dim=0))

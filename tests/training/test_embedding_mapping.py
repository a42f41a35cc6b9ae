import torch
from torch.testing import assert_close

from nmt_core.training.embedding_mapping import EmbeddingMapper, EmbeddingPairs, train_embedding_map


def build_linear_pairs():
    """Return 60 pairs that a linear map relates. The first 40 count as having a target."""
    torch.manual_seed(0)
    vectors = torch.randn(60, 4)
    targets = vectors @ (torch.eye(4) + 0.3 * torch.randn(4, 4))
    return EmbeddingPairs(vectors, targets, torch.arange(60) < 40)


def test_linear_map_is_recovered_for_words_without_targets():
    pairs = build_linear_pairs()
    masked_targets = pairs.targets.where(pairs.has_target[:, None], 0)
    actual = train_embedding_map(EmbeddingPairs(pairs.vectors, masked_targets, pairs.has_target))
    assert_close(actual, pairs.targets, atol=0.02, rtol=0)


def test_critic_and_generator_get_opposite_adversarial_gradients():
    pairs = build_linear_pairs()
    mapper = EmbeddingMapper(pairs, mse_weight=0.0, adversarial_weight=1.0)
    mapped = mapper.generator(pairs.vectors)
    critic_loss = mapper.critic(mapped[:40]).mean() - mapper.critic(pairs.targets[:40]).mean()
    reconstruction_loss = (mapper.inverse_generator(mapped) - pairs.vectors).square().mean()
    expected_losses = {
        mapper.critic: critic_loss,
        mapper.generator: reconstruction_loss - critic_loss,
    }
    for module, expected_loss in expected_losses.items():
        parameters = list(module.parameters())
        assert_close(
            torch.autograd.grad(mapper(pairs), parameters),
            torch.autograd.grad(expected_loss, parameters, retain_graph=True),
        )

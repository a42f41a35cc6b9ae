# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Solutions 7: optimisation
#
# These are the answers to the exercises of [chapter 7](../07_optimisation.py). All numbers on this
# page are computed here, on synthetic data.

# %%
import math

import torch
from torch.testing import assert_close

from nmt_core.course import Chapter, table
from nmt_core.data.batching import TranslationBatchIterator
from nmt_core.data.preprocessing import PreprocessedCorpus
from nmt_core.losses.cross_entropy import CrossEntropy
from nmt_core.models.registry import build_model
from nmt_core.training.optimizers import orthogonalize_matrices

chapter = Chapter("07_optimisation")

# %% [markdown]
# ## 1. Pencil
#
# At $t = 1$ the corrected moments are $\hat m = g$ and $\hat v = g^2$, so the update is
# $\eta \, g / |g|$. A factor on the loss multiplies both $\hat m$ and $\sqrt{\hat v}$, and cancels
# at every update. Only $\epsilon$ and gradient clipping depend on it.

# %%
for factor in (1, 1000):
    theta = torch.zeros(3)
    theta.grad = factor * torch.tensor([0.001, -2.0, 50.0])
    torch.optim.Adam([theta], lr=0.1).step()
    assert_close(theta, torch.tensor([-0.1, 0.1, -0.1]))

# %% [markdown]
# ## 2. The rotated valley
#
# With a rotation matrix $R$, the loss becomes $\tfrac12 \theta^\top H \theta$ with
# $H = R \, \text{diag}(1, 100) \, R^\top$, and its gradient is $H \theta$. We compare the distance
# that is left along the floor of the valley, the coordinate $a$ of the chapter.


# %%
def compute_remaining_distance(optimizer_name, degrees):
    """Return |a| after 25 updates in the valley rotated by `degrees`."""
    cosine, sine = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    rotation = torch.tensor([[cosine, -sine], [sine, cosine]])
    hessian = rotation @ torch.diag(torch.tensor([1.0, 100.0])) @ rotation.T
    theta = rotation @ torch.tensor([-4.0, 1.0])
    if optimizer_name == "SGD":
        optimizer = torch.optim.SGD([theta], lr=0.019)
    else:
        optimizer = torch.optim.Adam([theta], lr=0.2, betas=(0.9, 0.98))
    for _ in range(25):
        theta.grad = hessian @ theta
        optimizer.step()
    return (rotation.T @ theta)[0].abs().item()


distances = {
    name: [compute_remaining_distance(name, degrees) for degrees in (0, 45)]
    for name in ("SGD", "Adam")
}
table(
    [
        {"optimizer": name, "along an axis": f"{aligned:.2f}", "rotated": f"{rotated:.2f}"}
        for name, (aligned, rotated) in distances.items()
    ]
)
assert math.isclose(*distances["SGD"], rel_tol=1e-3)
assert distances["Adam"][1] > 5 * distances["Adam"][0]

# %% [markdown]
# SGD uses only the gradient as a vector, so its whole path turns with the valley. Adam rescales
# each coordinate, and after the rotation both coordinates are dominated by the steep direction.
# Both get the same small scale, and the advantage is gone.
#
# ## 3. How orthogonal?

# %%
torch.manual_seed(chapter.seed)
gradient = torch.randn(64, 256) * torch.logspace(0, -2, 64)[:, None]
u, _, v_transposed = torch.linalg.svd(gradient, full_matrices=False)
expected = u @ v_transposed
errors = {}
for iteration_count in range(1, 9):
    actual = orthogonalize_matrices(gradient[None], iteration_count)[0]
    errors[iteration_count] = ((actual - expected).norm() / expected.norm()).item()
table([{"iterations": count, "relative error": f"{error:.2f}"} for count, error in errors.items()])
assert 0.05 < errors[8] < errors[1] / 2

# %% [markdown]
# The polynomial is chosen to raise tiny singular values as fast as possible. The price is that 1 is
# not a fixed point: $a + b + c \approx 0.70$. So the values keep moving between about 0.7 and 1.2,
# which is even enough for an optimizer.
#
# ## 4. Open
#
# Call the true gradient $G$, and let a batch of $N$ tokens add noise of squared norm
# $\sigma^2 / N$. The dot product of two batches' gradients estimates $\lVert G \rVert^2$, since
# their noises are independent. That of a gradient with itself also contains the noise. Signal
# equals noise at $N = \sigma^2 / \lVert G \rVert^2$, the *gradient noise scale* of McCandlish et
# al.

# %%
BATCH_COUNT, BATCH_TOKENS = 30, 256
run = chapter.train(chapter.corpus("toy", "de", "en"), steps=200, width=48, subword_type="bpe")
data, trained = PreprocessedCorpus.load(run.state_directory), run.translator("cpu").model
models = {"untrained": build_model(trained.settings, len(data.tokenizer)), "trained": trained}
batches = TranslationBatchIterator(data.source, data.target, BATCH_TOKENS, BATCH_TOKENS, seed=1)
noise_scales = {}
for label, model in models.items():
    gradients = []
    for _ in range(BATCH_COUNT):
        (batch,) = batches.next_update()
        parts = torch.autograd.grad(CrossEntropy(0.1)(model, batch), list(model.parameters()))
        gradients.append(torch.cat([part.flatten() for part in parts]) / batch.tokens)
    products = torch.stack(gradients) @ torch.stack(gradients).T
    signal = (products.sum() - products.trace()) / (BATCH_COUNT * (BATCH_COUNT - 1))
    noise = products.trace() / BATCH_COUNT - signal
    noise_scales[label] = (BATCH_TOKENS * noise / signal).item()
table([{"model": key, "noise scale": f"{size:,.0f} tokens"} for key, size in noise_scales.items()])
assert noise_scales["trained"] > noise_scales["untrained"]

# %% [markdown]
# At first every sentence teaches the same easy things, such as which tokens are frequent, and a few
# sentences show the way. Later their gradients disagree, and it takes many to find what they have
# in common. So long runs can use large batches.

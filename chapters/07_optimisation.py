# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Optimisation
#
# **The model and the data are fixed, and so is the time. How much can the way we train matter?**
#
# In the recorded run at the end of this chapter, by more than ten BLEU. So far we have called
# `optimizer.step()` and trusted it. Now we write everything that happens between a batch and the
# next set of parameters. By the end you can:
#
# - implement SGD, AdamW and Muon, and say which problem each one solves;
# - choose a learning rate schedule, and explain warm-up and decay;
# - clip a gradient, accumulate it over several batches, and compute it in 16 bits;
# - put these parts into a loop that makes the same updates as the library's trainer.
#
# You need chapters 3 and 5. The toy run takes about half a minute, and the `laptop` run about
# twelve minutes.

# %%
SCALE = "toy"  # or "laptop" or "full"; a script takes --scale

import copy
import math

import numpy as np
import torch
from torch import nn
from torch.testing import assert_close

from nmt_core import Translator
from nmt_core.course import Chapter, diagrams, note, plots, table
from nmt_core.course.measures import mean_loss
from nmt_core.course.records import load_record, select_experiment_rows
from nmt_core.course.rows import show_rows
from nmt_core.data.batching import TranslationBatch, TranslationBatchIterator
from nmt_core.data.indexed_dataset import IndexedDataset
from nmt_core.data.tokenizer import EOS
from nmt_core.data.toy import corpus as toy
from nmt_core.losses.cross_entropy import CrossEntropy, SampledCrossEntropy
from nmt_core.models.transformer import Transformer
from nmt_core.settings.models import TransformerSettings
from nmt_core.settings.training import TrainingSettings
from nmt_core.training.lr_schedules import get_lr_multiplier
from nmt_core.training.optimizers import build_optimizers, orthogonalize_matrices
from nmt_core.training.trainer import Trainer

chapter = Chapter("07_optimisation", SCALE)
DEFAULT = {"encoder_layers": 2, "decoder_layers": 1, "positions": "rotary", "dropout": 0.0}
corpus_name, settings = chapter.plan(
    toy=("toy", {}),
    laptop=("multi30k", DEFAULT | {"minutes": 0.75, "width": 96, "valid_every": 10_000}),
    full=("iwslt14-de-en", DEFAULT | {"minutes": 5, "width": 512, "dropout": 0.1}),
    runs=19,
)
corpus = chapter.corpus(corpus_name, "de", "en")

# %% [markdown]
# Our test subject is a very small Transformer, with one layer on each side. Its data are 2,000
# synthetic German-English pairs, sorted by length and encoded with the bundled model's tokenizer.
# `criterion` is the cross-entropy, *summed* over the target tokens of a batch.

# %%
bundled = Translator.load("de-en", device="cpu")
vocab_size = len(bundled.tokenizer)
english, german = zip(*sorted(toy.pairs(2000), key=lambda pair: len(pair[0])), strict=True)
source_ids = [[*ids, EOS] for ids in bundled.tokenizer.encode(german)]
target_ids = [[*ids, EOS] for ids in bundled.tokenizer.encode(english)]
sources, targets = IndexedDataset.from_lists(source_ids), IndexedDataset.from_lists(target_ids)
token_counts = torch.tensor(np.concatenate(target_ids)).bincount(minlength=vocab_size)  # [V]
criterion = CrossEntropy()


def build_batch(row_indices):
    """Return the pairs at `row_indices` as one padded batch."""
    return TranslationBatch.collate(sources.pad_batch(row_indices), targets.pad_batch(row_indices))


def build_small_model(seed=chapter.seed, **overrides):
    """Return an untrained Transformer. Equal arguments give equal parameters."""
    torch.manual_seed(seed)
    shape = {"width": 32, "feed_forward": 64, "heads": 2, "encoder_layers": 1, "decoder_layers": 1}
    model = Transformer(TransformerSettings(**shape | overrides, dropout=0.0), vocab_size)
    model.head.restrict_vocabulary(token_counts > 0)  # the softmax covers target tokens only
    return model


# %% [markdown]
# ## Stochastic gradient descent
#
# Collect all the parameters of the model in one vector $\theta$. Training looks for a $\theta$ at
# which the loss $L(\theta)$, the mean cross-entropy of the training data, is low. The gradient
# points in the direction in which the loss rises fastest, so we move a little in the opposite
# direction. The exact gradient would take a pass over the whole corpus, which is called an
# **epoch**. We estimate it from one random batch instead, and this is
# **stochastic gradient descent** (SGD):
#
# $$
# \theta_t = \theta_{t-1} - \eta \, g_t
# $$
#
# Here $g_t$ is the gradient of batch number $t$, which `backward` leaves in `parameter.grad`. The
# factor $\eta$ is the **learning rate**, `lr` in code. One application of the rule is an
# **update**, or step, and the rule itself is the **optimizer**. Values such as $\eta$, which we
# choose and training does not, are **hyperparameters**.


# %%
class SGD:
    def __init__(self, parameters):
        self.parameters = list(parameters)

    @torch.no_grad()
    def step(self, lr):
        for parameter in self.parameters:
            parameter -= lr * parameter.grad


# %% [markdown]
# The trouble is that one learning rate must serve every parameter. Take a loss with only two,
# $L = \tfrac12 (a^2 + 100 b^2)$. Its graph is a narrow valley, steep across and nearly flat along
# its floor. The gradient is $(a, 100 b)$, so an update multiplies $a$ by $1 - \eta$, and $b$ by
# $1 - 100\eta$.
#
# If $\eta$ is above 0.02, the second factor is below $-1$: $b$ jumps across the valley, further
# each time, and training **diverges**. So take $\eta = 0.019$. Now $b$ zigzags and shrinks, but $a$
# loses only 1.9% an update, and after 25 updates 62% of it is left. The steepest direction limits
# the learning rate, and the flattest one decides how long we wait. A loss whose curvatures differ
# so much is **ill-conditioned**.
#
# A translation model has such differences everywhere. The embedding of *the* takes part in every
# batch, and that of *violin* in one of a hundred. A gain of a layer normalization scales a whole
# feature, while one entry of an attention matrix has hardly any effect.
#
# ## Adam and AdamW
#
# Two ideas repair this. The first is **momentum**: step along a running mean $m$ of the recent
# gradients. Components that change sign at every update cancel in the mean, and those that persist
# remain. The second is to give each parameter its own scale. We keep a running mean $v$ of its
# *squared* gradient, and divide by the root of that. **Adam** does both, element by element:
#
# $$
# m_t = \beta_1 m_{t-1} + (1 - \beta_1) \, g_t \qquad
# v_t = \beta_2 v_{t-1} + (1 - \beta_2) \, g_t^2
# $$
#
# $$
# \hat m_t = \frac{m_t}{1 - \beta_1^t} \qquad
# \hat v_t = \frac{v_t}{1 - \beta_2^t} \qquad
# \theta_t = (1 - \eta\lambda) \, \theta_{t-1} - \eta \, \frac{\hat m_t}{\sqrt{\hat v_t} + \epsilon}
# $$
#
# $m$ and $v$ are called the first and second moments. With $\beta_1 = 0.9$ and $\beta_2 = 0.98$
# they average over about 10 and 50 updates. Both start at zero, so at first they are too small:
# $m_1$ is only $0.1 \, g_1$. The division by $1 - \beta^t$ is the **bias correction** that makes up
# for it. The constant $\epsilon = 10^{-8}$ prevents a division by zero.
#
# Look at what the fraction does. If a parameter's gradient is always 0.001, then $\hat m = 0.001$
# and $\sqrt{\hat v} = 0.001$, and it moves by $\eta$. If its gradient is always 100, it also moves
# by $\eta$. If its gradient keeps changing sign, $\hat m$ is small and $\hat v$ is not, and it
# barely moves. So in Adam the learning rate is roughly the distance that a parameter can travel in
# one update.
#
# The factor $1 - \eta\lambda$ shrinks every parameter a little, and is called **weight decay**;
# $\lambda$ is `weight_decay`. It is a regularizer, which [chapter 8](08_regularisation.py)
# explains. Adam with this factor is **AdamW**, and with $\lambda = 0$ the two are the same.


# %%
class AdamW:
    def __init__(self, parameters, weight_decay=0.0):
        self.parameters = list(parameters)
        self.weight_decay = weight_decay
        self.first_moments = [torch.zeros_like(p) for p in self.parameters]
        self.second_moments = [torch.zeros_like(p) for p in self.parameters]
        self.step_count = 0

    @torch.no_grad()
    def step(self, lr, beta1=0.9, beta2=0.98, epsilon=1e-8):
        self.step_count += 1
        states = zip(self.parameters, self.first_moments, self.second_moments, strict=True)
        for parameter, m, v in states:  # m and v have the parameter's shape
            m.mul_(beta1).add_((1 - beta1) * parameter.grad)
            v.mul_(beta2).add_((1 - beta2) * parameter.grad**2)
            m_hat = m / (1 - beta1**self.step_count)
            v_hat = v / (1 - beta2**self.step_count)
            if parameter.dim() > 1:  # biases and normalization gains are not decayed
                parameter *= 1 - lr * self.weight_decay
            parameter -= lr * m_hat / (v_hat.sqrt() + epsilon)


# %% [markdown]
# We send both optimizers down the valley, and check each end point against the library's optimizer.

# %%
CURVATURES = torch.tensor([1.0, 100.0])
paths = {}
for optimizer_class, lr in ((SGD, 0.019), (AdamW, 0.2)):
    point = nn.Parameter(torch.tensor([-4.0, 1.0]))  # (a, b)
    library_point = copy.deepcopy(point)
    name = optimizer_class.__name__
    optimizer = optimizer_class([point])
    (library_optimizer,) = build_optimizers(
        nn.ParameterList([library_point]),
        TrainingSettings(optimiser=name.lower(), learning_rate=lr, weight_decay=0.0),
    )
    paths[name] = [point.tolist()]
    for _ in range(25):
        point.grad = CURVATURES * point.detach()
        optimizer.step(lr)
        paths[name].append(point.tolist())
        library_point.grad = CURVATURES * library_point.detach()
        library_optimizer.step()
    assert_close(point, library_point)

# %% tags=["hide-input"]
figure, axes = plots.create_figure(height=2.8)
a, b = np.meshgrid(np.linspace(-4.5, 1.5, 99), np.linspace(-1.2, 1.2, 99))
axes.contour(a, b, np.sqrt(a**2 + 100 * b**2), 12, colors="lightgrey", linewidths=0.8)
for name, path in paths.items():
    axes.plot(*np.transpose(path), "o-", markersize=3, linewidth=1, label=name)
axes.plot(0, 0, "*", color="black")
axes.set(xlabel="parameter a (low curvature)", ylabel="parameter b (high curvature)")
axes.legend(loc="upper right")
chapter.show(
    figure,
    "valley",
    "In 25 updates SGD zigzags and covers 38% of the way. Adam gets near the minimum, the star.",
    alt="Contours of a narrow valley, with SGD's zigzag path and Adam's smooth, longer one.",
)

# %% [markdown]
# The price is memory. With $m$ and $v$ beside the parameters and their gradients, training holds
# four numbers for each parameter, and a checkpoint from which a run can resume must store the
# moments too.
#
# ## Muon and orthogonalization
#
# Adam succeeded because our valley ran along an axis. Turn it by 45 degrees, and each parameter's
# gradient is a mixture of the steep direction and the flat one. Rescaling the parameters one by one
# can no longer separate them.
#
# But most parameters of a Transformer are not a loose list. They form matrices, and a matrix has
# directions of its own. The **singular value decomposition** writes any matrix as
#
# $$
# G = U \Sigma V^\top = \sum_i \sigma_i \, u_i v_i^\top
# $$
#
# Each term takes one direction $v_i$ of the layer's input to one direction $u_i$ of its output,
# with the strength $\sigma_i$, a singular value. In the gradient $G$ of a weight matrix, a few
# singular values are large and the rest tiny. An SGD update therefore changes what the layer does
# to a few inputs, and nearly ignores the others.
#
# **Muon** steps along $U V^\top$ instead: the same directions, with every $\sigma_i$ set to 1. This
# is called **orthogonalization**. A decomposition at every update would be slow, so Muon
# approximates it with matrix products only, by the **Newton-Schulz iteration**:
#
# $$
# X_0 = \frac{G}{\lVert G \rVert_F} \qquad
# X_{k+1} = a X_k + b \, (X_k X_k^\top) X_k + c \, (X_k X_k^\top)^2 X_k
# $$
#
# $\lVert G \rVert_F$ is the root of the sum of the squared entries, and dividing by it brings every
# singular value to 1 or less. Put $X = U \Sigma V^\top$ into the iteration, and $U$ and $V$ come
# out unchanged, while each singular value becomes $a\sigma + b\sigma^3 + c\sigma^5$. The
# coefficients, $(a, b, c) = (3.4445, -4.7750, 2.0315)$, make that polynomial steep near zero. Four
# iterations take 0.01 to 0.034, 0.12, 0.40 and 1.09. A value that is already near 1 stays in that
# region.


# %%
def orthogonalize_matrix(matrix, iteration_count=4):
    a, b, c = 3.4445, -4.7750, 2.0315
    x = matrix / (matrix.norm() + 1e-7)  # [rows, columns]
    for _ in range(iteration_count):
        gram = x @ x.T  # [rows, rows]
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


bundled.model.head.restrict_vocabulary(torch.ones(vocab_size, dtype=torch.bool))
criterion(bundled.model, build_batch(np.arange(0, 2000, 40))).backward()
gradient = bundled.model.encoder[1].feed_forward.fc1.weight.grad  # [2D, D]
orthogonalized = orthogonalize_matrix(gradient)
assert_close(orthogonalized, orthogonalize_matrices(gradient[None])[0])

# %% tags=["hide-input"]
figure, axes = plots.create_figure(height=2.8, width=5.5)
directions = {
    "orthogonalized (Muon)": orthogonalized,
    "its sign (Adam's first update)": gradient.sign(),
    "the gradient (SGD)": gradient,
}
for label, matrix in directions.items():
    singular_values = torch.linalg.svdvals(matrix)
    axes.plot(singular_values / singular_values[0], label=label)
plots.set_log_ticks(axes, [0.001, 0.01, 0.1, 1], "y")
axes.set(xlabel="index of the singular value", ylabel="ratio to the largest", ylim=(1e-3, 1.5))
axes.legend(loc="lower left")
chapter.show(
    figure,
    "spectrum",
    "One gradient matrix of the bundled model. Orthogonalization evens out its singular values.",
    alt="Three curves of singular values. Those of SGD and Adam fall steeply; Muon's stays high.",
)

# %% [markdown]
# The whole optimizer orthogonalizes a smoothed gradient. For a weight matrix $W$ with $r$ rows and
# $n$ columns, with NS for the iteration above and the momentum $\mu = 0.9$:
#
# $$
# M_t = \mu M_{t-1} + (1 - \mu) \, G_t \qquad
# O_t = \text{NS}\big(\mu M_t + (1 - \mu) \, G_t\big)
# $$
#
# $$
# W_t = (1 - \eta\lambda) \, W_{t-1} - 0.2 \, \eta \sqrt{\max(r, n)} \; O_t
# $$
#
# Mixing in $G_t$ a second time is **Nesterov momentum**, which responds sooner when the gradient
# turns. The entries of an orthogonalized matrix have a root mean square of $1 / \sqrt{\max(r, n)}$,
# so the last factor makes them about $0.2 \, \eta$ for any shape. That is close to the size of a
# typical Adam update, and lets one learning rate serve both optimizers. We need both, because Muon
# is only for the matrices inside the layers. Embeddings, whose rows belong to separate tokens, stay
# with AdamW, as do biases and gains.


# %%
class Muon:
    def __init__(self, matrices, weight_decay=0.0):
        self.matrices = list(matrices)
        self.weight_decay = weight_decay
        self.momentum_buffers = [torch.zeros_like(matrix) for matrix in self.matrices]

    @torch.no_grad()
    def step(self, lr, momentum=0.9):
        for matrix, buffer in zip(self.matrices, self.momentum_buffers, strict=True):
            buffer.mul_(momentum).add_((1 - momentum) * matrix.grad)
            update = orthogonalize_matrix(momentum * buffer + (1 - momentum) * matrix.grad)
            matrix *= 1 - lr * self.weight_decay
            matrix -= 0.2 * lr * math.sqrt(max(matrix.shape)) * update


def build_muon_optimizers(model, weight_decay=0.0):
    """Return Muon for the matrices of the linear layers, and AdamW for all other parameters."""
    matrices = [module.weight for module in model.modules() if isinstance(module, nn.Linear)]
    matrix_set = set(matrices)
    others = [parameter for parameter in model.parameters() if parameter not in matrix_set]
    return [Muon(matrices, weight_decay), AdamW(others, weight_decay)]


# %% [markdown]
# ## Learning rate schedules: warm-up and decay
#
# The best learning rate changes during a run, and a **learning rate schedule** says how.
#
# Adam's first updates are its wildest. With one gradient seen, $\hat m / \sqrt{\hat v}$ is $\pm 1$,
# so every parameter takes a full step, whether its gradient is signal or noise. The remedy is
# **warm-up**: raise the learning rate linearly from zero, while the moments collect evidence.
#
# At the other end of a run the trouble is noise. Each batch is a small sample, so even at the
# minimum its gradient is not zero, and the parameters keep moving around the floor of the valley.
# We can work out how far. For $L = \tfrac12 \theta^2$, with noise of variance $\sigma^2$ in the
# gradient, SGD settles at
#
# $$
# \mathbb{E}[\theta^2] = \frac{\eta \, \sigma^2}{2 - \eta}
# $$
#
# The loss that remains is nearly proportional to the learning rate, however long we train. A high
# rate travels far, and only a low one can settle. Hence **learning rate decay**.
#
# Let $w$ be the number of warm-up updates, and $u$ the fraction of the budget that has been used,
# `progress` in code. At update $t$, with the peak rate $\eta_{\max}$:
#
# $$
# \eta_t = \eta_{\max} \cdot \min\!\Big(1, \frac{t}{w}\Big) \cdot
# \begin{cases}
# \min\big(1, \sqrt{w / t}\big) & \text{inverse square root} \\
# \tfrac12 (1 + \cos \pi u) & \text{cosine} \\
# \min\big(1, (1 - u) / 0.7\big) & \text{trapezoid}
# \end{cases}
# $$


# %%
def compute_lr_multiplier(schedule, step, warmup, progress):
    decay_factors = {
        "inverse-sqrt": min(1, math.sqrt(warmup / step)),
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "trapezoid": min(1, (1 - progress) / 0.7),
        "constant": 1,
    }
    return min(1, step / warmup) * decay_factors[schedule]


multipliers, noisy_losses = {}, {}
for schedule in ("constant", "inverse-sqrt", "cosine", "trapezoid"):
    torch.manual_seed(chapter.seed)
    theta = torch.full((2000,), 3.0)  # 2,000 independent copies of the noisy problem
    multipliers[schedule], noisy_losses[schedule] = [], []
    for step in range(1, 501):
        arguments = schedule, step, 50, (step - 1) / 500
        multiplier = compute_lr_multiplier(*arguments)
        assert math.isclose(multiplier, get_lr_multiplier(*arguments))
        theta -= 0.2 * multiplier * (theta + torch.randn_like(theta))
        multipliers[schedule].append(multiplier)
        noisy_losses[schedule].append(theta.square().mean().item() / 2)

assert math.isclose(noisy_losses["constant"][-1], 0.2 / (2 - 0.2) / 2, rel_tol=0.15)
assert noisy_losses["trapezoid"][-1] < noisy_losses["inverse-sqrt"][-1]

# %% tags=["hide-input"]
figure, (lr_axes, loss_axes) = plots.create_figure(2, height=3.0)
for schedule in multipliers:
    lr_axes.plot(multipliers[schedule], label=schedule)
    loss_axes.plot(noisy_losses[schedule], linewidth=1)
lr_axes.set(xlabel="updates", ylabel="learning rate / peak", xlim=0, ylim=0)
plots.set_log_ticks(loss_axes, [0.01, 0.1, 1], "y")
loss_axes.set(xlabel="updates", ylabel="loss of the noisy problem", xlim=0)
figure.legend(loc="outside lower center", ncols=4)
chapter.show(
    figure,
    "schedules",
    "Once noise dominates, the loss falls only as the learning rate does.",
    alt="Four schedules, and their losses. The two that decay to zero end with the lowest loss.",
)

# %% [markdown]
# The **inverse square root schedule** is the original Transformer's. It needs no end to be fixed in
# advance, but whenever you stop, the noise is still there. If you know your budget, it is better to
# reach zero just as it ends. The library's default is the trapezoid, also known as
# **warmup-stable-decay**. Because it depends on $u$, it works for a budget in minutes as well as in
# updates.
#
# ## Batch size and gradient accumulation
#
# The other way to reduce noise is a larger **batch size**, which in translation is counted in
# tokens, since sentences differ in length. A batch four times as large has half the standard
# deviation in its gradient. Large systems use hundreds of thousands of tokens for an update, far
# more than fit in a GPU's memory.
#
# They do not need to fit. The gradient of a sum is the sum of the gradients, and `backward` *adds*
# to `parameter.grad`. So we can split the batch into $K$ **micro-batches**, run them one after
# another, and update only after the last. This is **gradient accumulation**, or update delay. If
# micro-batch $k$ has the summed loss $L_k$ over $N_k$ target tokens:
#
# $$
# g = \sum_{k=1}^{K} \nabla \frac{L_k}{N} \qquad N = \sum_{k=1}^{K} N_k
# $$
#
# The denominator is the trap. It is tempting to divide each $L_k$ by its own $N_k$, and take the
# mean of the $K$ results. But with 100 tokens in one micro-batch and 300 in another, a token of the
# first would then count three times as much as a token of the second. The gradient would depend on
# how we happened to split the batch.


# %%
def accumulate_gradients(model, micro_batches):
    """Set the gradients to those of the mean loss per token, and return that loss."""
    model.zero_grad()
    token_count = sum(batch.tokens for batch in micro_batches)  # N
    total_loss = 0.0
    for batch in micro_batches:
        loss = criterion(model, batch) / token_count
        loss.backward()  # adds to .grad, and frees this micro-batch's activations
        total_loss += loss.item()
    return total_loss


def flatten_gradients(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def compute_gradient(model, *row_groups):
    """Return the gradient of an update with one micro-batch for each of `row_groups`."""
    accumulate_gradients(model, [build_batch(rows) for rows in row_groups])
    return flatten_gradients(model)


def compute_relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


model = build_small_model()
short_rows, long_rows = np.arange(16), np.arange(1984, 2000)
large_batch_gradient = compute_gradient(model, np.concatenate([short_rows, long_rows]))
assert_close(compute_gradient(model, short_rows, long_rows), large_batch_gradient)

mean_of_means = (compute_gradient(model, short_rows) + compute_gradient(model, long_rows)) / 2
error = compute_relative_error(mean_of_means, large_batch_gradient)
print(f"accumulation equals one large batch; a mean of means has an error of {error:.0%}")

# %% [markdown]
# In the library you give `batch_tokens`, the size of an update, and `device_tokens`, what fits in
# memory, and it works out $K$. [Chapter 10](10_many_gpus_and_the_bill.py) computes the same sum on
# several GPUs at once.
#
# ## Gradient clipping
#
# Now and then a batch gives a gradient many times larger than usual: it may hold a misaligned pair,
# or the parameters may have reached a steep part of the loss. With SGD that one update can undo
# hours of training. Adam limits the step, but the outlier dominates $m$, and inflates $v$ for
# dozens of updates. **Gradient clipping** sets a maximum $c$, `max_norm` in code, on the Euclidean
# norm of the whole gradient:
#
# $$
# g \leftarrow g \cdot \min\!\Big(1, \frac{c}{\lVert g \rVert}\Big)
# $$
#
# With $c = 1$, the gradient $(3, 4)$ has the norm 5 and becomes $(0.6, 0.8)$, while $(0.3, 0.4)$ is
# left alone. All parameters share one factor, so the direction does not change. Clip after
# accumulating, since it is the update that must be bounded. The norm before clipping is worth
# watching too: the library logs it as `gradient_norm`, and a sudden rise is an early sign of
# divergence.


# %%
def clip_grad_norm(model, max_norm):
    grad_norm = flatten_gradients(model).norm().item()
    for parameter in model.parameters():
        parameter.grad *= min(1, max_norm / (grad_norm + 1e-6))


unclipped = compute_gradient(model, short_rows)
clip_grad_norm(model, max_norm=0.1)
assert_close(flatten_gradients(model), 0.1 * unclipped / unclipped.norm())

# %% [markdown]
# ## The complete training loop
#
# We now have every part of an update, in this order: accumulate, clip, look up the learning rate,
# step. To test them all together, we train two copies of one model on the same batches, one with
# our loop and one with the library's `Trainer`. Each update has several micro-batches, and weight
# decay is on. Adam magnifies rounding errors in gradients that are nearly zero, so the comparison
# runs in 64 bits.


# %%
def build_batch_iterator(batch_tokens, device_tokens):
    return TranslationBatchIterator(sources, targets, batch_tokens, device_tokens, chapter.seed)


def train_model(model, optimizers, batches, step_count, peak_lr, warmup):
    """Train `model` for `step_count` updates, and return the loss of each."""
    losses = []
    for step in range(1, step_count + 1):
        losses.append(accumulate_gradients(model, batches.next_update()))
        clip_grad_norm(model, max_norm=1.0)
        progress = (step - 1) / step_count
        lr = peak_lr * compute_lr_multiplier("trapezoid", step, warmup, progress)
        for optimizer in optimizers:
            optimizer.step(lr)
    return losses


model, library_model = build_small_model().double(), build_small_model().double()
optimizers = build_muon_optimizers(model, weight_decay=0.1)
train_model(model, optimizers, build_batch_iterator(256, 128), 8, peak_lr=0.01, warmup=3)

library_settings = TrainingSettings(steps=8, learning_rate=0.01, warmup=3, weight_decay=0.1)
Trainer(library_model, criterion, build_batch_iterator(256, 128), library_settings).train()
assert_close(model.state_dict(), library_model.state_dict(), atol=1e-6, rtol=0)

# %% [markdown]
# Every parameter agrees. What the [library's loop](../nmt_core/training/trainer.py) adds is
# validation, checkpoints, several devices, 16-bit arithmetic, and skipping an update whose gradient
# is not finite. Elsewhere you will meet the same parts under these names:
#
# | Here | PyTorch | transformers | fairseq |
# |---|---|---|---|
# | `optimiser` | `optim.SGD`, `AdamW`, `Muon` | `optim` | `--optimizer` |
# | `schedule` | `optim.lr_scheduler` | `lr_scheduler_type` | `--lr-scheduler` |
# | `warmup` | | `warmup_steps` | `--warmup-updates` |
# | `clip` | `nn.utils.clip_grad_norm_` | `max_grad_norm` | `--clip-norm` |
# | $K$, from `device_tokens` | | `gradient_accumulation_steps` | `--update-freq` |
# | `precision` | `autocast`, `amp.GradScaler` | `bf16`, `fp16` | `--bf16`, `--fp16` |
#
# ## Experiment: SGD, Adam and Muon
#
# We train the small model with each optimizer, from the same initial parameters and on the same
# batches. Comparing optimizers at one learning rate would be unfair, because the number means
# something different to each. So each gets three, a factor of four apart. The run is shorter than
# one epoch, so every batch is new to the model, and the training loss of the last ten updates
# measures how well it predicts unseen text.
#
# **Predict before you read on.** Can SGD, at its best learning rate, keep up with Adam?

# %%
OPTIMIZER_BUILDERS = {
    "SGD": lambda model: [SGD(model.parameters())],
    "Adam": lambda model: [AdamW(model.parameters())],
    "Muon": build_muon_optimizers,
}
LEARNING_RATES = {"SGD": [0.6, 2.4, 9.6], "Adam": [0.005, 0.02, 0.08], "Muon": [0.02, 0.08, 0.32]}
final_losses = {}
for name, build_optimizer_list in OPTIMIZER_BUILDERS.items():
    final_losses[name] = []
    for lr in LEARNING_RATES[name]:
        model = build_small_model()
        batches = build_batch_iterator(320, 320)
        losses = train_model(model, build_optimizer_list(model), batches, 80, lr, warmup=10)
        final_losses[name].append(np.mean(losses[-10:]))
        assert batches.epochs < 1

assert min(final_losses["Muon"]) < min(final_losses["Adam"]) < min(final_losses["SGD"])

# %% tags=["hide-input"]
figure, axes = plots.create_figure(height=2.8, width=6)
for name, losses in final_losses.items():
    axes.plot(LEARNING_RATES[name], losses, "o-", label=name)
plots.set_log_ticks(axes, [0.01, 0.1, 1, 10])
axes.set(xlabel="peak learning rate", ylabel="final loss (nats per token)")
axes.legend()
chapter.show(
    figure,
    "optimizers",
    "Computed here, on synthetic text. At its best learning rate Muon leads, and SGD is last.",
    alt="Final loss against learning rate for three optimizers. Muon's curve has the lowest point.",
)

# %% [markdown]
# It cannot. Notice also how much the learning rate matters within one curve: a comparison in which
# only one side was tuned can come out either way. This run shows which optimizer *starts* fastest
# on a tiny model. For real text we will turn to the recorded run.
#
# ## Pre-LN and post-LN
#
# How much warm-up a Transformer needs depends on where its layer normalization (LN) stands.
# Chapter 5 introduced the two choices. For a sublayer $f$, attention or feed-forward:
#
# $$
# \text{post-LN:} \;\; x \leftarrow \text{LN}\big(x + f(x)\big) \qquad
# \text{pre-LN:} \;\; x \leftarrow x + f\big(\text{LN}(x)\big)
# $$

# %% tags=["hide-input"]
chapter.show(
    diagrams.draw_transformer_block(),
    "normalization",
    "Post-LN normalizes the residual path itself. Pre-LN normalizes only each sublayer's input.",
    alt="Two encoder layers: one normalizes after each addition, the other before each sublayer.",
)

# %% [markdown]
# In **post-LN**, the sum is scaled back to unit size after every sublayer. So the last sublayer
# keeps a large influence on the output, however deep the model is, and a careless early update to
# it does much damage. In **pre-LN**, the outputs of all sublayers pile up in $x$, which is
# normalized once at the end. The deeper the model, the smaller each one's part in that sum, and the
# smaller its gradient. We can see this before any training, in the gradient of the decoder's last
# matrix.

# %%
last_grad_norms = {}
for norm_position in ("post", "pre"):
    for depth in (2, 8, 32):
        grad_norms = []
        for seed in chapter.list_seeds(3):
            model = build_small_model(seed, norm_position=norm_position, decoder_layers=depth)
            compute_gradient(model, short_rows)
            grad_norms.append(model.decoder[-1].feed_forward.fc2.weight.grad.norm().item())
        last_grad_norms[norm_position, depth] = np.mean(grad_norms)

assert last_grad_norms["pre", 32] < last_grad_norms["pre", 8] < last_grad_norms["pre", 2]
assert last_grad_norms["pre", 32] < last_grad_norms["post", 32]

# %% tags=["hide-input"]
table(
    [
        {"decoder layers": depth}
        | {f"{side}-LN": f"{last_grad_norms[side, depth]:.2f}" for side in ("post", "pre")}
        for depth in (2, 8, 32)
    ],
    "Computed here: the last matrix's gradient norm, as a mean over three initializations.",
)
transformer_record = load_record(chapter.directory, "05_transformer.json")
show_rows(
    select_experiment_rows(transformer_record, "warm-up"),
    f"Recorded on Multi30k validation sentences by '{transformer_record['command']}'.",
    (),
)

# %% [markdown]
# In the first table, the gradient shrinks with depth under pre-LN, and stays about the same under
# post-LN. The second is chapter 5's recorded run, with Adam. Without warm-up, post-LN learns
# nothing at all, while pre-LN is only slowed. But *with* warm-up, post-LN is ahead by 4 BLEU, and
# the ablation below finds a gap of the same size. So both of our comparisons on real text favour
# post-LN with warm-up, although pre-LN is the library's default. Each is one seed of a short run,
# and neither uses Muon. Pre-LN is the choice that is less likely to fail outright, and we have no
# evidence that it translates better. `--norm-position post` is worth a trial.
#
# ## Mixed precision
#
# A GPU multiplies 16-bit numbers much faster than 32-bit ones, and they take half the memory. A
# floating-point number divides its bits between an exponent, which sets its range, and a fraction,
# which sets its precision. Ordinary fp32 has 8 and 23 bits. **fp16** has 5 and 10. **bf16** has 8
# and 7: the range of fp32, with only two or three decimal digits. Each 16-bit format fails in its
# own way.

# %%
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
table(
    [
        {
            "format": name,
            "largest value": f"{torch.finfo(dtype).max:.1e}",
            "1e-8 becomes": f"{torch.tensor(1e-8, dtype=dtype).item():.1e}",
            "1 + 0.001 becomes": f"{(torch.tensor(1, dtype=dtype) + 0.001).item():.4f}",
        }
        for name, dtype in DTYPES.items()
    ]
)

# %% [markdown]
# In bf16, a small update to a parameter is rounded away. So the parameters and the optimizer's
# moments stay in fp32, and only the matrix products of the forward and backward passes run in 16
# bits. This is **mixed precision**, and `torch.autocast` does the conversions.
#
# In fp16, a small gradient becomes zero, which is called underflow. **Loss scaling** prevents it.
# We multiply the loss by a large number $s$, `loss_scale` in code. That multiplies every gradient
# in the backward pass by $s$, and afterwards we divide again, in fp32:
#
# $$
# g = \frac{1}{s} \, \nabla (s L)
# $$


# %%
def compute_mixed_precision_gradient(model, batch, dtype, loss_scale):
    model.zero_grad()
    with torch.autocast("cpu", dtype):
        loss = criterion(model, batch) / batch.tokens
    (loss_scale * loss).backward()
    return flatten_gradients(model) / loss_scale


model, batch = build_small_model(), build_batch(short_rows)
fp32_gradient = compute_gradient(model, short_rows)
for name, loss_scale in (("bf16", 1), ("fp16", 1024)):
    gradient = compute_mixed_precision_gradient(model, batch, DTYPES[name], loss_scale)
    print(f"{name}: relative error {compute_relative_error(gradient, fp32_gradient):.1%}")

    trainer = Trainer(model, criterion, None, TrainingSettings(steps=1, precision=name))
    trainer.accumulate_gradients([batch])
    assert_close(gradient, flatten_gradients(model) / trainer.precision.loss_scale)

other_gradient = compute_gradient(model, short_rows + 16)
print(f"another batch: relative error {compute_relative_error(other_gradient, fp32_gradient):.1%}")

# %% [markdown]
# Rounding changes the gradient far less than the choice of batch does, which is why training
# tolerates it. If $s$ is too large the gradient overflows to infinity. The library then skips the
# update and halves $s$, and otherwise raises it slowly. bf16 needs no scaling, so the library uses
# it on any GPU that has it. On a CPU it stays with fp32.
#
# ## Sampled softmax
#
# One more saving is part of the default recipe on a CPU. The softmax's denominator $Z$ sums over
# the whole vocabulary, and in a small model that is much of the computation. A **sampled softmax**
# includes each token $w$ only with some probability $\pi_w$, and weights it by $1 / \pi_w$ if it is
# included. With the logits $z_w$, and $C$ for the included set:
#
# $$
# \hat Z = \sum_{w \in C} \frac{e^{z_w}}{\pi_w} \qquad \pi_w = 1 - e^{-n f_w}
# $$
#
# $f_w$ is the token's relative frequency in the training targets, and $n$ is `softmax_sample`, so
# $\pi_w$ is about the probability that $w$ occurs among $n$ tokens of the corpus. The labels of the
# batch get $\pi_w = 1$. A token that is included one time in ten counts ten times when it is, so on
# average $\hat Z$ equals $Z$. Its logarithm, which the loss needs, is a little too low on average.
# Validation and search always use the full softmax.

# %%
torch.manual_seed(chapter.seed)
logits = torch.randn(vocab_size)
inclusion_probs = 1 - torch.exp(-500 * token_counts / token_counts.sum())  # [V]
library_probs = SampledCrossEntropy(0.0, token_counts, sample_size=500).inclusion_prob
assert_close(inclusion_probs, library_probs)

is_target = token_counts > 0
scores, inclusion_probs = logits[is_target].exp(), inclusion_probs[is_target]
is_included = torch.rand(2000, len(scores)) < inclusion_probs  # 2,000 samples of C
estimates = torch.where(is_included, scores / inclusion_probs, 0).sum(dim=1)
assert_close(estimates.mean(), scores.sum(), rtol=0.03, atol=0)

# %% [markdown]
# ## Scale up: batch size and learning rate
#
# Choosing a recipe takes real text, so the next two experiments run only at the `laptop` and `full`
# scales, and we read their records. The first trains with Adam on half a million tokens of
# Multi30k, in batches of three sizes and at three learning rates. It compares the validation loss,
# which unlike BLEU can rank models that are still very poor.
#
# **Predict before you read on.** A larger batch gives a better gradient, and fewer updates for the
# same text. Which matters more?

# %% tags=["hide-input"]
if chapter.scale != "toy":
    total_tokens, width, batch_sizes, learning_rates = chapter.choose(
        toy=None,
        laptop=(524_288, 64, [256, 1024, 4096], [0.002, 0.008, 0.032]),
        full=(100_000_000, 512, [4096, 16_384, 65_536], [0.0003, 0.001, 0.003]),
    )
    for batch_size in batch_sizes:
        steps = total_tokens // batch_size
        adam_settings = DEFAULT | {"optimiser": "adamw", "width": width, "weight_decay": 0.0}
        adam_settings |= {"batch_tokens": batch_size, "steps": steps}
        adam_settings |= {"warmup": steps // 10, "valid_every": steps}
        runs = [chapter.train(corpus, learning_rate=lr, **adam_settings) for lr in learning_rates]
        losses = [mean_loss(run.translator(), corpus.valid) for run in runs]
        label = f"{batch_size:,} tokens"
        chapter.record(
            label, corpus, "valid", experiment="grid", rates=learning_rates, losses=losses
        )
        note(f"Computed here: {label} at {learning_rates} give the losses {np.round(losses, 2)}.")

figure, axes = plots.create_figure(height=3.0, width=6)
for label, row in chapter.recorded_rows("grid").items():
    axes.plot(row["rates"], row["losses"], "o-", markersize=4, label=label)
plots.set_log_ticks(axes, row["rates"])
axes.set(xlabel="peak learning rate", ylabel="validation loss (nats per token)")
figure.legend(loc="outside right center", title="batch size")
chapter.show(
    figure,
    "batches",
    "Recorded on Multi30k, one seed. For the same text, the smallest batch learns most.",
    alt="Validation loss against learning rate for three batch sizes, each lowest in the middle.",
)

# %% [markdown]
# In so short a run, the number of updates does. No learning rate that we tried makes up for the
# large batch's missing updates. The library still uses 1,024 tokens or more, because hardware gets
# through large batches faster, and it raises the batch size with the budget. Exercise 4 shows why a
# longer run can use a larger batch without waste.
#
# The curves also tilt. The small, noisy batch is hurt most by too high a learning rate, and the
# large batch by too low a one. A common rule of thumb for Adam is to raise the learning rate with
# the square root of the batch size. Our grid is too coarse to test it: the middle value wins each
# time.
#
# ## Scale up: an ablation from 2017 to the default
#
# An **ablation** changes one part of a system at a time, to see what each contributes. We start
# from the recipe of the Transformer paper, scaled down: post-LN, sinusoidal positional encoding, as
# many layers in the decoder as in the encoder, dropout, Adam and the inverse square root. It gets
# the best of three learning rates. Then we replace its choices with the library's, and keep every
# change for the next row. Each run has 45 seconds on Multi30k.

# %% tags=["hide-input"]
if chapter.scale != "toy":
    # For each change, the settings of the classic recipe that it removes.
    CLASSIC = {
        "less dropout": {"dropout": settings["dropout"] + 0.1},
        "pre-LN": {"norm_position": "post"},
        "decay to zero": {"schedule": "inverse-sqrt"},
        "Muon, with its rate and decay": {"optimiser": "adamw", "weight_decay": 0.0},
        "rotary positions": {"positions": "sinusoidal", "position_scale": 1.0},
        "shallow decoder": {"decoder_layers": 2},
        "sampled softmax": {"softmax_sample": 0},
    }
    warmup, learning_rates = chapter.choose(
        toy=None, laptop=(150, [0.002, 0.005, 0.012]), full=(2000, [3e-4, 1e-3])
    )

    def train_recipe(setting_groups, **overrides):
        recipe = {key: value for group in setting_groups for key, value in group.items()}
        return chapter.train(corpus, **settings | recipe | overrides)

    classic_runs = {
        lr: train_recipe(CLASSIC.values(), learning_rate=lr, warmup=warmup) for lr in learning_rates
    }
    best_lr = max(classic_runs, key=lambda lr: classic_runs[lr].record["result"]["bleu"])
    CLASSIC["Muon, with its rate and decay"] |= {"learning_rate": best_lr, "warmup": warmup}
    runs = {f"classic, at rate {best_lr}": classic_runs[best_lr]}
    for change_count, change in enumerate(CLASSIC, start=1):
        runs[f"+ {change}"] = train_recipe(list(CLASSIC.values())[change_count:])
    losses = {label: mean_loss(run.translator(), corpus.valid) for label, run in runs.items()}
    chapter.show_scores(chapter.evaluate("ablation", runs, corpus, "valid", loss=losses), "loss")

figure, axes = plots.create_figure(height=3.0)
plots.plot_intervals(axes, chapter.recorded_rows("ablation"))
axes.set(xlabel="validation BLEU, with its 95% confidence interval")
chapter.show(
    figure,
    "ablation",
    "Recorded. Each row adds one change to the row above it, and only pre-LN lowers BLEU.",
    alt="BLEU of eight recipes, rising from 27 to 38, with a drop of four points at pre-LN.",
)
chapter.show_recorded_scores("ablation", "loss", "steps")

# %% [markdown]
# Together the changes are worth over ten points, and no single one gives half of that. Read down
# the rows:
#
# - Dropout only slows a model that does not even see its corpus twice.
# - Pre-LN *costs* over 4 BLEU. Its loss is only a little worse, and it ran at the learning rate
#   that was chosen for post-LN.
# - Decay to zero wins that back, as the noisy valley led us to expect.
# - Muon gains 3 BLEU although it completes fewer updates. This row also changes the learning rate,
#   the warm-up and the weight decay, so the gain is not the optimizer's alone.
# - Rotary positions gain another 3. Chapter 5 measured only 0.2 and 1.4 with two seeds, so do not
#   take this as their general worth.
# - The last two changes buy more updates, and gains too small to trust.
#
# The confidence intervals allow for the choice of sentences, but not for the seed, and every row is
# one run. Between seeds, chapter 5's runs of the same 45 seconds have a standard deviation of about
# half a point, so two rows can differ by a point and a half for no other reason. The first three
# rows stop at a high learning rate, and probably vary more.
#
# ```bash
# python chapters/07_optimisation.py --scale laptop
# python chapters/07_optimisation.py --scale full --dry-run
# nmt train --data multi30k --minutes 2 --optimiser adamw --schedule inverse-sqrt --out my-adam
# ```
#
# The second line prints the plan and the cost for a GPU, which we have not run.
#
# ## Limits
#
# This is a race of under a minute, which rewards whatever starts fast. Given hours, we expect the
# gap to narrow, and dropout turns from a cost into a need. The gain of each change depends on the
# order: we never tried post-LN with decay and Muon, which might beat the last row. The classic
# recipe had only its learning rate tuned, while the default's hyperparameters were tuned on this
# very corpus, and all scores are on its validation set. Our CPUs cannot show what mixed precision
# saves.
#
# ## Summary
#
# - SGD is limited by the steepest direction of the loss. Adam gives every parameter a step of about
#   the same size, and Muon does so for every direction of a matrix.
# - Warm up, because the first updates are unreliable. Decay to zero, because the last ones are
#   noisy.
# - Gradient accumulation equals one large batch, if the loss is divided by the tokens of the whole
#   update. Clip the norm afterwards.
# - Pre-LN survives without warm-up. With warm-up, post-LN was better in both of our comparisons.
# - Multiply in 16 bits, keep the parameters in 32, and scale the loss in fp16.
# - Tune the learning rate on both sides of a comparison.
#
# ## Exercises
#
# 1. **Pencil.** Show that Adam's first update has the size $\eta$ for every parameter. What changes
#    if the loss is multiplied by 1,000?
# 2. **The rotated valley.** Turn the valley by 45 degrees, with its starting point, and run SGD and
#    Adam again. Whose progress changes, and why?
# 3. **How orthogonal?** Compare `orthogonalize_matrices` with the exact $U V^\top$, for one to
#    eight iterations. Why does the error not go to zero?
# 4. **Open.** Estimate how large a batch must be before its gradient is more signal than noise,
#    from the gradients of several small batches. How does that change as a model learns?
#
# Worked answers are in the [solutions](solutions/07_optimisation.py).
#
# ## Reading
#
# - Kingma and Ba (2015), [*Adam*](https://arxiv.org/abs/1412.6980). The algorithm, and the
#   derivation of its bias correction.
# - Loshchilov and Hutter (2019), [*Decoupled Weight Decay
#   Regularization*](https://arxiv.org/abs/1711.05101). Why AdamW keeps the decay out of the
#   gradient.
# - Jordan et al. (2024), [*Muon: An optimizer for hidden layers in neural
#   networks*](https://kellerjordan.github.io/posts/muon/). Where the polynomial comes from.
# - Ott, Edunov, Grangier and Auli (2018), [*Scaling Neural Machine
#   Translation*](https://arxiv.org/abs/1806.00187). Large batches, gradient accumulation and 16
#   bits, applied to translation.
# - McCandlish, Kaplan and Amodei (2018), [*An Empirical Model of Large-Batch
#   Training*](https://arxiv.org/abs/1812.06162). The gradient noise scale of exercise 4.
# - Xiong et al. (2020), [*On Layer Normalization in the Transformer
#   Architecture*](https://arxiv.org/abs/2002.04745). The gradients of pre-LN and post-LN at
#   initialization.
# - Micikevicius et al. (2018), [*Mixed Precision Training*](https://arxiv.org/abs/1710.03740). Loss
#   scaling, and parameters in 32 bits.

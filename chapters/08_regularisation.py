# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Regularisation
#
# **A model can learn its training pairs by heart. How do we make it learn to translate instead?**
#
# Most language pairs have little text, and a Transformer has parameters to spare. We make one
# overfit, and then build the standard remedies. By the end you can:
#
# - recognize overfitting in a pair of learning curves, and stop a run early;
# - implement dropout, label smoothing and R-Drop, and say what weight decay and weight tying do;
# - measure whether a model's probabilities can be trusted;
# - average checkpoints, and explain why the mean of two separate runs is useless.
#
# You need chapters 5 and 7. The toy run takes about half a minute, and the `laptop` run about
# fifteen minutes.

# %%
SCALE = "toy"  # or "laptop" or "full"; a script takes --scale

import copy
import math
from dataclasses import replace

import numpy as np
import torch
from torch import nn
from torch.testing import assert_close

from nmt_core import Translator, checkpoints
from nmt_core.course import Chapter, diagrams, note, plots, table
from nmt_core.course.measures import mean_loss, seen_and_unseen
from nmt_core.data.batching import TranslationBatch, TranslationBatchIterator
from nmt_core.data.indexed_dataset import IndexedDataset
from nmt_core.data.tokenizer import EOS
from nmt_core.layers.dropout import Dropout
from nmt_core.layers.embedding import TokenEmbedding
from nmt_core.losses.cross_entropy import CrossEntropy, run_teacher_forcing
from nmt_core.losses.distillation import DistillationLoss
from nmt_core.models.averaging import average_models
from nmt_core.models.serialization import ModelBundle
from nmt_core.models.transformer import Transformer
from nmt_core.settings.models import TransformerSettings
from nmt_core.settings.training import TrainingSettings
from nmt_core.training.hooks.averaging import EMAHook
from nmt_core.training.hooks.validation import ValidationHook
from nmt_core.training.optimizers import build_optimizers
from nmt_core.training.trainer import Hook, Trainer

chapter = Chapter("08_regularisation", SCALE)
SMALL = {"encoder_layers": 2, "decoder_layers": 1}
corpus_name, settings = chapter.plan(
    toy=("toy", SMALL | {"steps": 200, "width": 48, "batch_tokens": 448, "subword_type": "bpe"}),
    laptop=("multi30k", SMALL | {"steps": 1200, "width": 64, "batch_tokens": 1024}),
    full=("iwslt14-de-en", {"preset": "iwslt14", "steps": 30_000}),
    runs=18,
)
corpus = chapter.corpus(corpus_name, "de", "en")
corpus = replace(corpus, train=corpus.train[: chapter.choose(toy=250, laptop=2000, full=None)])
if chapter.scale == "toy":
    corpus = replace(corpus, valid=corpus.valid[:40])
print(corpus)

# %% [markdown]
# ## Overfitting
#
# Training lowers the cross-entropy of the training pairs. What we want is a low cross-entropy on
# sentences that the model has never seen, which is called **generalization**. To watch the two come
# apart, we take a small part of the corpus and turn off every safeguard that the library would use.
# `keep` saves a copy of the parameters, a **checkpoint**, at each validation, so that we can
# measure each one afterwards.

# %%
UNREGULARIZED = {
    "tie_embeddings": False,
    "weight_decay": 0.0,
    "label_smoothing": 0.0,
    "dropout": 0.0,
}


def train_run(validation_count=1, **overrides):
    """Train with `overrides`. With one validation, the result is always the last checkpoint."""
    valid_every = settings["steps"] // validation_count
    return chapter.train(corpus, **settings | UNREGULARIZED | overrides, valid_every=valid_every)


overfitted_run = train_run(validation_count=10, keep=10)
snapshots = [Translator.load(path) for path in checkpoints(overfitted_run.directory, last=10)]
curves = {
    split: [mean_loss(snapshot, getattr(corpus, split)[:1000]) for snapshot in snapshots]
    for split in ("train", "valid")
}
assert curves["valid"][-1] > curves["train"][-1]


# %% tags=["hide-input"]
def pair_with_record(experiment, rows):
    """Return the `rows` computed here and the recorded rows of `experiment`, by panel title."""
    recorded_rows = chapter.recorded_rows(experiment)
    return {f"{corpus_name}, computed here": rows, "Multi30k, recorded": recorded_rows}


steps = [entry["step"] for entry in overfitted_run.log() if "valid" in entry]
rows = {
    split: chapter.record(split, corpus, split, experiment="bare", at=steps, losses=losses)
    for split, losses in curves.items()
}
figure, panels = plots.create_figure(2, height=2.8)
for axes, (title, panel_rows) in zip(panels, pair_with_record("bare", rows).items(), strict=True):
    for label, row in zip(("training", "validation"), panel_rows.values(), strict=True):
        axes.plot(row["at"], row["losses"], "o-", markersize=4, label=label)
    axes.set(title=title, xlabel="updates", ylabel="loss (nats per token)", xlim=0, ylim=0)
panels[0].legend()
chapter.show(
    figure,
    "overfitting",
    "The model goes on improving only on the pairs that it has seen.",
    alt="Two panels in which the training loss falls to zero while the validation loss stays high.",
)

# %% [markdown]
# The training loss goes to zero: the model can recite its pairs. The validation loss stalls far
# above that, and on real text it climbs. This is **overfitting**, and the distance between the
# curves is the **generalization gap**.
#
# It should not surprise us. The recorded model has 482,000 parameters for 2,000 sentences, over two
# hundred for each. It is easier to recognize a sentence by a rare word and recite its translation
# than to learn German, and nothing in the loss says which we intended. The validation loss *rises*
# because the model also becomes more certain. A correct token that gets the probability 0.1 costs
# 2.3 nats, and one that gets 0.00001 costs 11.5, although both are just one wrong token.
#
# **Regularization** is any change to training that is meant to lower the loss on new text, even if
# it raises the training loss. Each method below makes some way of memorizing harder, and leaves the
# general rules easy to learn. We build each one, and check it against the library on a tiny
# untrained Transformer and one batch.

# %%
tokenizer = snapshots[-1].tokenizer


def encode_pairs(pairs):
    """Return the sources and the targets of `pairs`, as two datasets of token ids."""
    sides = [tokenizer.encode(lines) for lines in zip(*pairs, strict=True)]
    return [IndexedDataset.from_lists([[*ids, EOS] for ids in side]) for side in sides]


def build_batch(datasets):
    """Return all rows of `datasets`, the sources and the targets, as one padded batch."""
    return TranslationBatch.collate(*(side.pad_batch(np.arange(len(side))) for side in datasets))


def build_tiny_model(**overrides):
    torch.manual_seed(chapter.seed)
    shape = {"width": 16, "feed_forward": 32, "heads": 2, "encoder_layers": 1, "decoder_layers": 1}
    return Transformer(TransformerSettings(**shape | overrides), len(tokenizer))


def compute_log_probs(model, batch):
    """Return the log-probabilities [N, V] at the N target positions of `batch`."""
    return model.head(run_teacher_forcing(model, batch))


sample_datasets = encode_pairs(corpus.train[:8])
batch = build_batch(sample_datasets)

# %% [markdown]
# ## Early stopping
#
# The simplest remedy is to keep the model from before things went wrong. **Early stopping**
# validates at intervals, keeps the best checkpoint so far, and ends the run once a certain number
# of validations in a row have failed to match it. That number is the **patience**.
#
# Take the validation scores 10, 12, 11, 13, 12, 11, 15 and a patience of 2. The dip to 11 is
# forgiven, because 13 follows. The next two scores are both below 13, so the run stops after six
# validations and returns the fourth checkpoint. It never sees the 15. Validation scores are noisy,
# and a low patience mistakes noise for the end of learning.


# %%
def run_early_stopping(scores, patience):
    """Return the number of the best validation, and of the one at which training stops."""
    best_score, best_number = -math.inf, 0
    for number, score in enumerate(scores, start=1):
        if score >= best_score:
            best_score, best_number = score, number
        if number - best_number >= patience:
            break
    return best_number, number


def run_library_trainer(model, hooks, **training_settings):
    batches = TranslationBatchIterator(*sample_datasets, 256, 256, chapter.seed)
    trainer = Trainer(model, CrossEntropy(), batches, TrainingSettings(**training_settings), hooks)
    trainer.train()
    return trainer


SCORES = [10, 12, 11, 13, 12, 11, 15]
score_iterator = iter(SCORES)
validation = ValidationHook(lambda: {"bleu": next(score_iterator)}, "bleu")
hooks = {"validation": validation}
trainer = run_library_trainer(build_tiny_model(), hooks, steps=7, valid_every=1, patience=2)
assert run_early_stopping(SCORES, 2) == (validation.best["step"], trainer.state.step) == (4, 6)

# %% [markdown]
# The library always returns the best checkpoint, and stops early only if you give `patience`. It
# selects by BLEU, because the validation loss punishes overconfidence and can rise while the
# translations are still improving. Mind that a run which stops early never reaches the end of its
# learning rate decay. And early stopping only selects among the models that training happens to
# pass. The other methods change which models those are.
#
# ## Weight tying
#
# A translation model has three matrices with one row for each token: the source embeddings, the
# target embeddings, and the output projection that turns the decoder's hidden state $s$ into
# logits. With a vocabulary shared by both languages, **weight tying** makes them one matrix $E$, of
# shape $V \times D$:
#
# $$
# \text{embedding}(w) = \sqrt{D} \, E_w \qquad z_w = E_w \cdot s
# $$
#
# $E_w$ is the row of token $w$, and $z_w$ its logit. A rare token now has one vector to learn
# instead of three, and every occurrence on either side trains it. In PyTorch, tying is an
# assignment: three modules hold the same `Parameter`, and its gradient is the sum over its three
# uses.


# %%
def count_parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


model = build_tiny_model(tie_embeddings=False)
untied_count = count_parameters(model)
model.source_embedding.embed_tokens.weight = model.head.weight  # [V, D]
model.target_embedding.embed_tokens.weight = model.head.weight

assert count_parameters(model) == untied_count - 2 * model.head.weight.numel()
assert count_parameters(model) == count_parameters(build_tiny_model(tie_embeddings=True))
print(f"{untied_count:,} parameters without tying, and {count_parameters(model):,} with it")

# %% [markdown]
# ## Weight decay and L2 regularization
#
# To recite one sentence with certainty, a model needs large parameters that matter to that sentence
# alone. So we make size cost something. **Weight decay** shrinks the parameters $\theta$ at every
# update, apart from whatever step $\Delta$ the optimizer takes:
#
# $$
# \theta \leftarrow (1 - \eta\lambda) \, \theta - \eta \, \Delta
# $$
#
# $\eta$ is the learning rate and $\lambda$ is `weight_decay`. With $\eta = 0.01$ and
# $\lambda = 0.2$, a parameter that gets no gradient loses 0.2% an update, and half its size in
# about 350 updates. A rule that many sentences use is renewed by every batch. What serves only one
# sentence fades between its visits.
#
# The older way to the same end is **L2 regularization**, which adds
# $\tfrac{\lambda}{2} \lVert\theta\rVert^2$ to the loss, and so $\lambda\theta$ to the gradient.
# With SGD the two are identical. With Adam they are not, because Adam normalizes the gradient,
# penalty included. Here is one update of two parameters whose loss has no gradient:

# %%
lr, weight_decay = 0.01, 0.2
initial = torch.tensor([[1.0, 100.0]])
decayed, penalized = nn.Parameter(initial.clone()), nn.Parameter(initial.clone())

adamw_settings = TrainingSettings(optimiser="adamw", learning_rate=lr, weight_decay=weight_decay)
(adamw,) = build_optimizers(nn.ParameterList([decayed]), adamw_settings)
decayed.grad = torch.zeros_like(initial)
adamw.step()
assert_close(decayed.data, (1 - lr * weight_decay) * initial)

(weight_decay / 2 * penalized.square().sum()).backward()
torch.optim.Adam([penalized], lr).step()
assert_close(penalized.data, initial - lr)
print(f"weight decay: {decayed.data[0]}\nL2 with Adam: {penalized.data[0]}")

# %% [markdown]
# Weight decay takes the same fraction from both. The penalty takes $\eta$ from each, whatever its
# size and whatever $\lambda$ is. That is why AdamW applies the decay outside the gradient, or
# *decoupled*. The library decays matrices and embeddings, and leaves biases and normalization gains
# alone.
#
# ## Label smoothing
#
# The cross-entropy $-\log p_y$ is least when the reference token $y$ has the probability 1, and a
# softmax reaches that only with an infinite logit. So a sentence that the model already translates
# perfectly goes on asking for larger logits. The demand is also false, since most sentences have
# several good translations.
#
# **Label smoothing** replaces the target. It takes a fraction $\varepsilon$ of the probability,
# `label_smoothing`, and spreads that evenly over all $V$ tokens:
#
# $$
# q_w = (1 - \varepsilon) \, [w = y] + \frac{\varepsilon}{V} \qquad
# L = -\sum_w q_w \log p_w = -(1 - \varepsilon) \log p_y - \frac{\varepsilon}{V} \sum_w \log p_w
# $$
#
# $[w = y]$ is 1 for the reference and 0 otherwise. With five tokens and $\varepsilon = 0.1$, the
# target $(1, 0, 0, 0, 0)$ becomes $(0.92, 0.02, 0.02, 0.02, 0.02)$. The gradient of $L$ with
# respect to the logits is $p - q$, so it vanishes at $p = q$, where the reference's logit leads by
# $\log(0.92 / 0.02) = 3.83$. A model that is more certain than that gets pushed *back*.


# %%
def compute_smoothed_loss(log_probs, labels, label_smoothing):
    """Return the loss of `log_probs` [N, V] on `labels` [N], summed over the N positions."""
    vocab_size = log_probs.size(1)
    one_hot = nn.functional.one_hot(labels, vocab_size)  # [N, V]
    q = (1 - label_smoothing) * one_hot + label_smoothing / vocab_size
    return -(q * log_probs).sum()


model = build_tiny_model(dropout=0.0)
loss = compute_smoothed_loss(compute_log_probs(model, batch), batch.labels, 0.1)
assert_close(loss, CrossEntropy(label_smoothing=0.1)(model, batch))

margins = {}  # the reference's logit minus another token's, after each update
for label_smoothing in (0.0, 0.1):
    logits = torch.zeros(1, 5, requires_grad=True)
    optimizer = torch.optim.SGD([logits], lr=1.0)
    margins[label_smoothing] = []
    for _ in range(300):
        optimizer.zero_grad()
        compute_smoothed_loss(logits.log_softmax(1), torch.tensor([0]), label_smoothing).backward()
        optimizer.step()
        margins[label_smoothing].append((logits[0, 0] - logits[0, 1]).item())

assert math.isclose(margins[0.1][-1], math.log(0.92 / 0.02), rel_tol=1e-3)

# %% tags=["hide-input"]
figure, axes = plots.create_figure(height=2.5, width=6)
for label_smoothing, margin_curve in margins.items():
    axes.plot(margin_curve, label=f"ε = {label_smoothing}")
axes.set(xlabel="updates on one example", ylabel="lead of the reference's logit", xlim=0, ylim=0)
axes.legend(loc="lower right")
chapter.show(
    figure,
    "smoothing",
    "Without label smoothing the logit never stops growing. With it, a learnt example is finished.",
    alt="Two curves: one keeps rising past 7, and the smoothed one levels off at 3.8.",
)

# %% [markdown]
# The library computes the right-hand form of the equation, which never builds $q$, and its $V$
# counts only tokens that occur in the training targets. A smoothed loss cannot reach zero, so do
# not compare it with an unsmoothed one. The losses that we report for finished models are all
# unsmoothed.
#
# ## Dropout
#
# A memorized sentence tends to rest on a precise combination of many units, each correcting the
# others. **Dropout** makes such combinations unreliable. During training it sets each value $x_i$
# of a hidden state to zero with the probability $\rho$, independently, and anew for every batch:
#
# $$
# \tilde x_i = \frac{m_i}{1 - \rho} \, x_i \qquad m_i \sim \text{Bernoulli}(1 - \rho)
# $$
#
# The zeros and ones $m$ are the **dropout mask**. With $\rho = 0.5$ and the mask $(1, 0, 0, 1)$,
# the vector $(2, 4, 6, 8)$ becomes $(4, 0, 0, 16)$. The division keeps each value's expectation at
# $x_i$, so at test time we can use the whole network with no change of scale. No unit can count on
# another being there, and each has to be useful in many contexts. Another view is that every mask
# selects a thinner network, and we train a vast number of these with shared parameters.


# %%
class MinimalDropout(nn.Module):
    def __init__(self, drop_probability):
        super().__init__()
        self.keep_probability = 1 - drop_probability

    def forward(self, x, mask=None):
        if not self.training:
            return x
        if mask is None:
            mask = torch.rand_like(x) < self.keep_probability  # the shape of x; True is kept
        return x * mask / self.keep_probability


torch.manual_seed(chapter.seed)
x = 1 + torch.rand(100, 20, 50)  # [B, T, D]
dropout, library_dropout = MinimalDropout(0.25), Dropout(0.25)
library_output = library_dropout(x)
assert_close(dropout(x, mask=library_output != 0), library_output)  # equal, given the same mask
for output in (dropout(x), library_output):
    assert abs((output == 0).float().mean() - 0.25) < 0.01
    assert abs(output.mean() / x.mean() - 1) < 0.01
assert_close(dropout.eval()(x), library_dropout.eval()(x))

# %% [markdown]
# The last line is the reason for `model.train()` and `model.eval()`. Forget the second, and your
# translations are worse, and different at each call. The library's module differs from ours only in
# drawing its masks faster on a CPU.
#
# In a Transformer, `dropout` acts on the embeddings, and on each sublayer's output before it is
# added to the residual path. There are two more sites: `attention_dropout` on the attention
# weights, and `activation_dropout` inside the feed-forward networks.
#
# The shape of the mask decides what the model must do without. **Word dropout** draws one value for
# each token, a mask of shape `[B, T, 1]`, and so removes whole embeddings. Then no sentence can be
# recognized by its one rare word.

# %%
embedding = TokenEmbedding(len(tokenizer), width=16, dropout=0.0, word_dropout=0.25)
library_output = embedding(batch.source)  # [B, S, D]
token_mask = library_output.any(dim=2, keepdim=True)  # [B, S, 1]
output = MinimalDropout(0.25)(embedding.embed_scaled(batch.source), token_mask)
assert_close(output, library_output)

# %% [markdown]
# ## R-Drop and the KL divergence
#
# Dropout has a flaw. We train thinned networks, and then translate with the whole one, which was
# never trained. That would not matter if all the thinned networks made the same predictions, so
# **R-Drop** asks them to. It runs each batch twice, with different masks, and penalizes the
# difference between the two output distributions. A loss of this kind is called
# **consistency regularization**.

# %% tags=["hide-input"]
chapter.show(
    diagrams.draw_r_drop(),
    "r-drop",
    "R-Drop makes two passes with one set of parameters, and pulls their predictions together.",
    alt="One batch enters the model with two dropout masks. A symmetric KL joins the two outputs.",
)

# %% [markdown]
# The usual measure of how much two distributions differ is the **Kullback-Leibler divergence**, or
# KL divergence:
#
# $$
# \text{KL}(p_1 \| p_2) = \sum_w p_{1,w} \log \frac{p_{1,w}}{p_{2,w}}
# $$
#
# It is the extra cross-entropy that we pay for predicting with $p_2$ when tokens really come from
# $p_1$. It is zero if the two are equal, and positive otherwise. It is not symmetric. For
# $p_1 = (0.9, 0.1)$ and $p_2 = (0.5, 0.5)$ it is $0.9 \log 1.8 + 0.1 \log 0.2 = 0.37$, and in the
# other direction 0.51. Neither pass deserves to be the standard for the other, so R-Drop takes the
# mean of both directions. With $L_1$ and $L_2$ for the two cross-entropies, and $\gamma$ for
# `consistency`:
#
# $$
# L = \frac{L_1 + L_2}{2} + \gamma \, \frac{\text{KL}(p_1 \| p_2) + \text{KL}(p_2 \| p_1)}{2}
# $$


# %%
def compute_kl_divergence(log_p1, log_p2):
    """Return KL(p1 ‖ p2) for log-probabilities [N, V], summed over the N positions."""
    return (log_p1.exp() * (log_p1 - log_p2)).sum()


def compute_r_drop_loss(model, batch, label_smoothing, consistency):
    log_p1 = compute_log_probs(model, batch)  # [N, V]
    log_p2 = compute_log_probs(model, batch)  # the same parameters, with new dropout masks
    loss1 = compute_smoothed_loss(log_p1, batch.labels, label_smoothing)
    loss2 = compute_smoothed_loss(log_p2, batch.labels, label_smoothing)
    divergence = compute_kl_divergence(log_p1, log_p2) + compute_kl_divergence(log_p2, log_p1)
    return (loss1 + loss2) / 2 + consistency * divergence / 2


model = build_tiny_model(dropout=0.3)
library_criterion = DistillationLoss(CrossEntropy(0.1), consistency_weight=0.5)
torch.manual_seed(chapter.seed)  # both sides must draw the same masks
loss = compute_r_drop_loss(model, batch, label_smoothing=0.1, consistency=0.5)
torch.manual_seed(chapter.seed)
assert_close(loss, library_criterion(model, batch))

# %% [markdown]
# Gradients flow through both passes, so an update takes twice as long. *Fraternal dropout* is the
# same idea with the squared difference of the logits, and `consistency_of="logits"` selects it.
#
# ## Experiment: one regularizer at a time
#
# Every regularizer slows learning, and pays only in a run that is long enough to overfit badly. A
# toy run of 200 updates is not, so the comparisons in the next three sections run only at the
# `laptop` and `full` scales, and we read their records. The model trains on 2,000 pairs of
# Multi30k. Every run has 1,200 updates, and keeps the regularizers of the run before it: tying,
# label smoothing of 0.1, weight decay of 0.2, dropout of 0.15, word dropout of 0.1, and R-Drop with
# $\gamma = 0.5$.
#
# **Predict before you read on.** Which will do most for BLEU? Will that also do most for the
# validation loss?

# %% tags=["hide-input"]
REGULARIZERS = {
    "no remedy": {},
    "+ tying": {"tie_embeddings": True},
    "+ label smoothing": {"label_smoothing": 0.1},
    "+ weight decay": {"weight_decay": 0.2},
    "+ dropout": {"dropout": 0.15},
    "+ word dropout": {"word_dropout": 0.1},
    "+ R-Drop": {"consistency": 0.5},
}
if chapter.scale != "toy":
    runs, cumulative_settings = {}, {}
    for label, regularizer in REGULARIZERS.items():
        cumulative_settings |= regularizer
        runs[label] = train_run(**cumulative_settings)
    losses = seen_and_unseen(runs, corpus)
    chapter.show_scores(chapter.evaluate("remedies", runs, corpus, "valid", **losses), *losses)

figure, axes = plots.create_figure(height=2.8)
plots.plot_intervals(axes, chapter.recorded_rows("remedies"))
axes.set(xlabel="validation BLEU, with its 95% confidence interval")
chapter.show(
    figure,
    "remedies",
    "Recorded. Each row adds one regularizer to the row above it, and dropout gains most.",
    alt="BLEU of seven runs: between 13 and 16 for the first four, and about 21 with dropout.",
)
chapter.show_recorded_scores("remedies", "train_loss", "valid_loss", "seconds")

# %% [markdown]
# Read the two loss columns first. The training loss rises down the table, while the validation loss
# falls from 7.4 to 2.8. That exchange is what regularization means.
#
# Label smoothing does most for the loss, and dropout by far the most for BLEU. The two measures
# differ because the loss punishes a confident mistake, and BLEU only a mistake. Each row is one
# seed, and the confidence intervals do not allow for that. Three seeds of a similar model in
# chapter 9 have a standard deviation of half a BLEU point, so two rows can differ by about 1.4 for
# no other reason. The BLEU gains of label smoothing and weight decay are of about that size. Word
# dropout and R-Drop add nothing that we can measure, and R-Drop doubles the time.
#
# Tying cost 2 BLEU. It halves the number of parameters, but the training loss shows that the model
# memorizes just as well with the rest. Perhaps one vector of width 64 is too narrow for three
# purposes. We did not test that, nor whether tying helps once dropout is on.
#
# Here is what the first and the last model made of two sentences that we wrote. They mean *Two old
# men are playing chess in the park* and *A girl feeds a white horse by the lake*.

# %% tags=["hide-input"]
if chapter.scale != "toy":
    SENTENCES = [
        "Zwei alte Männer spielen im Park Schach.",
        "Ein Mädchen füttert am See ein weißes Pferd.",
    ]
    first, last = (runs[label].translator() for label in ("no remedy", "+ R-Drop"))
    chapter.record_samples(
        [{"German": line, "no remedy": first(line), "all": last(line)} for line in SENTENCES]
    )
table(chapter.recorded()["samples"], "Recorded, from 2,000 pairs of Multi30k.")

# %% [markdown]
# The regularized model invents fewer words, and finds the white horse. But no regularizer can teach
# it words that 2,000 captions hardly contain.
#
# ## Underfitting: how much of each?
#
# Regularizers overlap, so the right strength of one depends on the others. A **grid search** trains
# one model for every combination of a few values. This one varies dropout and weight decay, with
# tying and label smoothing on.

# %% tags=["hide-input"]
BASE = REGULARIZERS["+ tying"] | REGULARIZERS["+ label smoothing"]
if chapter.scale != "toy":
    dropouts, decays = chapter.choose(
        toy=None,
        laptop=([0.0, 0.15, 0.3], [0.0, 0.2, 1.0]),
        full=([0.15, 0.3, 0.4], [0.0, 0.01, 0.2]),
    )
    for probability in dropouts:
        grid_runs = [train_run(**BASE, dropout=probability, weight_decay=decay) for decay in decays]
        scores = [run.record["result"]["bleu"] for run in grid_runs]
        chapter.record(
            str(probability), corpus, "valid", experiment="grid", decays=decays, greedy_bleu=scores
        )
        note(f"Computed here: dropout {probability}, decays {decays}, BLEU {np.round(scores, 1)}.")

rows = chapter.recorded_rows("grid")
scores = np.array([row["greedy_bleu"] for row in rows.values()])
figure, axes = plots.create_figure(height=2.6, width=4.5)
axes.imshow(scores, cmap="Blues", aspect="auto", vmax=2 * scores.max() - scores.min())
for (row_index, column_index), score in np.ndenumerate(scores):
    axes.text(column_index, row_index, f"{score:.1f}", ha="center", va="center")
axes.set_xticks(range(scores.shape[1]), next(iter(rows.values()))["decays"])
axes.set_yticks(range(len(rows)), rows)
axes.set(xlabel="weight decay", ylabel="dropout")
chapter.show(
    figure,
    "grid",
    "Recorded validation BLEU, with greedy search. The best model has a moderate amount of each.",
    alt="A three by three grid of BLEU, highest in the centre and lowest at two opposite corners.",
)

# %% [markdown]
# Either regularizer can do most of the work alone. Strong weight decay is worth six points without
# dropout, and nothing with it. The centre leads by only 0.9, which another seed could undo. The
# most of both is nearly as bad as neither. That is **underfitting**: the model is so constrained
# that, in the updates it has, it does not learn even the general rules. So tune regularizers
# together, and on validation data. And read the previous table with care, since a method that is
# added late finds less left to do.
#
# ## Look inside: calibration
#
# A model is **calibrated** if, of the predictions to which it gives 70%, seven in ten are right. To
# measure this, we give it each validation sentence up to some position, and take its most probable
# next token. That token's probability is the model's confidence. We sort the $N$ predictions into
# ten bins by confidence. If bin $b$ holds $N_b$ of them, the **expected calibration error** is
#
# $$
# \text{ECE} = \sum_b \frac{N_b}{N} \, \big| \text{accuracy}_b - \text{confidence}_b \big|
# $$
#
# where both terms are means over the bin. If half the predictions have the confidence 0.95 and the
# accuracy 0.65, and the other half are calibrated, the error is 0.15.


# %%
@torch.no_grad()
def compute_calibration(translator, batch):
    """Return the mean confidence and the accuracy of each bin that is not empty, and the ECE."""
    batch = batch.to(translator.device)
    max_log_probs, predictions = compute_log_probs(translator.model, batch).max(dim=1)  # [N]
    confidences, is_correct = max_log_probs.exp(), (predictions == batch.labels).float()
    bin_indices = (10 * confidences).long().clamp(max=9)
    bin_confidences, bin_accuracies, error = [], [], 0.0
    for bin_index in bin_indices.unique():
        in_bin = bin_indices == bin_index
        bin_confidences.append(confidences[in_bin].mean().item())
        bin_accuracies.append(is_correct[in_bin].mean().item())
        error += in_bin.float().mean().item() * abs(bin_accuracies[-1] - bin_confidences[-1])
    return bin_confidences, bin_accuracies, error


valid_batch = build_batch(encode_pairs(corpus.valid[:500]))
confidences, accuracies, error = compute_calibration(snapshots[-1], valid_batch)
print(f"our overfitted model: ECE {error:.2f}")
print(f"its top bin: confidence {confidences[-1]:.2f}, accuracy {accuracies[-1]:.2f}")
assert confidences[-1] > accuracies[-1]

# %% tags=["hide-input"]
if chapter.scale != "toy":
    COMPARED = {"plain": "+ tying", "smoothed": "+ label smoothing", "all remedies": "+ R-Drop"}
    for label, run_name in COMPARED.items():  # all runs on this corpus have one tokenizer
        confidences, accuracies, error = compute_calibration(
            runs[run_name].translator(), valid_batch
        )
        columns = {"claimed": confidences, "found": accuracies, "error": error}
        chapter.record(label, corpus, "valid", experiment="calibration", **columns)

LEGEND = {
    "plain": "tying only",
    "smoothed": "+ label smoothing",
    "all remedies": "all regularizers",
}
figure, axes = plots.create_figure(height=3.3, width=6.5)
axes.plot([0, 1], [0, 1], ":", color=plots.GREY)
for system, row in chapter.recorded_rows("calibration").items():
    label = f"{LEGEND[system]}: ECE {row['error']:.2f}"
    axes.plot(row["claimed"], row["found"], "o-", markersize=3, label=label)
axes.set(xlabel="confidence", ylabel="accuracy")
figure.legend(loc="outside right center")
chapter.show(
    figure,
    "calibration",
    "Recorded on Multi30k. Below the dotted line a model is overconfident.",
    alt="Accuracy against confidence. Each added regularizer brings the curve nearer the diagonal.",
)

# %% [markdown]
# The plot is called a **reliability diagram**. The overfitted model of Multi30k is useless as a
# judge of itself: when it is 85% sure, it is right about one time in five. Label smoothing removes
# most of the error, and with all regularizers the curve lies close to the diagonal. But these
# methods know nothing about calibration. They lower confidence everywhere, and together they
# overshoot: the last curve lies a little *above* the line. All this matters to beam search, which
# compares hypotheses by their probabilities.
#
# ## Checkpoint averaging
#
# One more remedy needs no change to training. [Chapter 7](07_optimisation.py) showed that at a
# constant learning rate the parameters keep moving around the floor of a valley. If so, a point
# *between* two checkpoints should be lower than either, because their noise partly cancels. We walk
# along the straight line
#
# $$
# \theta(t) = (1 - t) \, \theta_a + t \, \theta_b \qquad 0 \le t \le 1
# $$
#
# and measure the validation loss. First $\theta_a$ and $\theta_b$ are two late checkpoints of one
# run. Then they are the last checkpoints of two runs that differ only in their seed.
#
# **Predict before you read on.** Both runs learnt the same task from the same text. What lies
# half-way between them?


# %%
def compute_losses_along_line(path_a, path_b, fractions):
    """Return the validation loss at each of `fractions` of the way from one model to another."""
    state_a, state_b = (ModelBundle.load(path).model.state_dict() for path in (path_a, path_b))
    bundle, losses = ModelBundle.load(path_b), []
    for t in fractions:
        bundle.model.load_state_dict({key: state_a[key].lerp(state_b[key], t) for key in state_a})
        losses.append(mean_loss(Translator.from_bundle(bundle), corpus.valid[:1000]))
    return losses


CONSTANT_LR = BASE | {"dropout": 0.15, "weight_decay": 0.2, "schedule": "constant", "keep": 5}
last_five = checkpoints(train_run(validation_count=20, **CONSTANT_LR).directory, last=5)
(other_run,) = checkpoints(train_run(seed=chapter.seed + 1, **CONSTANT_LR).directory, last=1)
fractions = np.linspace(0, 1, 9).tolist()
within = compute_losses_along_line(last_five[-1], last_five[0], fractions)
across = compute_losses_along_line(last_five[-1], other_run, fractions)

assert within[4] < (within[0] + within[-1]) / 2
assert across[4] > max(across[0], across[-1])

# %% tags=["hide-input"]
rows = {
    label: chapter.record(label, corpus, "valid", experiment="line", t=fractions, losses=losses)
    for label, losses in (("within a run", within), ("across runs", across))
}
figure, panels = plots.create_figure(2, height=2.8)
for axes, label in zip(panels, rows, strict=True):
    axes.axhline(0, color=plots.GREY, linestyle=":")
    for title, panel_rows in pair_with_record("line", rows).items():
        losses = panel_rows[label]["losses"]
        axes.plot(fractions, losses - np.linspace(losses[0], losses[-1], len(losses)), label=title)
    axes.set(title=label, xlabel="t", ylabel="loss above the chord")
figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
chapter.show(
    figure,
    "line",
    "Validation loss, minus a straight line between its two ends. It dips within a run and peaks "
    "across runs. The scales differ.",
    alt="Two panels: a shallow dip between checkpoints of one run, and a high peak between runs.",
)

# %% [markdown]
# Within a run the loss dips, so the middle is better than the mean of the ends. Between runs it
# crosses a ridge. The hidden units of a network can be put in any order without changing what it
# computes, and each seed arrives at another order. Unit 7 of one run may detect plurals while unit
# 7 of the other detects verbs, and their mean detects neither.
#
# Hence **checkpoint averaging**, which takes the mean of $k$ checkpoints of *one* run. The result
# is an ordinary model, and costs nothing extra when translating:
#
# $$
# \bar\theta = \frac{1}{k} \sum_{i=1}^{k} \theta_i
# $$


# %%
def average_parameters(state_dicts):
    return {
        key: torch.stack([state_dict[key] for state_dict in state_dicts]).mean(dim=0)
        for key in state_dicts[0]
    }


averaged = average_parameters([ModelBundle.load(path).model.state_dict() for path in last_five])
assert_close(averaged, dict(average_models(last_five).model.state_dict()))

# %% [markdown]
# To combine different runs we need an **ensemble**, which keeps each model whole and averages their
# *probabilities* at every decoding step. [Chapter 15](15_fine_tuning_and_ensembles.py) is about
# those. Here are all the options, in the recorded run:

# %% tags=["hide-input"]
if chapter.scale != "toy":
    combined = {
        "the last checkpoint": Translator.load(last_five[-1]),
        "mean of the last five": Translator.from_bundle(average_models(last_five)),
        "mean of two runs": Translator.from_bundle(average_models([last_five[-1], other_run])),
        "ensemble of two runs": Translator.load([last_five[-1], other_run]),
    }
    chapter.show_scores(chapter.evaluate("combined", combined, corpus, "valid"))
chapter.show_recorded_scores("combined")

# %% [markdown]
# The mean of five checkpoints gains over two points, more than the ensemble of two runs. The mean
# of two runs cannot translate at all. For that reason `nmt average` refuses models from unrelated
# runs, which it recognizes by the low correlation of their parameters.
#
# But look back at the row `+ dropout`. It has the same regularizers and a learning rate that decays
# to zero, and at 20.7 it has most of the gain already. Averaging and decay are two remedies for the
# same noise, so average when your schedule ends at a high learning rate. An average can also be
# worse than its newest member, if the model was still improving fast. A run with `--average`
# therefore validates the average, and keeps the best single checkpoint if that scores higher.
#
# ## The exponential moving average
#
# We can average without storing checkpoints. The **exponential moving average** (EMA) is a second
# copy $\theta'$ of the parameters. It starts equal to $\theta$, and after every update moves a
# little towards it:
#
# $$
# \theta' \leftarrow d \, \theta' + (1 - d) \, \theta
# $$
#
# $d$ is `ema_decay`. The parameters of $n$ updates ago have the weight $(1 - d) \, d^n$, so
# $\theta'$ is a mean over roughly the last $1 / (1 - d)$ updates: a hundred for $d = 0.99$. It is
# the formula of Adam's first moment, applied to parameters instead of gradients. Training never
# uses $\theta'$. We write it as a hook, an object that the library's trainer calls after each
# update.


# %%
class MinimalEMA(Hook):
    def __init__(self, model, decay):
        self.decay = decay
        self.averages = copy.deepcopy(model.state_dict())  # a state_dict alone shares its tensors

    def on_step_end(self, trainer):
        for key, value in trainer.model.state_dict().items():
            self.averages[key] = self.decay * self.averages[key] + (1 - self.decay) * value


model = build_tiny_model()
hooks = {"minimal": MinimalEMA(model, decay=0.9), "library": EMAHook(model, decay=0.9)}
run_library_trainer(model, hooks, steps=10, warmup=1)
assert_close(dict(hooks["minimal"].averages), hooks["library"].weights)

# %% [markdown]
# Choose $d$ to fit the run: if $1 / (1 - d)$ is longer than the run, the average is still mostly
# the untrained model. The library's default is about a twentieth of the run.
# [Chapter 9](09_distillation.py) puts this average to work as a teacher.
#
# ## Scale up
#
# ```bash
# python chapters/08_regularisation.py --scale laptop
# python chapters/08_regularisation.py --scale full --dry-run
# nmt train --data multi30k --minutes 5 --schedule inverse-sqrt --keep 5 --out my-model
# nmt average my-model --last 5 --out my-mean
# ```
#
# The second line prints the plan and the cost for a GPU, which we have not run. Other toolkits have
# most of these methods too:
#
# | Here | PyTorch | transformers | fairseq |
# |---|---|---|---|
# | `patience` | | `EarlyStoppingCallback` | `--patience` |
# | `tie_embeddings` | | `tie_word_embeddings` | `--share-all-embeddings` |
# | `weight_decay` | `optim.AdamW` | `weight_decay` | `--weight-decay` |
# | `label_smoothing` | `CrossEntropyLoss` | `label_smoothing_factor` | `--label-smoothing` |
# | `dropout` | `nn.Dropout` | `dropout` | `--dropout` |
# | `nmt average` | `optim.swa_utils.AveragedModel` | | `scripts/average_checkpoints.py` |
#
# ## Limits
#
# Every recorded row is one seed, scored on the validation set, and each regularizer's gain depends
# on those that came before it. Word dropout and R-Drop were tried at one strength only. A model
# that sees its corpus once or twice can hardly overfit, and there these methods only slow it down,
# which is why the library's presets raise dropout with the number of epochs. And no regularizer
# stands in for data: chapter 3's model trained on the whole of Multi30k, and scores 38 BLEU where
# the best of these scores under 22.
#
# ## Summary
#
# - Overfitting is a gap between the loss on seen and on unseen text. Regularization gives up
#   training loss to narrow it.
# - Early stopping selects a checkpoint. Weight tying, weight decay, label smoothing and dropout
#   change what is learnt.
# - Dropout was the strongest here. The methods overlap, and too much of them underfits.
# - R-Drop asks two dropout passes to agree, and pays for both.
# - An overfitted model is overconfident. Label smoothing lowers its confidence, right or wrong.
# - Average parameters within a run. Across runs, average probabilities.
#
# ## Exercises
#
# 1. **Pencil.** With $\varepsilon = 0.1$ and 1,000 tokens, what is the lowest smoothed loss that a
#    model can reach? By how much does the reference's logit then lead the others?
# 2. **Temperature scaling.** Divide the logits of the overfitted model by a constant, the
#    temperature. Which value gives the best validation loss? Does greedy search change?
# 3. **The same function.** Shuffle the inner units of each feed-forward network, so that the model
#    computes just what it did. What is the loss half-way between it and the original?
# 4. **Open.** Could you undo such a shuffle, and average two runs after all?
#
# Worked answers are in the [solutions](solutions/08_regularisation.py).
#
# ## Reading
#
# - Srivastava et al. (2014), [*Dropout*](https://jmlr.org/papers/v15/srivastava14a.html). The
#   method, and its reading as an ensemble of thinned networks.
# - Liang et al. (2021), [*R-Drop: Regularized Dropout for Neural
#   Networks*](https://arxiv.org/abs/2106.14448). Its weight α is twice our `consistency`.
# - Sennrich and Zhang (2019), [*Revisiting Low-Resource Neural Machine Translation: A Case
#   Study*](https://arxiv.org/abs/1905.11901). How much such settings matter on a small corpus.
# - Müller, Kornblith and Hinton (2019), [*When Does Label Smoothing
#   Help?*](https://arxiv.org/abs/1906.02629) Its effect on calibration and on distillation.
# - Izmailov et al. (2018), [*Averaging Weights Leads to Wider Optima and Better
#   Generalization*](https://arxiv.org/abs/1803.05407). Why the mean of a run's checkpoints is a
#   good model.
# - Ainsworth, Hayase and Srinivasa (2023), [*Git Re-Basin*](https://arxiv.org/abs/2209.04836).
#   Reordering the units of one run to match another's, as in exercise 4.

# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Beyond one softmax
#
# **After AWD-LSTM, each paper gained a point or three of perplexity. What did they change, and
# which gains can we trust?**
#
# The gains came from four places: a richer output layer, still more regularizers, a longer context,
# and learning from the test text while it is scored. We build them, give the baseline the same
# tuning as the newcomers, and then see what a translation model can use. By the end of this chapter
# you will be able to:
#
# - show, by a matrix rank, what one softmax cannot express;
# - build a mixture of softmaxes, and Transformer-XL's attention;
# - build a neural cache and dynamic evaluation, and say why neither is cheating;
# - recognize a comparison that an untuned baseline, or an untuned newcomer, has decided.
#
# You need chapters 5 and 11. The toy run takes under half a minute, and the `laptop` run ten
# minutes, once chapter 11 has trained its best model.

# %%
SCALE = "toy"  # or "laptop" or "full"; a script takes --scale

import copy
import math
from dataclasses import replace
from statistics import mean, stdev

import torch
from torch import nn
from torch.linalg import matrix_rank

from nmt_core import WordFolder, perplexity
from nmt_core.course import Chapter, diagrams, plots, table
from nmt_core.course.language_models import LONG_RUN_SETTINGS, estimate_paper_cost
from nmt_core.data.vocabulary import tokenize_words
from nmt_core.inference.lm_evaluation import compute_log_probs
from nmt_core.inference.perplexity import compute_ensemble_perplexity
from nmt_core.layers.lm_layers import XLAttention
from nmt_core.layers.mixture_of_softmaxes import build_head, compute_balance_loss
from nmt_core.layers.positions import compute_sinusoids
from nmt_core.models.word_model import WordLanguageModel
from nmt_core.settings.models import HeadSettings
from nmt_core.settings.word_lm import EvaluationSettings, WordLMSettings

chapter = Chapter("12_beyond_one_softmax", SCALE)

# %% tags=["hide-input"]
PAPERS = {name: {"preset": name} for name in ("awd-lstm", "mos", "doc")}
if chapter.scale == "full":
    print(estimate_paper_cost(PAPERS))
    print("The comparison under equal tuning trains 30 more of a middling size.")
VALIDATE_ONCE = {"valid_every": 10**6}
LAPTOP_SETTINGS = {"width": 48, "epochs": 6, "columns": 16, "window": 24, "softmax_sample": 1024}
best_settings, small_settings, line_counts, dropout_grid = chapter.choose(
    toy=({}, {}, (None, None), []),
    laptop=(LONG_RUN_SETTINGS, VALIDATE_ONCE | LAPTOP_SETTINGS, (1400, 400), [0.2, 0.4, 0.6]),
    full=(PAPERS["awd-lstm"], {"width": 384, "epochs": 30}, (None, None), [0.3, 0.45, 0.6]),
)
toy_text = chapter.texts("toy")
text = toy_text if chapter.scale == "toy" else chapter.texts("ptb")
subset = text.cut(*line_counts)
METHODS = {
    "softmax": {},
    "sigsoftmax": {"sigsoftmax": True},
    "MoS": {"components": 3},
    "DOC": {"components": 2, "lower_components": 1, "balance": 0.01},
    "fraternal": {"fraternal": 0.1},
    "FRAGE": {"frage": 0.1},
}
seeds = chapter.list_seeds(3)


def train_method(method, dropout, seed):
    dropouts = {"input_dropout": dropout, "output_dropout": dropout}
    return chapter.train_lm(subset, **small_settings | METHODS[method] | dropouts, seed=seed)


# %% [markdown]
# ## The softmax bottleneck
#
# Every model so far ends in the same way. A hidden state $h$ of width $D$ is multiplied by the
# output embedding $W$, of shape [V, D], and the logits go through a softmax:
#
# $$
# \log p(w \mid h) = W_w \cdot h + b_w - \log Z(h), \qquad Z(h) = \sum_v \exp(W_v \cdot h + b_v)
# $$
#
# Can that express any distribution that we like? Take the smallest case: $D = 1$, no bias, and
# three words, *river*, *the* and *money*, with the embeddings $-1$, $0$ and $+1$. Their
# probabilities are proportional to $(e^{-h}, 1, e^{h})$. With $h = -\ln 4$ the model expects
# *river*, and gives $(16, 4, 1)/21$. With $h = \ln 4$ it expects *money*, and gives
# $(1, 4, 16)/21$.
#
# Now let the context be ambiguous, so that *river* and *money* are both likely and *the* is not. No
# $h$ will do. The compromise $h = 0$ makes all three equal, and for every $h$ the probability of
# *the* lies between the other two. The fault is not in the network that computes $h$. The
# distribution is simply not among those that this output layer can produce.
#
# To see the general case, collect the log-probabilities of $N$ contexts in a matrix $A$, with a row
# for each context and a column for each word. Stack their hidden states in $H$, of shape [N, D].
# Then
#
# $$
# A = H W^\top + \mathbf{1} b^\top - (\log Z) \, \mathbf{1}^\top
# $$
#
# The **rank** of a matrix is the number of its linearly independent rows. The first term has a rank
# of at most $D$, and each of the others adds at most 1, so
#
# $$
# \text{rank}(A) \le D + 2
# $$
#
# However deep the network, every row is a linear combination of the same $D + 2$ patterns. Yang et
# al. (2018) called this the **softmax bottleneck**, and conjectured that the true matrix of a
# language has a rank near $V$. AWD-LSTM has $D = 400$ and $V = 10{,}000$. Widening $D$ to match
# would cost a hundred million parameters in $W$ alone.
#
# ## Mixture of softmaxes
#
# Go back to the three words, and average the two *distributions* instead of the two hidden states.
# That gives $(17, 8, 17)/42$: both *river* and *money* are likely, and *the* is not.
#
# A **mixture of softmaxes** (MoS) does this with $K$ components. From $h$ it computes $K$ latent
# vectors $c_k$, and the **mixture weights** $\pi$, which sum to 1. All components share $W$ and
# $b$:
#
# $$
# c_k = \tanh(W_k h + b_k), \qquad \pi = \text{softmax}(W_\pi h), \qquad
# p(w \mid h) = \sum_{k=1}^{K} \pi_k \, \text{softmax}(W c_k + b)_w
# $$
#
# Think of each component as one hypothesis about what is going on, and of $\pi_k$ as its
# probability. The log-probability is now the logarithm of a sum of exponentials. That is a
# nonlinear function applied *after* the product with $W$, so the bound on the rank no longer holds.

# %% tags=["hide-input"]
chapter.show(
    diagrams.draw_mixture_of_softmaxes(),
    "mos",
    "A mixture of softmaxes averages K distributions, with weights that depend on the context.",
    alt="The last layer's output feeds three latent vectors, each with a softmax, and the mixture "
    "weights. The three distributions are summed with those weights.",
)

# %% [markdown]
# ### Direct output connection
#
# In MoS every component comes from the last layer. The **direct output connection** (DOC) of Takase
# et al. (2018) computes some of them from the layer below, whose output is $h'$:
#
# $$
# c_k = \tanh(W_k h' + b_k) \quad \text{for the lower components}
# $$
#
# The mixture weights still come from $h$. The lower layer gets a short path to the loss, and so a
# stronger gradient. Their model of the Penn Treebank has three layers, with 15 components from the
# third and 5 from the second.

# %% tags=["hide-input"]
chapter.show(
    diagrams.draw_direct_output_connection(),
    "doc",
    "DOC takes some components from the penultimate layer.",
    alt="As for the mixture of softmaxes, but the third latent vector is computed from the "
    "penultimate layer's output.",
)

# %% [markdown]
# A mixture can collapse. A component with a small weight gets a small gradient, stays bad, and so
# keeps its small weight. DOC therefore adds a **load-balancing loss**. It sums each component's
# weight over the tokens $t$ of a batch, and penalizes uneven totals:
#
# $$
# B_k = \sum_t \pi_{t,k},
# \qquad \mathcal{L}_{\text{balance}} = \Big( \frac{\text{std}(B)}{\text{mean}(B)} \Big)^2
# $$
#
# It is 0 when all components are used equally, and $K - 1$ when one takes everything. Any single
# token is still free to choose one component.
#
# ### Sigsoftmax
#
# A mixture is not the only nonlinearity after $W$ that lifts the bound. **Sigsoftmax** (Kanai et
# al. 2018) adds no parameters at all. It multiplies the exponential of each logit $z_w$ by its
# sigmoid:
#
# $$
# p(w \mid h) = \frac{e^{z_w} \, \sigma(z_w)}{\sum_v e^{z_v} \, \sigma(z_v)} =
# \text{softmax} \big( z + \log \sigma(z) \big)_w
# $$
#
# ### Build it: MoS and DOC
#
# One linear layer computes all $K$ latent vectors, and a reshape separates them. We mix in log
# space, with `logsumexp`, because the probabilities of rare words could underflow. The argument
# `mix_early` is for a control that we need shortly.


# %%
class MinimalMixture(nn.Module):
    """MoS with `top_count` components, or DOC if `lower_count` is not 0."""

    def __init__(self, vocab_size, width, input_size, top_count, lower_count=0):
        super().__init__()
        self.weight = nn.Parameter(0.5 * torch.randn(vocab_size, width))  # W
        self.bias = nn.Parameter(torch.zeros(vocab_size))  # b
        self.prior = nn.Linear(input_size, top_count + lower_count, bias=False)  # W_π
        self.latent_proj = nn.Linear(input_size, top_count * width)  # every W_k and b_k
        if lower_count:
            self.lower_latent_proj = nn.Linear(input_size, lower_count * width)

    def forward(self, h, lower_h=None, mix_early=False):
        """Return the log-probabilities [N, V] for `h` and `lower_h`, each [N, input_size]."""
        c = self.latent_proj(h)
        if lower_h is not None:
            c = torch.cat([c, self.lower_latent_proj(lower_h)], dim=1)
        c = c.tanh().view(len(h), -1, self.weight.size(1))  # [N, K, D]
        log_pi = self.prior(h).log_softmax(dim=1)[:, :, None]  # [N, K, 1]
        logits = c @ self.weight.T + self.bias  # [N, K, V]
        if mix_early:
            return (log_pi.exp() * logits).sum(dim=1).log_softmax(dim=1)
        return (log_pi + logits.log_softmax(dim=2)).logsumexp(dim=1)


torch.manual_seed(chapter.seed)
h, lower_h = torch.randn(2, 200, 4, dtype=torch.float64)  # N = 200, D = 4
heads = {}
for name, settings in {
    "softmax": HeadSettings(),
    "sigsoftmax": HeadSettings(sigsoftmax=True),
    "MoS": HeadSettings(components=3),
    "DOC": HeadSettings(components=2, lower_components=1),
}.items():
    heads[name] = build_head(settings, 50, 4, learned_bias=True, normalize=False).double()  # V = 50
    nn.init.normal_(heads[name].weight)
    nn.init.normal_(heads[name].bias)

mos = MinimalMixture(50, 4, 4, top_count=3).double()
mos.load_state_dict(heads["MoS"].state_dict())
torch.testing.assert_close(mos(h), heads["MoS"](h))

doc = MinimalMixture(50, 4, 4, top_count=2, lower_count=1).double()
doc.load_state_dict(heads["DOC"].state_dict())
torch.testing.assert_close(doc(h, lower_h), heads["DOC"](torch.cat([h, lower_h], dim=1)))

z = h @ heads["sigsoftmax"].weight.T + heads["sigsoftmax"].bias
torch.testing.assert_close((z + z.sigmoid().log()).log_softmax(dim=1), heads["sigsoftmax"](h))
assert compute_balance_loss(torch.tensor([[1.0, 0, 0], [1.0, 0, 0]])).round() == 2  # K - 1

# %% [markdown]
# The library's [`MixtureOfSoftmaxes`](../nmt_core/layers/mixture_of_softmaxes.py) adds
# **component dropout**, which is dropout on the $c_k$, and an optional LayerNorm on them. It also
# computes the loss a few positions at a time, since the logits are $K$ times as large as before.
# That is the price of MoS: the costliest layer of the model runs $K$ times. In the authors' code,
# $K$ is `n_experts`.
#
# Now we measure the ranks. We use float64 throughout, because rounding errors alone would fill up
# the rank.

# %%
ranks = {name: int(matrix_rank(heads[name](h))) for name in ("softmax", "sigsoftmax")}
ranks["MoS"] = int(matrix_rank(mos(h)))
ranks["DOC"] = int(matrix_rank(doc(h, lower_h)))
ranks["mixed early"] = int(matrix_rank(mos(h, mix_early=True)))
table([ranks], "Computed here: the rank of 200 × 50 log-probabilities, with D = 4.")
assert ranks["softmax"] == ranks["mixed early"] == 4 + 2
assert ranks["sigsoftmax"] == ranks["MoS"] == ranks["DOC"] == 50

# %% [markdown]
# One softmax stops at exactly $D + 2$, and the other three reach $V$. Mixing the logits *before*
# the softmax, which Yang et al. call a mixture of contexts, has every parameter of MoS and none of
# its rank.
#
# ## Experiment: when the rank is the limit
#
# That makes it the right control. We invent a language of 60 contexts and 60 words, in which each
# context allows a few random words. Each context gets its own free hidden state, so neither the
# network below nor a lack of data can be at fault. Only $D = 4$ is small. We train the same module
# twice, mixing early and mixing late, and measure the KL divergence from the true distributions,
# which is 0 for a perfect fit.
#
# **Predict before you read on.** The two have the same parameters and the same initialization. Will
# enough training bring them level?


# %%
def fit_distributions(true_log_probs, mix_early, step_count=600):
    """Fit a mixture to `true_log_probs` [N, V], and return the KL divergence at each step."""
    torch.manual_seed(chapter.seed)
    context_count, vocab_size = true_log_probs.shape
    hidden_states = nn.Parameter(torch.randn(context_count, 32))
    head = MinimalMixture(vocab_size, width=4, input_size=32, top_count=4)
    optimizer = torch.optim.Adam([hidden_states, *head.parameters()], lr=0.02)
    divergences = []
    for _ in range(step_count):
        log_probs = head(hidden_states, mix_early=mix_early)
        loss = (true_log_probs.exp() * (true_log_probs - log_probs)).sum(dim=1).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        divergences.append(loss.item())
    return divergences


true_log_probs = (3 * torch.randn(60, 60)).log_softmax(dim=1)
early_curve = fit_distributions(true_log_probs, mix_early=True)
late_curve = fit_distributions(true_log_probs, mix_early=False)
assert late_curve[-1] < 0.7 * early_curve[-1]

# %% tags=["hide-input"]
figure, axes = plots.create_figure(height=2.8)
axes.plot(early_curve, label="mixed early: one softmax")
axes.plot(late_curve, label="mixed late: MoS")
axes.set(xlabel="update", ylabel="KL divergence (nats)", ylim=(0, None))
axes.legend()
chapter.show(
    figure,
    "fit",
    "Computed here. With the same parameters, one softmax levels off far above the mixture.",
    alt="Two falling curves of KL divergence over 600 updates. The mixture's ends much lower.",
)

# %% [markdown]
# The single softmax levels off at a floor that the mixture passes. But we built this language to
# have a high rank. What about models of real text? The **singular values** of a matrix say how much
# each independent pattern contributes, and the rank counts those that are not zero. Here they are
# for four small LSTMs, trained on part of the Penn Treebank with $D = 48$.


# %% tags=["hide-input"]
@torch.no_grad()
def compute_spectrum(run):
    """Return the rank and relative singular values of 400 rows of log-probabilities, in float64."""
    bundle = WordFolder.load(run.directory)
    model = bundle.model.double()
    token_ids = bundle.vocabulary.encode(tokenize_words(subset.valid))[:400]
    log_probs = model.head(model(torch.from_numpy(token_ids).long()[None]).hidden[0])
    values = torch.linalg.svdvals(log_probs)
    return {"rank": int(matrix_rank(log_probs)), "values": (values / values[0])[:150].tolist()}


if chapter.scale != "toy":
    for name in heads:
        spectrum = compute_spectrum(train_method(name, dropout_grid[0], seeds[0]))
        chapter.record(name, subset, "valid", experiment="rank", **spectrum)

figure, axes = plots.create_figure(height=2.9)
for name, row in chapter.recorded_rows("rank").items():
    axes.plot(row["values"], label=f"{name}, rank {row['rank']}")
axes.set(xlabel="index of the singular value", ylabel="size, relative to the first")
plots.set_log_ticks(axes, [1e-16, 1e-12, 1e-8, 1e-4, 1], "y")
axes.legend(loc="center right")
chapter.show(
    figure,
    "rank",
    "Recorded. Over 400 contexts, one softmax's singular values vanish beyond its width.",
    alt="Four curves of singular values on a log scale. The softmax's drops by over ten orders of "
    "magnitude after 49 values. The other three decline slowly.",
)

# %% [markdown]
# The bottleneck is real, and all three output layers remove it. But look at the scale. The singular
# values that they add are hundreds of times smaller than the largest. A higher rank does not prove
# a better model. (The softmax's rank is 49, one below $D + 2$, because these models end with a
# LayerNorm. Subtracting the mean removes one dimension from $h$.)
#
# ## Fraternal dropout and FRAGE
#
# Two more regularizers joined the field. A model trains with dropout and is tested without it, so
# we would like its predictions not to depend on the mask. **Fraternal dropout** (Żołna et al. 2018)
# runs each batch twice, with independent masks, and penalizes the difference between the two
# passes' logits $z^{(1)}$ and $z^{(2)}$. It is the older sibling of [chapter
# 8](08_regularisation.py)'s R-Drop:
#
# $$
# \mathcal{L} = \tfrac{1}{2} \big( \mathcal{L}_{\text{CE}}^{(1)} +
# \mathcal{L}_{\text{CE}}^{(2)} \big) +
# \kappa \, \text{mean} \big( (z^{(1)} - z^{(2)})^2 \big)
# $$
#
# **FRAGE**, for frequency-agnostic word embeddings (Gong et al. 2018), starts from the finding that
# rare words cluster together, whatever they mean. It uses **adversarial training**. A logistic
# regression $f$, the discriminator, learns to tell the embeddings $E_w$ of the most frequent fifth
# of the vocabulary from the rest. The language model learns to defeat it:
#
# $$
# \mathcal{L}_f = -\operatorname*{mean}_{w \text{ frequent}} \log f(E_w) -
# \operatorname*{mean}_{w \text{ rare}} \log \big( 1 - f(E_w) \big),
# \qquad \mathcal{L} = \mathcal{L}_{\text{CE}} - \lambda \, \mathcal{L}_f
# $$
#
# The discriminator minimizes $\mathcal{L}_f$ and the model minimizes $\mathcal{L}$. The settings
# `fraternal` and `frage` are $\kappa$ and $\lambda$.
#
# ## Experiment: tuning the baseline
#
# A paper's new model has usually been tuned for months, and its baseline is a number from another
# paper. We stage that, with a one-layer LSTM on a thirtieth of the Penn Treebank. First each of
# five methods gets the best of three values of one hyperparameter, the dropout probability, and
# meets a baseline that was left at the first value. Then the baseline is tuned too, and every
# system is run with three seeds. In the table, `untuned` is the test perplexity at the first value,
# 0.2, and `mean` and `sd` are over the seeds at the chosen `dropout`.
#
# **Predict before you read on.** How many of the gains will be left?


# %% tags=["hide-input"]
def tune_method(method):
    """Choose the dropout of `method` on the validation set, and record its test perplexities."""
    runs = {dropout: train_method(method, dropout, seeds[0]) for dropout in dropout_grid}
    dropout = min(dropout_grid, key=lambda value: runs[value].record["result"]["perplexity"])
    tuned_runs = [train_method(method, dropout, seed) for seed in seeds]
    scores = [perplexity(run.directory, subset.test).perplexity for run in tuned_runs]
    return chapter.record(
        method,
        subset,
        "test",
        experiment="tuning",
        dropout=dropout,
        untuned=perplexity(runs[dropout_grid[0]].directory, subset.test).perplexity,
        seeds=scores,
        mean=mean(scores),
        sd=stdev(scores),
        seconds=runs[dropout].record["result"]["seconds"],
    )


if chapter.scale != "toy":
    chapter.show_scores({method: tune_method(method) for method in METHODS}, "mean")

rows = chapter.recorded_rows("tuning")
baseline = rows.pop("softmax")
figure, axes = plots.create_figure(height=2.8)
for index, row in enumerate(rows.values()):
    untuned_marks = axes.plot(row["seeds"][0] - baseline["untuned"], index, "x", color=plots.RED)
    deltas = [score - baseline["mean"] for score in row["seeds"]]
    tuned_marks = axes.plot(deltas, len(deltas) * [index], "o", color=plots.BLUE)
deltas = [score - baseline["mean"] for score in baseline["seeds"]]
band = axes.axvspan(min(deltas), max(deltas), color=plots.GREY, alpha=0.2)
axes.set_yticks(range(len(rows)), list(rows))
axes.set(xlabel="test perplexity above the baseline's", ylim=(len(rows) - 0.5, -0.5))
labels = "against the untuned baseline", "against the tuned one, by seed", "its own seeds"
figure.legend(
    [*untuned_marks, *tuned_marks, band], labels, loc="outside upper center", ncols=3, fontsize=8
)
chapter.show(
    figure,
    "tuning",
    "Recorded. Three methods beat the untuned baseline, and one clearly beats the tuned one.",
    alt="Perplexity differences of five methods. Sigsoftmax and FRAGE move to about zero against "
    "the tuned baseline, fraternal dropout stays below it, and MoS and DOC are well above.",
)
chapter.show_recorded_scores("tuning", "dropout", "untuned", "mean", "sd", "seconds")

# %% [markdown]
# Against the untuned baseline, we could have written three papers. Once it is tuned, the gains of
# sigsoftmax and FRAGE are no larger than a change of seed. They were the gain of more dropout.
# Fraternal dropout keeps a third of its gain, for twice the time.
#
# The mixtures lose, and here the lesson turns on us, for this run was not fair to *them*:
#
# - They had no component dropout, where the papers use 0.29 for MoS and 0.6 for DOC.
# - Each trained for under eight seconds, where the papers train for hundreds of epochs.
# - Our LSTM has one layer, so DOC's "layer below" is the input embedding. That component sees only
#   the last word, and is a bigram model. DOC's best dropout is also the largest that we tried.
#
# So the run does not tell us why they lose, nor whether they would if set up as published.
#
# The literature has the same difficulty. Fraternal dropout was published at 56.8 against AWD-LSTM's
# 57.3, but AWD-LSTM's own code reaches 56.5. MoS with FRAGE was published at 53.3, and its code
# gives 53.8, with other changes to the recipe. Treat a gap of one point as unproven.
#
# ## Transformer-XL
#
# The decoder of [chapter 5](05_transformer.py), without cross-attention, is a language model. But
# on one long text it has a weakness that the LSTM lacks. It has no state to carry from one window
# to the next, so the first word of each window is predicted from almost nothing. This is
# **context fragmentation**. Sliding the window one word at a time would cure it, at the cost of a
# whole forward pass for each word.
#
# **Transformer-XL** (Dai et al. 2019) gives each layer a memory: its own last $M$ inputs. The paper
# calls a window a segment, and this idea **segment-level recurrence**. With $X$ the layer's input
# in this window, of shape [T, D], queries come from $X$ alone, and keys and values from the memory
# followed by $X$:
#
# $$
# \tilde{X} = [\, \text{detach}(\text{memory}) \,;\, X \,], \qquad
# Q = X W_Q, \quad K = \tilde{X} W_K, \quad V = \tilde{X} W_V
# $$
#
# The last $M$ rows of $\tilde{X}$ become the next memory. As in truncated BPTT, information crosses
# the boundary and the gradient does not. The memory of the second layer was computed by a first
# layer that had a memory of its own, so the reach grows with depth, to roughly $L \cdot M$ tokens
# for $L$ layers.

# %% tags=["hide-input"]
chapter.show(
    diagrams.draw_transformer_xl(),
    "transformer_xl",
    "Each layer of Transformer-XL attends to its stored inputs from the previous window.",
    alt="Two layers over six words. The first three words are memory, with dashed arrows into "
    "causal self-attention. Only the last three, the current window, produce outputs.",
)

# %% [markdown]
# ### Relative positional encoding
#
# One thing breaks. If every window numbers its positions from 0, the first word of the memory and
# the first word of the window have the same positional encoding, and the model cannot tell them
# apart. So Transformer-XL adds nothing to the embeddings. It uses a
# **relative positional encoding**, which puts the *distance* $i - j$ into the score of query $i$
# for key $j$:
#
# $$
# \text{score}(i, j) = \frac{(q_i + u) \cdot k_j + (q_i +
# v) \cdot W_R R_{i-j}}{\sqrt{d_k}}, \qquad j \le i
# $$
#
# $R_{i-j}$ is chapter 5's sinusoid, evaluated at the distance, and $d_k$ is the width of a head.
# The matrix $W_R$ and the vectors $u$ and $v$ are learnt. Multiplied out, the numerator has four
# terms:
#
# | Term | Lets a head say |
# |---|---|
# | $q_i \cdot k_j$ | this word matches my query |
# | $u \cdot k_j$ | this word matters to any query |
# | $q_i \cdot W_R R_{i-j}$ | my query needs the word at this distance |
# | $v \cdot W_R R_{i-j}$ | this distance matters to any query |
#
# No term mentions an absolute position, so a stored state stays valid as the window moves on.
#
# ### Build it: attention with a memory
#
# We write one head, with a loop for each index. The module `attention` only supplies the
# parameters.


# %%
def attend_with_memory(attention, memory, x):
    """Return the output [T, D] of one Transformer-XL head, for `memory` [M, D] and `x` [T, D]."""
    extended = torch.cat([memory.detach(), x])  # [M + T, D]
    length, width = extended.shape
    queries = attention.q_proj(x)  # [T, D]
    keys, values = attention.kv_proj(extended).chunk(2, dim=1)  # each [M + T, D]
    position_keys = attention.position_proj(compute_sinusoids(length, width).float())  # W_R R
    scores = torch.full((len(x), length), -torch.inf)  # -inf is the causal mask
    for t, q in enumerate(queries):
        i = len(memory) + t  # the query's index in `extended`
        for j in range(i + 1):
            scores[t, j] = (q + attention.u) @ keys[j] + (q + attention.v) @ position_keys[i - j]
    return attention.out_proj((scores / math.sqrt(width)).softmax(dim=1) @ values)


attention = XLAttention(width=8, heads=1)
nn.init.normal_(attention.u)
nn.init.normal_(attention.v)
memory, x = torch.randn(3, 8), torch.randn(4, 8)  # M = 3, T = 4
keys_and_values = attention.project_key_value(torch.cat([memory, x])[None])
mask = torch.ones(7, 7, dtype=torch.bool).tril()[3:]  # [T, M + T]
expected = attention(x[None], keys_and_values, mask)[0]
torch.testing.assert_close(attend_with_memory(attention, memory, x), expected)

# %% [markdown]
# The library's [`XLAttention`](../nmt_core/layers/lm_layers.py) scores every distance with one
# matrix product, and then gathers the entry $i - j$. The whole design can be checked at once. If
# the memory holds the entire history, then cutting a text into two windows must change nothing;
# without the memory, it must.

# %%
model = WordLanguageModel(WordLMSettings(cell="transformer-xl", width=16, layers=2, memory=6), 20)
input_ids = torch.randint(20, (1, 12))
one_pass = model.eval()(input_ids).hidden[:, 6:]
memories = model(input_ids[:, :6]).states  # one [B, M, D] for each layer
torch.testing.assert_close(model(input_ids[:, 6:], memories).hidden, one_pass)
assert not torch.allclose(model(input_ids[:, 6:]).hidden, one_pass, atol=0.01)

# %% [markdown]
# This is the model that did best in [chapter 11](11_ngrams_to_awd_lstm.py)'s recorded run, with a
# perplexity of 78.7. Dai et al. report 54.5, with eight times the parameters.
#
# ## Test-time adaptation
#
# A word that has just been used is likely to come again: an article that names a company once will
# name it five more times. A trained model knows that only vaguely. **Test-time adaptation** lets it
# learn from the test text as it goes. That is not cheating, as long as each word is scored *before*
# it is used. Every prediction is then still a function of the earlier words alone, which is all
# that the chain rule asks.
#
# ### The neural cache
#
# The **neural cache** (Grave et al. 2017) stores the last $C$ hidden states $h_i$, each with the
# word $w_{i+1}$ that came next. It attends to them with the current state, and so asks: when I was
# last in a state like this, what followed?
#
# $$
# p_{\text{cache}}(w) = \sum_{i =
# t - C}^{t - 1} \text{softmax}_i (\theta \, h_t \cdot h_i) \, [w_{i+1} = w],
# \qquad p = (1 - \lambda) \, p_{\text{model}} + \lambda \, p_{\text{cache}}
# $$
#
# The bracket is 1 if the words match, and otherwise 0. Nothing is trained. The inverse temperature
# $\theta$ is the setting `cache_sharpness`, and the interpolation weight $\lambda$ is
# `cache_share`. At $\theta = 0$ the cache is the word frequencies of the recent text. With
# $\lambda = 0.1$, a name with a model probability of 0.001 and a cache probability of 0.2 rises to
# 0.0209, which saves 3 nats. A word that is not in the cache loses $-\ln 0.9 = 0.105$ nats. We
# check our version on a small LSTM.


# %%
@torch.no_grad()
def score_with_cache(model, token_ids, cache_size, theta, cache_weight):
    """Return the log-probability of each of `token_ids` [T + 1] after the first."""
    hidden, labels = model(token_ids[None, :-1]).hidden[0], token_ids[1:]  # [T, D] and [T]
    probs = model.head(hidden).exp()  # [T, V]
    for t in range(1, len(labels)):
        cached = slice(max(0, t - cache_size), t)  # excludes t, whose label is the answer
        weights = (theta * hidden[cached] @ hidden[t]).softmax(dim=0)
        cache_probs = torch.zeros(probs.size(1)).index_add(0, labels[cached], weights)  # [V]
        probs[t] = (1 - cache_weight) * probs[t] + cache_weight * cache_probs
    return probs[torch.arange(len(labels)), labels].log()


toy_run = chapter.train_lm(
    toy_text, preset="lstm", width=32, steps=150, columns=24, window=12, **VALIDATE_ONCE
)
bundle = WordFolder.load(toy_run.directory)
token_ids = torch.from_numpy(bundle.vocabulary.encode(tokenize_words(toy_text.valid))).long()[:81]
settings = EvaluationSettings(cache=30, cache_sharpness=0.1, cache_share=0.1)
expected = compute_log_probs(bundle.model, bundle.grad_mean_squares, token_ids[None], settings)
torch.testing.assert_close(score_with_cache(bundle.model, token_ids, 30, 0.1, 0.1), expected)

# %% [markdown]
# ### Dynamic evaluation
#
# **Dynamic evaluation** (Krause et al. 2018) simply goes on training. It scores a short window,
# takes a gradient step on that window, and moves to the next. A second term pulls the parameters
# $\theta$ back towards their trained values $\theta_0$, so that an old topic fades:
#
# $$
# \theta \leftarrow \theta - \eta \, \frac{g}{r + \epsilon} +
# \min(\lambda r, 1) \, (\theta_0 - \theta)
# $$
#
# Here $g$ is the gradient of the window's cross-entropy, $\eta$ is the learning rate and $\lambda$
# the decay. The vector $r$ holds each parameter's root mean square gradient during training,
# divided by the average of those, and $\epsilon = 0.1$. Dividing by $r$ gives large steps to
# parameters that seldom had a gradient, such as the embedding of a rare word.


# %%
def score_dynamically(trained_model, grad_mean_squares, token_ids, lr, decay, window):
    """Return the log-probability of each of `token_ids` [T + 1] after the first."""
    model = copy.deepcopy(trained_model)
    rms = {name: mean_square.sqrt() for name, mean_square in grad_mean_squares.items()}
    mean_rms = torch.stack([value.mean() for value in rms.values()]).mean()
    states, scores = None, []
    for inputs, labels in zip(
        token_ids[:-1].split(window), token_ids[1:].split(window), strict=True
    ):
        output = model(inputs[None], states)
        log_probs = model.head(output.hidden[0])[torch.arange(len(labels)), labels]
        scores.append(log_probs.detach())  # score first
        states = output.states
        model.zero_grad()
        (-log_probs.sum() / window).backward()  # then learn
        with torch.no_grad():
            for name in rms:
                theta, r = model.get_parameter(name), rms[name] / mean_rms
                theta += (decay * r).clamp(max=1) * (trained_model.get_parameter(name) - theta)
                theta -= lr * theta.grad / (r + 0.1)
    return torch.cat(scores)


settings = EvaluationSettings(dynamic=True, dynamic_rate=0.03, dynamic_decay=0.005)
expected = compute_log_probs(bundle.model, bundle.grad_mean_squares, token_ids[None], settings)
actual = score_dynamically(bundle.model, bundle.grad_mean_squares, token_ids, 0.03, 0.005, 20)
torch.testing.assert_close(actual, expected)

# %% [markdown]
# ## Experiment: what adaptation needs
#
# The toy grammar draws each sentence independently, so its text has no topics. We score 80 such
# sentences, and then a text of the same length that repeats ten of them eight times.
#
# **Predict before you read on.** On which text will adaptation help? Could it hurt?

# %%
ADAPTATIONS = {
    "static": {},
    "neural cache": {"cache": 500, "cache_sharpness": 0.1},
    "dynamic evaluation": {"dynamic": True},
}
results = {}
for name, lines in {"independent": toy_text.test, "repeated": 8 * toy_text.test[:10]}.items():
    results[name] = {
        method: perplexity(toy_run.directory, lines, **options).perplexity
        for method, options in ADAPTATIONS.items()
    }
for method in ("neural cache", "dynamic evaluation"):
    assert results["repeated"][method] < 0.8 * results["repeated"]["static"]
    assert results["independent"][method] > 0.95 * results["independent"]["static"]

# %% tags=["hide-input"]
table(
    [
        {"sentences": name} | {method: f"{score:.1f}" for method, score in scores.items()}
        for name, scores in results.items()
    ],
    "Computed here: perplexity on synthetic German. Compare within a row.",
)

# %% [markdown]
# Both methods bet that the near future will resemble the recent past. The bet pays where text
# repeats, and brings next to nothing where it does not. Real text lies in between. The recorded run
# adapts chapter 11's Transformer-XL on the Penn Treebank, with one hyperparameter of each method
# chosen on the first part of the validation set.


# %% tags=["hide-input"]
def tune_option(run, options, name, values):
    """Return `options` plus the best of `values` for the option `name`, on validation text."""
    scores = {
        value: perplexity(run.directory, text.valid[:500], **options, **{name: value}).perplexity
        for value in values
    }
    return options | {name: min(scores, key=scores.get)}


def assign_distance_bins(token_ids):
    """Return each token's bin, 0 to 4, by the distance to the previous occurrence of its word."""
    last_indices, distances = {}, []
    for index, token_id in enumerate(token_ids):
        distances.append(index - last_indices.get(token_id, -(10**9)))
        last_indices[token_id] = index
    return torch.bucketize(torch.tensor(distances), torch.tensor([10, 100, 500, 10**8])).numpy()


if chapter.scale != "toy":
    best_run = chapter.train_lm(text, **best_settings)
    ngram_run = chapter.train_lm(text, preset="kneser-ney", order=5)
    methods = {
        "static": {},
        "neural cache": tune_option(
            best_run, {"cache": 500}, "cache_sharpness", [0.02, 0.04, 0.08, 0.16]
        ),
        "dynamic evaluation": tune_option(
            best_run, {"dynamic": True}, "dynamic_rate", [0.003, 0.01, 0.03]
        ),
    }
    scores, descriptions = {}, {}
    for name, options in methods.items():
        scores[name] = perplexity(best_run.directory, text.test, **options)
        descriptions[name] = ", ".join(f"{key} {value}" for key, value in options.items())
    rows = chapter.perplexities("adaptive", scores, text, settings=descriptions)
    chapter.show_scores(rows, "settings")

    members = {"static": scores["static"], "5-gram": perplexity(ngram_run.directory, text.test)}
    ensemble = compute_ensemble_perplexity(*members.values())
    chapter.perplexities("ensemble", members | {"both": ensemble}, text)

    vocabulary = WordFolder.load(best_run.directory).vocabulary
    bins = assign_distance_bins(vocabulary.encode(tokenize_words(text.test)))
    for name in ("neural cache", "dynamic evaluation"):
        savings = scores["static"].losses - scores[name].losses
        means = [float(savings[bins == n].sum() / max(1, (bins == n).sum())) for n in range(5)]
        chapter.record(name, text, "test", experiment="gaps", saved=means)
chapter.show_recorded_scores("adaptive", "settings")

figure, axes = plots.create_figure(height=2.8)
for name, row in chapter.recorded_rows("gaps").items():
    axes.plot(["up to 10", "to 100", "to 500", "more", "never"], row["saved"], "o-", label=name)
axes.axhline(0, color=plots.GREY, linestyle=":")
axes.set(xlabel="words since this word last occurred", ylabel="mean nats saved")
axes.legend()
chapter.show(
    figure,
    "gaps",
    "Recorded. Adaptation gains on words that recur, and loses on new ones.",
    alt="Both methods save about 0.2 nats on words seen within the last 500, and lose about 0.1 "
    "on words not seen before.",
)

# %% [markdown]
# Both take about a tenth off the perplexity, and in the same way. Beyond the cache's 500 words, its
# curve sits at exactly the $-0.105$ that we worked out. Both chosen values lie at an edge of their
# grids, the smallest $\theta$ and the largest $\eta$, so either method may do better, and we cannot
# rank them.
#
# ### Interpolating two models
#
# An **ensemble** interpolates whole models. With a weight $\lambda$ for the second,
#
# $$
# p = (1 - \lambda) \, p_1 + \lambda \, p_2
# $$

# %% tags=["hide-input"]
chapter.show_recorded_scores("ensemble")

# %% [markdown]
# Here $\lambda = 0.5$, untuned, for members with perplexities of 79 and 141, and the result is
# slightly worse than the better one. That says nothing against ensembles. The weight should be
# chosen on the validation set, and since $\lambda = 0$ is one of the choices, a tuned mixture
# cannot lose there.
#
# Keep such rows apart from those of single, static models. An adaptive model has trained on more
# text, and an ensemble costs as much as all its members.
#
# ## Experiment: what carries over to translation?
#
# A decoder is a language model, so it can take any of these output layers and regularizers. The two
# adaptive methods cannot come along as they are: they need the true earlier words, and in
# translation those are the references. The recorded run changes one thing at a time in a small
# Luong model, trained for 450 updates on 4,000 pairs of Multi30k.

# %% tags=["hide-input"]
TRANSLATION_CHANGES = {
    "Luong": {},
    "MoS": METHODS["MoS"],
    "DOC": METHODS["DOC"],
    "sigsoftmax": METHODS["sigsoftmax"],
    "no tying": {"tie_embeddings": False},
    "DropConnect": {"weight_dropout": 0.3},
    "fraternal": {"consistency": 0.1, "consistency_of": "logits"},
    "averaging": {"average": "ema"},
}
if chapter.scale != "toy":
    corpus_name, pair_count, options = "iwslt14-de-en", None, {"width": 512, "steps": 30_000}
    if chapter.scale == "laptop":
        corpus_name, pair_count = "multi30k", 4000
        options = {"width": 64, "steps": 450, "batch_tokens": 768, "softmax_sample": 1024}
    corpus = chapter.corpus(corpus_name, "de", "en")
    corpus = replace(corpus, train=corpus.train[:pair_count])
    options = VALIDATE_ONCE | options | {"preset": "luong", "dropout": 0.15}
    runs = {
        name: chapter.train(corpus, **options | overrides)
        for name, overrides in TRANSLATION_CHANGES.items()
    }
    chapter.show_scores(chapter.evaluate("translation", runs, corpus, "valid"))

figure, axes = plots.create_figure(height=2.8)
plots.plot_bleu_deltas(axes, chapter.recorded_rows("translation"))
chapter.show(
    figure,
    "translation",
    "Recorded. Only fraternal dropout's confidence interval lies above zero.",
    alt="BLEU differences from the Luong baseline: about +1 for fraternal dropout, -2 for MoS, "
    "-5 for DOC, and near zero for the other four.",
)
chapter.show_recorded_scores("translation", "seconds")

# %% [markdown]
# Fraternal dropout gains a point, for twice the training time. That is the best of seven
# comparisons, and its interval leaves out the variation between seeds, so it is a hint and not a
# finding. The mixtures lose several points, with the same handicaps as before: no component
# dropout, a very short run, and the input embedding as DOC's lower layer. Takase et al. report a
# gain of 1.7 BLEU for DOC on IWSLT 2016 English-French, with far more pairs and updates. The
# others' BLEU is within the noise.
#
# ## Scale up
#
# `--scale full` trains the three models below with the settings of their authors' code, component
# dropout included. We have not run it. The published figures include a second stage of averaged
# SGD, which `--init MODEL --asgd now` runs.

# %% tags=["hide-input"]
print(estimate_paper_cost(PAPERS))
if chapter.scale == "full":
    runs = {name: chapter.train_lm(text, **options) for name, options in PAPERS.items()}
    scores = {name: perplexity(run.directory, text.test) for name, run in runs.items()}
    chapter.show_scores(chapter.perplexities("papers", scores, text))
table(
    [
        {
            "model": "AWD-LSTM",
            "static": "57.3",
            "cache": "52.8",
            "dynamic": "51.1",
            "five models": "",
        },
        {"model": "MoS", "static": "54.4", "cache": "", "dynamic": "47.7", "five models": ""},
        {"model": "DOC", "static": "52.4", "cache": "", "dynamic": "", "five models": "47.2"},
    ],
    "Published test perplexities on the Penn Treebank.",
)

# %% [markdown]
# ```bash
# nmt lm train --data ptb --preset mos --out mos
# nmt lm eval mos test.txt --dynamic
# nmt train --train pairs.de pairs.en --components 3 --out my-model
# ```
#
# ## Limits
#
# The comparison of methods uses tiny models on a thirtieth of the text, with three components where
# MoS has fifteen. Only one hyperparameter was tuned. So it shows how a comparison can mislead, in
# either direction, and not that the published gains are false. The bottleneck itself loosens as $D$
# grows, and a model that is limited by its data or its training time may never reach it. Dynamic
# evaluation costs a backward pass for every window, and a copy of the parameters for every text.
#
# ## Summary
#
# - One softmax limits the rank of the log-probabilities to $D + 2$. Mixing distributions lifts the
#   limit, and mixing logits does not.
# - Transformer-XL attends to a detached memory of the previous window, and needs relative positions
#   to do so.
# - Score first and learn afterwards, and the test text becomes fair training data.
# - Tune the baseline and the newcomer equally, look at the edges of the grid, and show the seeds.
# - Keep static, adaptive and ensemble results in separate tables.
#
# ## Exercises
#
# 1. **Pencil.** What does sigsoftmax make of the logits $(0, \ln 3)$? Adding a constant to both
#    does not change a softmax. Does it change this?
# 2. **Mixing too early.** Show that mixing the logits is the same as mixing the vectors $c_k$, and
#    deduce the rank. Check it with $D = 4$ and no bias.
# 3. **A false rank.** Compute a plain softmax in float32, cast it to float64, and measure its rank.
# 4. **Reach.** A Transformer-XL has two layers and $M = 3$, and takes one token at a time. How many
#    earlier tokens can affect a prediction? Test it.
# 5. **Open.** A translation model's own earlier output is not the truth. Could a cache still use
#    it?
#
# Worked answers are in the [solutions](solutions/12_beyond_one_softmax.py).
#
# ## Reading
#
# - Yang, Dai, Salakhutdinov and Cohen (2018), [*Breaking the Softmax
#   Bottleneck*](https://arxiv.org/abs/1711.03953). The argument from rank, and MoS.
# - Takase, Suzuki and Nagata (2018), [*Direct Output Connection for a High-Rank Language
#   Model*](https://arxiv.org/abs/1808.10143). DOC, with an experiment on translation.
# - Dai et al. (2019), [*Transformer-XL*](https://arxiv.org/abs/1901.02860). Segment-level
#   recurrence, and the four terms of the score.
# - Grave, Joulin and Usunier (2017), [*Improving Neural Language Models with a Continuous
#   Cache*](https://arxiv.org/abs/1612.04426). The neural cache.
# - Krause, Kahembwe, Murray and Renals (2018), [*Dynamic Evaluation of Neural Sequence
#   Models*](https://arxiv.org/abs/1709.07432). The update rule that we built.
# - Melis, Dyer and Blunsom (2018), [*On the State of the Art of Evaluation in Neural Language
#   Models*](https://arxiv.org/abs/1707.05589). A well-tuned LSTM beats its successors.

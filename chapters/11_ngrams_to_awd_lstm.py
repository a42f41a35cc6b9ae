# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # From n-grams to AWD-LSTM
#
# **How well can a model predict the next word, with only a million words to learn from?**
#
# Take the source away from a decoder, and a **language model** is left: a probability distribution
# over the next token, given the tokens before it. For a decade, ideas were tried on this smaller
# problem first, and mostly on one text, the Penn Treebank. Its history is a compact course in
# learning from too little data. By the end of this chapter you will be able to:
#
# - compute a perplexity, and say when two perplexities can be compared;
# - build a Kneser-Ney model from a table of counts;
# - train an LSTM on one long text by truncated backpropagation through time;
# - write each of AWD-LSTM's regularizers, and read an ablation of them.
#
# You need chapters 4 and 8. The toy run takes under half a minute, and the `laptop` run about an
# hour on one core.

# %%
SCALE = "toy"  # or "laptop" or "full"; a script takes --scale

import math
from collections import Counter, defaultdict

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from nmt_core import perplexity
from nmt_core.course import Chapter, diagrams, note, plots, published, table
from nmt_core.course.language_models import LONG_RUN_SETTINGS, estimate_paper_cost
from nmt_core.data.vocabulary import Vocabulary, tokenize_words
from nmt_core.layers.dropout import Dropout
from nmt_core.models.kneser_ney import KneserNey
from nmt_core.models.word_model import WordLanguageModel
from nmt_core.settings.word_lm import WordLMSettings
from nmt_core.training.hooks.asgd import is_nonmonotonic
from nmt_core.training.hooks.bptt import compute_activation_penalty

chapter = Chapter("11_ngrams_to_awd_lstm", SCALE)

# %% tags=["hide-input"]
PAPERS = {name: {"preset": name} for name in ("zaremba-medium", "zaremba-large", "awd-lstm")}
if chapter.scale == "full":
    print(estimate_paper_cost(PAPERS | {f"ablation {n}": PAPERS["awd-lstm"] for n in range(1, 10)}))
VALIDATE_ONCE = {"valid_every": 10**6}
cell_settings, long_runs = chapter.choose(
    toy=({}, {}),
    laptop=(
        VALIDATE_ONCE | {"width": 96, "epochs": 1.5},
        {"Transformer-XL, long run": LONG_RUN_SETTINGS},
    ),
    full=({"width": 512, "epochs": 30}, PAPERS),
)
toy_text = chapter.texts("toy")
text = toy_text if chapter.scale == "toy" else chapter.texts("ptb")

# %% [markdown]
# ## Perplexity
#
# The chain rule writes the probability of a text $w_1, \dots, w_N$ as a product of next-word
# probabilities. We score a model by its cross-entropy on held-out text, which is the mean negative
# log-likelihood of a word. Its exponential is the **perplexity**:
#
# $$
# \text{PPL} = \exp \Big( -\frac{1}{N} \sum_{t=1}^{N} \log p(w_t \mid w_{<t}) \Big)
# $$
#
# The exponential puts the loss back on the scale of words. A model that always hesitates between
# 100 equally likely words has a cross-entropy of $\ln 100 = 4.6$ nats and a perplexity of 100.
# Lower is better, and 1 is perfect. A difference in loss becomes a ratio of perplexities: 0.1 nats
# less is about a tenth off, wherever you start.
#
# The number depends on what counts as a word. Cut the words into subwords, or merge the rare ones,
# and each prediction becomes easier. So everybody used one prepared text. The **Penn Treebank**
# (PTB) benchmark has 929,589 training tokens of news, and a vocabulary of $V = 10{,}000$, in which
# `<unk>` stands for all rare words and `<eos>` ends each line. Perplexities over different
# vocabularies cannot be compared.
#
# ## N-gram models and data sparsity
#
# An **n-gram** is a sequence of $n$ consecutive words. The simplest model makes the
# **Markov assumption** that only the last $n - 1$ words matter. Call those the history $h$, and let
# $c(hw)$ be the number of times that the word $w$ followed them in training. The maximum-likelihood
# estimate is the relative frequency:
#
# $$
# p(w \mid h) = \frac{c(hw)}{\sum_v c(hv)}
# $$
#
# A longer history should predict better. But there are $10^{12}$ possible trigrams and only $10^6$
# in the training text, so most of what we meet has never been seen:


# %% tags=["hide-input"]
def list_ngrams(words, n):
    return [tuple(words[index : index + n]) for index in range(len(words) - n + 1)]


if chapter.scale != "toy":
    train_words, test_words = list(tokenize_words(text.train)), list(tokenize_words(text.test))
    fractions = []
    for n in range(1, 6):
        train_ngrams, test_ngrams = set(list_ngrams(train_words, n)), list_ngrams(test_words, n)
        fractions.append(sum(ngram not in train_ngrams for ngram in test_ngrams) / len(test_ngrams))
    chapter.record("unseen", text, "test", experiment="counts", shares=fractions)
fractions = chapter.recorded_rows("counts")["unseen"]["shares"]
table(
    [{"n": "never seen in training"} | {n: f"{x:.0%}" for n, x in enumerate(fractions, start=1)}],
    "Recorded: the n-grams of the Penn Treebank's test set.",
)

# %% [markdown]
# This is **data sparsity**. More than half of the test trigrams would get probability zero, and a
# single zero makes the perplexity infinite. **Smoothing** moves some probability from what was seen
# to what was not.
#
# ## Kneser-Ney smoothing
#
# Smoothing must answer two questions: how much probability to move, and where to put it.
#
# An n-gram that occurred once in training was partly a coincidence, and will on average occur less
# than once in a new text of the same size. So **absolute discounting** subtracts a discount $D$
# from every count that is not zero. All that was subtracted goes to a model with the shorter
# history $h'$, which is $h$ without its first word. Adding the two is called **interpolation**:
#
# $$
# p(w \mid h) = \frac{a(hw) - D(a(hw))}{S(h)} + \gamma(h) \, p(w \mid h'),
# \qquad S(h) = \sum_v a(hv),
# \qquad \gamma(h) = \frac{\sum_v D(a(hv))}{S(h)}
# $$
#
# Here $a$ is a count and $D(0) = 0$. The **back-off weight** $\gamma(h)$ is exactly the probability
# mass that discounting removed, so the probabilities still sum to 1. The recursion ends below the
# unigrams, at the uniform distribution $1/V$. A history that was never seen has $\gamma = 1$.
#
# Kneser and Ney saw what the shorter model should count. It matters most when the longer n-gram is
# new, so the question is not "how common is this word?" but "how readily does it appear in a new
# context?" *Francisco* is common, but only after *San*. So in **Kneser-Ney smoothing**, $a$ is the
# raw count $c$ only at the highest order. Below it, $a$ is the **continuation count** of the n-gram
# $g$, the number of *different* words that were seen before it:
#
# $$
# a(g) = \big| \{ v : c(vg) > 0 \} \big|
# $$
#
# An n-gram at the start of a sentence has nothing before it, and keeps its raw count. The
# *modified* form of Chen and Goodman has three discounts for each order, for counts of 1, 2, and 3
# or more. They are estimated from $t_k$, the number of n-grams of that order whose count is $k$:
#
# $$
# D(k) = k - (k + 1) \, \frac{t_1}{t_1 + 2 t_2} \, \frac{t_{k+1}}{t_k}
# $$
#
# A tiny text gives unusable estimates, and then we fall back on 0.5, 1 and 1.5.
#
# ### A worked example from a count table
#
# Our corpus has seven sentences, and our model is a bigram model. The function below makes the
# table of $a$. Each distinct bigram adds one to the continuation count of its last word, however
# often it occurred.


# %%
def count_ngrams(lines, order):
    """Return the Kneser-Ney count a(g) of every n-gram g of up to `order` words in `lines`."""
    raw_counts = Counter()
    for line in lines:
        words = ("<s>", *line.split(), "<eos>")
        for end in range(2, len(words) + 1):  # <s> is never predicted
            for start in range(max(0, end - order), end):
                raw_counts[words[start:end]] += 1
    continuation_counts = Counter(ngram[1:] for ngram in raw_counts)
    return {ngram: continuation_counts.get(ngram, count) for ngram, count in raw_counts.items()}


corpus = 4 * ["san francisco"] + ["a day", "my day", "a sunny day"]
for n, caption in [(2, "Bigrams: raw counts."), (1, "Unigrams: continuation counts.")]:
    counts = count_ngrams(corpus, order=2).items()
    table([{" ".join(ngram): count for ngram, count in counts if len(ngram) == n}], caption)

# %% [markdown]
# *Francisco* occurs four times and *day* only three, but their continuation counts are 1 and 3.
# With `<eos>` and `<unk>`, $V = 8$, and both orders use the fallback discounts.
#
# Start with the unigrams. Their counts sum to $S = 10$. Five of them lose 0.5, `<eos>` loses 1 and
# *day* loses 1.5, so $\gamma = 5/10$:
#
# $$
# p(\text{day}) = \frac{3 - 1.5}{10} + \frac{0.5}{8} = 0.2125,
# \qquad p(\text{francisco}) = \frac{1 - 0.5}{10} + \frac{0.5}{8} = 0.1125
# $$
#
# The history *san* was seen four times, always before *francisco*. That bigram loses 1.5, so
# $\gamma(\text{san}) = 1.5/4 = 0.375$:
#
# $$
# p(\text{francisco} \mid \text{san}) = \frac{4 - 1.5}{4} + 0.375 \cdot 0.1125 = 0.667,
# \qquad p(\text{day} \mid \text{san}) = 0 + 0.375 \cdot 0.2125 = 0.080
# $$
#
# *Francisco* still wins where it belongs. After a history that has seen neither word, *day* is
# nearly twice as likely, although it is the rarer of the two.
#
# ### Build it: Kneser-Ney
#
# The code follows the equations. `self.counts[history]` holds $a(hv)$ for each next word $v$,
# `total` is $S(h)$, and `back_off` is $\gamma(h)$.


# %%
def estimate_discounts(counts):
    """Return D(0) to D(3) for the `counts` of one order."""
    t = Counter(counts)
    if t[1] and t[2] and t[3]:
        discounts = [k - (k + 1) * t[1] / (t[1] + 2 * t[2]) * t[k + 1] / t[k] for k in (1, 2, 3)]
        if min(discounts) > 0:
            return [0, *discounts]
    return [0, 0.5, 1, 1.5]


class MinimalKneserNey:
    def __init__(self, lines, vocab_size, order):
        self.vocab_size = vocab_size
        self.counts = defaultdict(Counter)  # history -> next word -> count
        counts_by_length = defaultdict(list)  # by the length of the history
        for ngram, count in count_ngrams(lines, order).items():
            self.counts[ngram[:-1]][ngram[-1]] = count
            counts_by_length[len(ngram) - 1].append(count)
        self.discounts = [estimate_discounts(counts_by_length[n]) for n in range(order)]

    def compute_prob(self, word, history):
        """Return p(word | history), for a tuple `history` of fewer than `order` words."""
        shorter_prob = self.compute_prob(word, history[1:]) if history else 1 / self.vocab_size
        if history not in self.counts:
            return shorter_prob
        counts, discounts = self.counts[history], self.discounts[len(history)]
        total = counts.total()
        back_off = sum(discounts[min(count, 3)] for count in counts.values()) / total
        return (counts[word] - discounts[min(counts[word], 3)]) / total + back_off * shorter_prob


words = ["<eos>", "<unk>", "san", "francisco", "a", "my", "sunny", "day"]
bigram_model = MinimalKneserNey(corpus, len(words), order=2)
assert math.isclose(bigram_model.compute_prob("day", ()), 0.2125)
assert math.isclose(bigram_model.compute_prob("francisco", ("san",)), 0.625 + 0.375 * 0.1125)
assert math.isclose(sum(bigram_model.compute_prob(word, ("san",)) for word in words), 1)

# %% [markdown]
# The arithmetic holds. Next we fit a trigram model to the toy grammar's German, where the discounts
# can be estimated, and compare the log-probability of every test word with the library's.

# %%
words = ["<eos>", "<unk>", *sorted(set(" ".join(toy_text.train).split()))]
vocabulary = Vocabulary(words)
trigram_model = MinimalKneserNey(toy_text.train, len(vocabulary), order=3)
log_probs = []
for line in toy_text.test:
    sentence = ("<s>", *line.split(), "<eos>")
    for t in range(1, len(sentence)):
        history = sentence[max(0, t - 2) : t]
        log_probs.append(math.log(trigram_model.compute_prob(sentence[t], history)))

train_ids = vocabulary.encode(tokenize_words(toy_text.train))
test_ids = vocabulary.encode(tokenize_words(toy_text.test))
expected = KneserNey.fit(train_ids, len(vocabulary), order=3).log_probs(test_ids)
torch.testing.assert_close(log_probs, expected.tolist())
test_perplexity = math.exp(-sum(log_probs) / len(log_probs))
note(f"Computed here: perplexity {test_perplexity:.1f}. Uniform guessing gives V = {len(words)}.")

# %% [markdown]
# The library's [`KneserNey`](../nmt_core/models/kneser_ney.py) packs each n-gram into one integer,
# so that counting is a sort and a lookup is a binary search. KenLM is the standard tool for the
# same estimate on large corpora.
#
# ## Recurrent language models
#
# To a count table, *on monday* and *on tuesday* have nothing in common, and the sixth word back
# does not exist. A **recurrent language model** mends both. Similar words get similar embeddings,
# so what is learnt about one carries over to the other. And the hidden state can, in principle,
# summarize a history of any length.
#
# Recall the LSTM of [chapter 4](04_attention.py). From the embedding $x_t$ and the previous hidden
# state $h_{t-1}$, both of width $D$, it computes an input gate $i$, a forget gate $f$, a candidate
# $g$ and an output gate $o$. These update the cell state $c_t$:
#
# $$
# \begin{aligned}
# (i, f, g, o) &= W x_t + U h_{t-1} + b \\
# c_t &= \sigma(f) \odot c_{t-1} + \sigma(i) \odot \tanh g \\
# h_t &= \sigma(o) \odot \tanh c_t
# \end{aligned}
# $$
#
# PyTorch calls $W$ `weight_ih` and the recurrent matrix $U$ `weight_hh`. Each has the shape [4D,
# D].
#
# ### Weight tying
#
# The output layer needs a vector for each word, and the embedding matrix $E$, of shape [V, D],
# already has one. **Weight tying** uses the same matrix for both:
#
# $$
# x_t = E_{w_t}, \qquad p(w_{t+1} \mid w_{\le t}) = \text{softmax}(E h_t + b_{\text{out}})
# $$
#
# At $V = 10{,}000$ and $D = 400$, that saves four million parameters. It also helps rare words: an
# untied input embedding gets a gradient only when its word occurs, and a tied one gets one from
# every softmax.
#
# ### Truncated backpropagation through time
#
# Training unrolls the recurrence into a deep network, with one layer for each word, and
# backpropagates through it. That is **backpropagation through time** (BPTT). But our text is one
# stream of a million words. Unrolling all of it would need every activation in memory, and give one
# update for each epoch.
#
# **Truncated BPTT** cuts the text into $B$ contiguous streams that go side by side, and takes the
# next $T$ words of each for one update. We call such a stretch a window. The hidden state is
# carried into the next window, but *detached* from the computation graph. So information flows
# forward without limit, and the gradient flows back at most $T$ steps. Here are 26 tokens, with
# $B = 2$ and $T = 4$:


# %%
def iter_windows(token_ids, batch_size, bptt_length):
    """Yield the inputs and labels, each [B, T], of consecutive windows of `token_ids` [N]."""
    stream_length = len(token_ids) // batch_size
    streams = token_ids[: batch_size * stream_length].view(batch_size, stream_length)
    for start in range(0, stream_length - 1, bptt_length):
        window = streams[:, start : start + bptt_length + 1]
        yield window[:, :-1], window[:, 1:]


for inputs, labels in iter_windows(torch.arange(26), batch_size=2, bptt_length=4):
    print("inputs", inputs.tolist(), "labels", labels.tolist())

# %% [markdown]
# Each row continues where the same row of the previous batch stopped. That is why these batches
# must never be shuffled. The library calls $B$ `columns` and $T$ `window`; most code calls them
# `batch_size` and `bptt`.
#
# ### Gradient clipping
#
# Going back one step multiplies the gradient by a matrix. If that stretches it by 1.2, then 35
# steps stretch it by about 600. The LSTM's cell state protects against vanishing gradients, but not
# against such an **exploding gradient**, and one huge update can undo hours of training.
# **Gradient clipping** rescales the gradient $g$ of all the parameters whenever its norm exceeds a
# threshold $\tau$:
#
# $$
# g \leftarrow g \cdot \min \Big( 1, \frac{\tau}{\lVert g \rVert} \Big)
# $$
#
# The direction is kept, and only the length is limited: with $\tau = 1$, the gradient $(3, 4)$
# becomes $(0.6, 0.8)$. This is `nn.utils.clip_grad_norm_`. AWD-LSTM's SGD has the startling
# learning rate of 30, which makes sense beside its $\tau = 0.25$: at that rate, no gradient step is
# longer than 7.5.
#
# ### Other recurrent cells
#
# The cells in the next experiment differ in how a state survives a step. The Elman RNN pushes it
# through a matrix, $h_t = \tanh(W x_t + U h_{t-1} + b)$, so it soon fades. A
# **recurrent highway network** (RHN) makes each step deeper. Starting from $s_0 = h_{t-1}$, it
# applies $L$ gated layers, of which only the first sees $x_t$, and takes $h_t = s_L$:
#
# $$
# (z, g) = U_l s_{l-1} + b_l + [l = 1] \, W x_t,
# \qquad s_l = \sigma(g) \odot \tanh z + (1 - \sigma(g)) \odot s_{l-1}
# $$
#
# The **simple recurrent unit** (SRU) goes the other way. Its gates see the previous cell state only
# through the vectors $v_f$ and $v_r$, so every matrix product can be computed for all steps at
# once:
#
# $$
# \begin{aligned}
# f &= \sigma(W_f x_t + v_f \odot c_{t-1} + b_f), & c_t &= f \odot c_{t-1} +
# (1 - f) \odot (W x_t + b) \\
# r &= \sigma(W_r x_t + v_r \odot c_{t-1} + b_r), & h_t &= r \odot c_t + (1 - r) \odot x_t
# \end{aligned}
# $$
#
# Transformer-XL replaces the recurrence with attention to the previous window;
# [chapter 12](12_beyond_one_softmax.py) builds it. Last, an **input-to-output gate** (Takase et al.
# 2017) is added to a trained and frozen model. It has an embedding $E'$ of its own, sees only the
# last word, and scales each of the logits $z_t$:
#
# $$
# p(w_{t+1} \mid w_{\le t}) = \text{softmax} \big( \sigma(W_g E'_{w_t} + b_g) \odot z_t \big)
# $$
#
# ## Experiment: n-grams against neural networks
#
# Each network has a width of 96 and trains on the Penn Treebank for one and a half epochs, by the
# recipe of [chapter 7](07_optimisation.py). Toy text is no test of such a comparison, so the
# results are from the recorded run.
#
# **Predict before you read on.** Can so small a network, so briefly trained, beat the 5-gram?

# %% tags=["hide-input"]
CELLS = {
    "Elman": "elman",
    "LSTM": "lstm",
    "RHN": "rhn",
    "SRU": "sru",
    "Transformer-XL": "transformer-xl",
}
GATE_SETTINGS = {"gate": 16, "steps": 200, "columns": 8, "window": 32, "optimiser": "adamw"}
if chapter.scale != "toy":
    runs = {f"{n}-gram": chapter.train_lm(text, preset="kneser-ney", order=n) for n in (5, 1, 2, 3)}
    for name, cell in CELLS.items():
        runs[name] = chapter.train_lm(text, preset=cell, **cell_settings)
    runs["LSTM with a gate"] = chapter.train_lm(
        text, init=runs["LSTM"].directory, **GATE_SETTINGS | VALIDATE_ONCE
    )
    runs |= {name: chapter.train_lm(text, **settings) for name, settings in long_runs.items()}
    scores = {name: perplexity(run.directory, text.test) for name, run in runs.items()}
    columns = {
        key: {name: run.record["result"][key] for name, run in runs.items()}
        for key in ("parameters", "seconds")
    }
    chapter.show_scores(chapter.perplexities("ladder", scores, text, **columns), "parameters")
chapter.show_recorded_scores("ladder", "parameters", "seconds")

rows = chapter.recorded_rows("ladder")
recorded = {name: row["perplexity"] for name, row in rows.items() if name != "1-gram"}
figure, panels = plots.create_figure(2, height=3.2, width=8.5)
for axes, (title, values) in zip(
    panels, {"recorded": recorded, "published": published.PTB_PERPLEXITIES}.items(), strict=True
):
    names = sorted(values, key=values.get)
    axes.bar_label(axes.barh(names, [values[name] for name in names], color=plots.SKY), fmt=" %.1f")
    axes.set(title=title, xlabel="test perplexity", xlim=(0, 240))
chapter.show(
    figure,
    "ladder",
    "On the same test set, every gated or attentional network beats the 5-gram. Lower is better.",
    alt="Two bar charts of perplexity. Ours fall from 186 for the bigram to 79 for Transformer-XL. "
    "The published ones fall from 141 for the 5-gram to 57 for AWD-LSTM.",
)

# %% [markdown]
# Our 5-gram gives exactly the published 141.2, in a second or two. Going from three words to five
# has bought little, because nearly all of the long n-grams are new. An LSTM passes it within a
# minute, and the Elman RNN does not. The input-to-output gate does not help us. Its authors added
# it to a model that had converged, and ours has hardly begun.
#
# Transformer-XL does best after this short training, though it is also the largest and slowest of
# the five. So we gave it the long run: twice the width, and ten epochs. In half an hour on one core
# it passes Zaremba's medium LSTM, with a sixth of the parameters. Most of the remaining published
# gains came from regularization.
#
# ## Regularizing an LSTM: AWD-LSTM
#
# AWD-LSTM has 24 million parameters, 26 for each training token, and trains for 500 epochs. Left
# alone it would memorize its text. Zaremba et al. (2014) applied the dropout of [chapter
# 8](08_regularisation.py) between the layers, but kept it off the recurrence. To see why, draw a
# new mask on the hidden state at each step, with drop probability $p = 0.5$. A unit then survives
# ten steps with probability $1/1024$. Noise meant to stop memorization of the training set has
# stopped the model from remembering the sentence.
#
# **AWD-LSTM** (Merity et al. 2018), the *ASGD weight-dropped LSTM*, is an ordinary LSTM with better
# places to put noise. Every mask $m$ below has independent entries that are 0 with probability $p$,
# and $1/(1-p)$ otherwise, so that their mean is 1. The methods differ only in the *shape* of the
# mask.

# %% tags=["hide-input"]
chapter.show(
    diagrams.draw_awd_lstm(),
    "awd_lstm",
    "AWD-LSTM masks the embedding matrix, each layer's input and output, and recurrent weights.",
    alt="Words pass through an embedding, embedding dropout, input dropout, two LSTM layers with "
    "dropout after each, and a tied softmax. DropConnect masks each layer's recurrent matrix.",
)

# %% [markdown]
# ### Variational dropout
#
# **Variational dropout**, also called locked dropout, samples one mask for each stream and reuses
# it for the whole window. The mask has the shape [B, 1, D], and no index $t$:
#
# $$
# \tilde{x}_t = m \odot x_t \quad \text{for all } t
# $$
#
# What survives the first step survives them all. The name comes from Gal and Ghahramani's
# derivation. A Bayesian would not settle on one set of parameters $\theta$, but average the
# predictions of all of them, weighted by their posterior probability given the data. That posterior
# is intractable. **Variational inference** chooses a simple family of distributions $q(\theta)$,
# and finds its closest member by minimizing
#
# $$
# \mathcal{L}(q) =
# -\sum_{\text{sequences } y} \mathbb{E}_{\theta \sim q} \big[ \log p(y \mid \theta) \big] +
# \text{KL} \big( q(\theta) \,\|\, p(\theta) \big)
# $$
#
# where $p(\theta)$ is the prior. Now let $q$ say: take a learnt matrix $M$, and zero each of its
# columns with probability $p$. A sample is $W = M \, \text{diag}(m)$, and so
# $W x_t = M (m \odot x_t)$. Sampling the weights *is* dropout on their input. Estimate the
# expectation with one sample, and the first term is the cross-entropy under dropout. With a
# Gaussian prior, the second is approximately weight decay.
#
# The expectation is outside the likelihood of a whole sequence, and an RNN uses the same weights at
# every step. One sample of the weights therefore means one mask for all steps. The shared mask is a
# consequence of the derivation, and not an extra trick.
#
# The same view says how to predict. Ordinarily we turn dropout off, which uses the mean weights.
# **Monte Carlo dropout** leaves it on, and averages the probabilities of $K$ passes:
#
# $$
# p(w_t \mid w_{<t}) \approx \frac{1}{K} \sum_{k=1}^{K} p(w_t \mid w_{<t}, \theta_k),
# \qquad \theta_k \sim q
# $$
#
# ### Embedding dropout
#
# The embedding matrix is a weight matrix too, whose input is a one-hot vector. Dropping one of its
# inputs drops a whole word. So **embedding dropout** has a mask of shape [V, 1]:
#
# $$
# x_t = m_{w_t} E_{w_t}
# $$
#
# If *the* is dropped, every *the* in the batch becomes a zero vector, and the model must manage
# without it. The tied output layer still uses the unmasked matrix.
#
# ### DropConnect
#
# Gal and Ghahramani also mask $h_{t-1}$ inside the recurrence. That needs a Python loop over time,
# in place of the much faster fused LSTM kernel. **DropConnect**, or weight dropout, masks
# individual *entries* of the recurrent matrix, with a mask of shape [4D, D]:
#
# $$
# (i, f, g, o) = W x_t + (m \odot U) \, h_{t-1} + b
# $$
#
# The product $m \odot U$ is computed once, before the window. To the kernel it is just another
# matrix.

# %% tags=["hide-input"]
torch.manual_seed(18)  # an illustration of the shapes, the same in every run
word_ids = torch.tensor([0, 1, 2, 0, 3, 4, 0, 5, 2, 6])
dropout = Dropout(0.35)
masks = {
    "ordinary": dropout(torch.ones(12, 10)),
    "variational": dropout(torch.ones(12, 1)).expand(-1, 10),
    "embedding": dropout(torch.ones(7))[word_ids].expand(12, -1),
    "DropConnect": dropout(torch.ones(12, 12)),
}
figure, panels = plots.create_figure(4, height=2.6)
for axes, (title, mask) in zip(panels, masks.items(), strict=True):
    axes.imshow(mask > 0, cmap="Blues", vmin=0, vmax=1.6)
    axes.set_xticks(range(10), ["abcdefg"[word_id] for word_id in word_ids])
    axes.set(title=title, xlabel="word at each step", ylabel="unit", yticks=[])
panels[3].set(xlabel="unit at step t - 1", ylabel="unit at step t", xticks=[])
chapter.show(
    figure,
    "masks",
    "Variational dropout removes a unit for the whole window, and embedding dropout removes every "
    "occurrence of a word. White is dropped.",
    alt="Four grids. The ordinary mask and DropConnect have scattered white cells, the variational "
    "mask has white rows, and the embedding mask has white columns.",
)

# %% [markdown]
# ### Activation regularization and variable BPTT length
#
# Weight decay keeps the weights small. **Activation regularization** (AR) does the same for the
# last layer's output after dropout, $\tilde{h}_t$. **Temporal activation regularization** (TAR)
# penalizes the change of that output from step to step, before dropout, and so favours features
# that vary slowly. The means are over streams, steps and units:
#
# $$
# \mathcal{L} = \text{cross-entropy} + \alpha \, \text{mean} \big( \tilde{h}_t^2 \big) +
# \beta \, \text{mean} \big( (h_{t+1} - h_t)^2 \big)
# $$
#
# AWD-LSTM has $\alpha = 2$ and $\beta = 1$, which are the settings `ar` and `tar`.
#
# With a fixed $T$, the same words start a window in every epoch, and their loss never reaches the
# words before them. So AWD-LSTM samples each window's length from a normal distribution, with a
# standard deviation of 5 and a mean of 70, or one time in twenty, 35. It scales that update's
# learning rate by $T/70$, so that the words of a short window do not count for more.
#
# ### Build it: AWD-LSTM
#
# Here is the whole model. `functional_call` runs a module with a substitute for one of its
# parameters, and the gradient flows through the substitute to the real one. We draw the masks with
# the library's `Dropout`, so that a seed gives both models the same noise.


# %%
class MinimalAWDLSTM(nn.Module):
    def __init__(self, vocab_size, width, layer_count, word_p, activation_p, weight_p):
        super().__init__()
        self.embedding = nn.Parameter(torch.empty(vocab_size, width).uniform_(-0.1, 0.1))  # E
        self.output_bias = nn.Parameter(torch.zeros(vocab_size))
        self.lstms = nn.ModuleList(
            nn.LSTM(width, width, batch_first=True) for _ in range(layer_count)
        )
        self.word_dropout = Dropout(word_p)
        self.activation_dropout = Dropout(activation_p)
        self.weight_dropout = Dropout(weight_p)

    def apply_variational_dropout(self, x):
        return x * self.activation_dropout(torch.ones(x.size(0), 1, x.size(2)))  # mask [B, 1, D]

    def forward(self, input_ids, states):
        """Return the logits [B, T, V], AR + TAR, and each layer's detached state (h, c)."""
        word_mask = self.word_dropout(torch.ones(len(self.embedding), 1))  # [V, 1]
        x = self.apply_variational_dropout((word_mask * self.embedding)[input_ids])  # [B, T, D]
        new_states = []
        for lstm, state in zip(self.lstms, states, strict=True):
            masked_weights = {"weight_hh_l0": self.weight_dropout(lstm.weight_hh_l0)}  # [4D, D]
            output, (h, c) = torch.func.functional_call(lstm, masked_weights, (x, state))
            x = self.apply_variational_dropout(output)
            new_states.append((h.detach(), c.detach()))  # this truncates BPTT
        logits = x @ self.embedding.T + self.output_bias  # weight tying
        penalty = 2 * x.square().mean() + output.diff(dim=1).square().mean()  # α = 2, β = 1
        return logits, penalty, new_states


torch.manual_seed(chapter.seed)
dropouts = {"input_dropout": 0.4, "dropout": 0.4, "output_dropout": 0.4}
settings = WordLMSettings(width=8, layers=2, word_dropout=0.1, weight_dropout=0.5, **dropouts)
library_model = WordLanguageModel(settings, vocab_size=20)
model = MinimalAWDLSTM(20, 8, layer_count=2, word_p=0.1, activation_p=0.4, weight_p=0.5)
model.embedding, model.output_bias = library_model.head.weight, library_model.head.bias
for lstm, layer in zip(model.lstms, library_model.forward_lm.layers, strict=True):
    lstm.load_state_dict(layer.rnn.state_dict())

input_ids = torch.randint(20, (3, 6))  # [B, T]
torch.manual_seed(chapter.seed)
logits, penalty, _ = model(input_ids, [None, None])
torch.manual_seed(chapter.seed)
expected = library_model(input_ids)
torch.testing.assert_close(logits.log_softmax(dim=-1), library_model.head(expected.hidden))
torch.testing.assert_close(penalty, compute_activation_penalty(expected, ar=2, tar=1))

# %% [markdown]
# The two agree in training mode, with every mask in use. The library's
# [`WordLanguageModel`](../nmt_core/models/word_model.py) adds the other cells, inner layers of
# another width, and a probability for each position of dropout. The authors' code calls these parts
# `LockedDropout` and `WeightDrop`. In fairseq an LSTM language model is the architecture `lstm_lm`,
# and in transformers weight tying is `tie_word_embeddings`. Beware of `nn.LSTM(dropout=...)`: it is
# Zaremba's kind, between the layers only.
#
# ### Averaged SGD and NT-ASGD
#
# AWD-LSTM never lowers its learning rate. SGD at a constant rate does not converge: the noise of
# the batches keeps it circling round the minimum. But the *mean* of its iterates lies near the
# centre. **Averaged SGD** (ASGD) keeps that mean $\bar\theta$ for evaluation, while training
# continues from $\theta$. After the $k$-th averaged update,
#
# $$
# \bar\theta \leftarrow \bar\theta + \frac{\theta - \bar\theta}{k}
# $$
#
# Start too early, and the mean includes the poor parameters on the way down. **NT-ASGD**, the
# non-monotonically triggered form, starts after the first epoch $e$ whose validation loss $\ell_e$
# is worse than the best from more than $n$ epochs before:
#
# $$
# \ell_e > \min(\ell_1, \dots, \ell_{e-n-1})
# $$
#
# Ignoring the last $n$ epochs, five in the authors' code, keeps one noisy validation from firing
# the trigger. We check both parts. The loss is the bowl $\lVert\theta\rVert^2 / 2$, whose gradient
# is $\theta$, and we add noise to that gradient.

# %%
valid_losses = [5, 4, 3, 3.5, 3.4, 3.3]  # with n = 2, only epoch 6 is compared with the 3
assert [is_nonmonotonic(valid_losses[:e], nonmono=2) for e in (4, 5, 6)] == [False, False, True]

torch.manual_seed(chapter.seed)
theta, mean_theta = torch.zeros(100), torch.zeros(100)
for k in range(1, 401):
    theta -= 0.5 * (theta + torch.randn(100))
    mean_theta += (theta - mean_theta) / k
note(f"Distance from the minimum: last iterate {theta.norm():.2f}, mean {mean_theta.norm():.2f}.")
assert mean_theta.norm() < theta.norm() / 5

# %% [markdown]
# ## Experiment: overfitting with and without regularization
#
# Now we train our own model twice on 200 toy sentences: once with all its masks and penalties, and
# once with none. The loop is truncated BPTT with gradient clipping. It uses Adam in place of SGD,
# to finish in seconds.
#
# **Predict before you read on.** Which model will have the lower *training* perplexity? What will
# each one's validation perplexity do as training goes on?


# %%
@torch.no_grad()
def compute_perplexity(model, token_ids):
    logits, _, _ = model.eval()(token_ids[None, :-1], [None])
    return cross_entropy(logits[0], token_ids[1:]).exp().item()


def train_language_model(model, train_ids, valid_ids, penalty_weight, epoch_count=40):
    """Train the one-layer `model`; return (training, validation) perplexity after each epoch."""
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    curve = []
    for _ in range(epoch_count):
        model.train()
        states = [None]  # each epoch starts from a zero state
        for inputs, labels in iter_windows(train_ids, batch_size=8, bptt_length=16):
            if inputs.size(1) < 2:  # TAR needs two steps
                continue
            logits, penalty, states = model(inputs, states)
            loss = cross_entropy(logits.flatten(0, 1), labels.flatten()) + penalty_weight * penalty
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), max_norm=0.25)
            optimizer.step()
        curve.append((compute_perplexity(model, train_ids), compute_perplexity(model, valid_ids)))
    return torch.tensor(curve)  # [epochs, 2]


vocabulary, train_ids = Vocabulary.from_words(tokenize_words(toy_text.train[:200]), 10_000)
train_ids = torch.from_numpy(train_ids).long()
valid_ids = torch.from_numpy(vocabulary.encode(tokenize_words(toy_text.valid))).long()
curves = {}
for name, probabilities, penalty_weight in [
    ("regularized", (0.1, 0.4, 0.5), 1.0),
    ("unregularized", (0.0, 0.0, 0.0), 0.0),
]:
    torch.manual_seed(chapter.seed)
    model = MinimalAWDLSTM(len(vocabulary), 64, 1, *probabilities)
    curves[name] = train_language_model(model, train_ids, valid_ids, penalty_weight)

assert curves["unregularized"][-1, 0] < curves["regularized"][-1, 0]  # training perplexity
assert curves["unregularized"][-1, 1] > 2 * curves["regularized"][-1, 1]  # validation perplexity

# %% tags=["hide-input"]
figure, axes = plots.create_figure(height=3.2)
for (name, curve), color in zip(curves.items(), (plots.BLUE, plots.ORANGE), strict=True):
    epochs = range(1, len(curve) + 1)
    axes.plot(epochs, curve[:, 1], color=color, label=f"{name}, validation")
    axes.plot(epochs, curve[:, 0], color=color, linestyle="--", label=f"{name}, training")
axes.set(xlabel="epoch", ylabel="perplexity")
plots.set_log_ticks(axes, [1, 3, 10, 30, 100, 300], "y")
figure.legend(loc="outside upper center", ncols=2)
chapter.show(
    figure,
    "overfitting",
    "Computed here. Without regularization, training perplexity falls further and validation "
    "perplexity rises.",
    alt="Four curves over 40 epochs. The unregularized model's training and validation curves "
    "move far apart. The regularized model's stay much closer.",
)
table(
    [
        {"model": name, "best": f"{curve[:, 1].min():.1f}", "last": f"{curve[-1, 1]:.1f}"}
        for name, curve in curves.items()
    ],
    "Computed here: validation perplexity at the best epoch and at the last.",
)

# %% [markdown]
# The unregularized model wins on the training text, by memorizing it, and becomes confidently wrong
# about any other. The regularized one can go on training without that collapse. Notice, though,
# that the gap between the two *best* epochs is far smaller than that between the last ones. Early
# stopping is a regularizer too, and a fair comparison must give it to both sides.
#
# ## Experiment: an ablation of AWD-LSTM
#
# An **ablation** removes one part at a time and trains again. To overfit real text in minutes, the
# recorded run keeps AWD-LSTM's regularizers, but has one layer of 128 units, a tenth of the Penn
# Treebank, about 28 epochs, and the Muon optimizer in place of SGD. So these perplexities are on a
# scale of their own. Each system is tested at its best validation.
#
# **Predict before you read on.** Which part will be missed most?

# %% tags=["hide-input"]
MINIATURE = {"preset": "awd-lstm", "layers": 1, "asgd_patience": 1, "softmax_sample": 2048}
MINIATURE |= {"optimiser": "muon", "learning_rate": 0.006, "normalise": True, "columns": 16}
ABLATIONS = {
    "no embedding dropout": {"word_dropout": 0.0},
    "no DropConnect": {"weight_dropout": 0.0},
    "no AR or TAR": {"ar": 0.0, "tar": 0.0},
    "no dropout on outputs": {"input_dropout": 0.0, "dropout": 0.0, "output_dropout": 0.0},
    "a new mask at each step": {"variational": False},
    "no tying": {"tie_embeddings": False},
    "fixed windows": {"variable_window": False},
    "no averaging": {"asgd": "off"},
}
ABLATIONS["none of them"] = {
    key: value for overrides in ABLATIONS.values() for key, value in overrides.items()
}
if chapter.scale != "toy":
    recipe, line_counts = PAPERS["awd-lstm"], (None, None)
    if chapter.scale == "laptop":
        recipe, line_counts = MINIATURE | {"width": 128, "window": 32, "epochs": 28}, (4000, 400)
    subset = text.cut(*line_counts)
    runs = {
        name: chapter.train_lm(subset, **recipe | overrides)
        for name, overrides in ({"AWD-LSTM": {}} | ABLATIONS).items()
    }
    scores = {name: perplexity(run.directory, subset.test) for name, run in runs.items()}
    scores["Monte Carlo dropout"] = perplexity(runs["AWD-LSTM"].directory, subset.test, samples=20)
    chapter.show_scores(chapter.perplexities("parts", scores, subset))
    for name in ("AWD-LSTM", "no averaging", "none of them"):
        chapter.record_curve(name, runs[name])

figure, (left, right) = plots.create_figure(2, height=3.2, width=8.5)
rows = chapter.recorded_rows("parts")
baseline = rows.pop("AWD-LSTM")["perplexity"]
ratios = {name: row | {"ratio": row["perplexity"] / baseline} for name, row in rows.items()}
plots.plot_intervals(left, ratios, "ratio")
left.axvline(1, color=plots.GREY, linestyle=":")
left.set(xlabel="test perplexity over AWD-LSTM's")
for name, curve in chapter.recorded()["curves"].items():
    values = [entry["valid"]["perplexity"] for entry in curve]
    right.plot(range(1, len(values) + 1), values, label=name)
right.set(xlabel="epoch", ylabel="validation perplexity", ylim=(1.1 * baseline, 2 * baseline))
right.legend()
chapter.show(
    figure,
    "parts",
    "Recorded. Together the parts matter. Of any single one, averaging is missed most.",
    alt="Left, perplexity ratios with confidence intervals: 1.19 with no regularizer, 1.06 without "
    "averaging, and near 1 for the rest. Right, the validation curves of three of the runs.",
)
chapter.show_recorded_scores("parts")

# %% [markdown]
# With none of the parts, the model is at its best after one epoch, and then memorizes its text.
# With all of them it improves for over twenty, and where the two lower curves part, averaging has
# begun.
#
# One label understates what was removed. "No dropout on outputs" turns off variational dropout
# everywhere, on the LSTM's *input* as well as on its output, so its 2% cannot be assigned to
# either.
#
# Take away any one kind of noise, and little changes. We do not reproduce the paper's finding that
# each part helps: a shared mask does no better than a new one at each step, and our model is 3%
# better *without* DropConnect. Two explanations are likely, and we tested neither. The kinds of
# noise may substitute for each other. And the probabilities were tuned for a model with over ten
# times the parameters, so together they may be too much for ours. An ablation says what a part adds
# *to this model, given the others*, and no more.
#
# The last row is Monte Carlo dropout. Gal and Ghahramani report a gain of a point or two with a
# thousand passes. With twenty, we lose two.
#
# ## Scale up
#
# `--scale full` trains Zaremba's two LSTMs and AWD-LSTM with the settings of their authors' code,
# and repeats the ablation at full size. We have not run it. This is the estimate for the three
# models:

# %%
print(estimate_paper_cost(PAPERS))

# %% [markdown]
# ```bash
# nmt lm train --data ptb --preset kneser-ney --out counts
# nmt lm train --train my-text.txt --minutes 10 --out my-lm
# nmt lm eval my-lm other-text.txt
# python chapters/11_ngrams_to_awd_lstm.py --scale full --dry-run
# ```
#
# ## Limits
#
# Each recorded row is one seed, and its confidence interval covers only the choice of test text.
# The five cells share a recipe that was lightly tuned for the LSTM, and a width but not a size: the
# SRU and Transformer-XL have three layers, and the others one. Their ranking after so few updates
# says which learns quickly, and not which would end best. The published figures are from the survey
# of Takase (2019) and the authors' code. They leave out the first of the 82,430 test words, which
# we score.
#
# All of this answers the problem of a small text and many epochs. With more text than you have time
# to train on, most of it is unnecessary.
#
# ## Summary
#
# - Perplexity is the exponential of the cross-entropy, and holds for one vocabulary only.
# - Kneser-Ney discounts every count, and interpolates with shorter histories that count distinct
#   contexts.
# - Truncated BPTT carries the hidden state across windows, but not its gradient. Clipping bounds
#   each update.
# - Variational dropout, embedding dropout and DropConnect all sample the weights once for a window.
# - NT-ASGD averages the iterates once validation stalls. In our ablation it was the part that
#   mattered most.
#
# ## Exercises
#
# 1. **Pencil.** A model gives three words the probabilities 1/2, 1/4 and 1/8. What is its
#    perplexity? Why is it not the mean of 2, 4 and 8?
# 2. **Counts.** From the worked count table, compute $p(\text{day} \mid \text{a})$ and
#    $p(\text{francisco} \mid \text{a})$. Check them against the library.
# 3. **Cheating.** Train a 3-gram with `vocab_size` 100, and again with all words. Which has the
#    lower perplexity, and which is the better model?
# 4. **DropConnect.** Show that from a zero state, the first step's output does not depend on the
#    mask, and the second's does.
# 5. **Open.** Why might dropout matter less to a model that trains for one epoch on a trillion
#    words?
#
# Worked answers are in the [solutions](solutions/11_ngrams_to_awd_lstm.py).
#
# ## Reading
#
# - Chen and Goodman (1998), *An Empirical Study of Smoothing Techniques for Language Modeling*. The
#   comparison that established modified Kneser-Ney.
# - Zaremba, Sutskever and Vinyals (2014), [*Recurrent Neural Network
#   Regularization*](https://arxiv.org/abs/1409.2329). Dropout between layers, and the baselines
#   that everyone used.
# - Gal and Ghahramani (2016), [*A Theoretically Grounded Application of Dropout in Recurrent Neural
#   Networks*](https://arxiv.org/abs/1512.05287). The variational derivation in full.
# - Merity, Keskar and Socher (2018), [*Regularizing and Optimizing LSTM Language
#   Models*](https://arxiv.org/abs/1708.02182). AWD-LSTM, with an ablation at full size.

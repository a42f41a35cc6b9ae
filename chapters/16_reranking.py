# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Reranking
#
# **The beam often holds a better translation than the one it returns. Can we pick it out?**
#
# We have other models score each candidate, and find the best way to weight those scores with an
# exact search. Then we try a way of choosing that needs no other model at all. By the end you will
# be able to:
#
# - measure how much an n-best list has to offer, with an oracle;
# - derive the noisy channel model, and say which errors each of its parts detects;
# - build a linear reranker, and the line search with which MERT tunes it for BLEU;
# - build minimum Bayes risk decoding, and say why its scores need careful reading.
#
# You need chapters 13, 14 and 15. The toy run takes under a minute, and the `laptop` run about
# twenty.

# %%
SCALE = "toy"  # or "laptop" or "full"; a script takes --scale

from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch
from sacrebleu import sentence_chrf

from nmt_core import Translator
from nmt_core.course import Chapter, diagrams, note, plots, table
from nmt_core.data.corpora import Corpus
from nmt_core.data.tokenizer import BOS, EOS, MASK
from nmt_core.devices import select_device
from nmt_core.evaluation import mert, oracle
from nmt_core.inference.loading import load_reranker
from nmt_core.models.serialization import ModelBundle
from nmt_core.search.mbr import compute_expected_utility

chapter = Chapter("16_reranking", SCALE)
corpus_name, settings = chapter.plan(
    toy=("toy", {"steps": 200, "width": 48, "valid_every": 200, "dropout": 0.0}),
    laptop=("multi30k", {"steps": 1200, "width": 64, "valid_every": 600}),
    full=("iwslt14-de-en", {"preset": "iwslt14", "steps": 25_000}),
    runs=9,
)
pair_count, monolingual_count, nbest_size = chapter.choose(
    toy=(400, 1200, 8), laptop=(4000, 12_000, 20), full=(40_000, 120_000, 100)
)
is_toy = chapter.scale == "toy"
tokenizer_settings = {"subword_type": "bpe"} if is_toy else {}

full_corpus = chapter.corpus(corpus_name, "de", "en")
if is_toy:
    full_corpus = replace(full_corpus, valid=full_corpus.valid[:80], test=full_corpus.test[:80])
corpus = replace(full_corpus, train=full_corpus.train[:pair_count])

# %% [markdown]
# ## N-best lists
#
# Beam search ends with several finished hypotheses, and normally we keep the first. The first $N$,
# with their scores, are an **n-best list**, and we call its entries *candidates*. Here is one from
# the bundled German-English model. The source means "The tired aunt is hiding a green bottle next
# to the church."

# %%
SOURCE = "Die müde Tante versteckt eine grüne Flasche neben der Kirche."
forward_model = Translator.load("de-en", device="cpu")
(nbest_list,) = forward_model.nbest([SOURCE], 8)
table(
    [
        {"rank": rank, "candidate": entry.text, "score": f"{entry.score:.3f}"}
        for rank, entry in enumerate(nbest_list, start=1)
    ],
    "Computed here. The score is the mean log-probability per token.",
)

# %% [markdown]
# The first candidate translates *Kirche* twice. The next few have the wrong preposition. Two good
# translations are there, but further down. So the search has done its job, and the ranking is at
# fault: the model gives a bad sentence a higher score than a good one. This is a **model error**,
# and a wider beam cannot repair it. The model that made the list has said all that it knows, and we
# need a second opinion.
#
# **Reranking**, or rescoring, orders the list again with the help of other models. It works because
# scoring is easier than searching. To guide a search, a model must give a distribution over the
# next token, from the left, in the same vocabulary as the others. To rerank, it need only return
# one number for a finished sentence. It may run from right to left, translate in the opposite
# direction or have its own tokenizer. And it can score all positions in one pass, since the tokens
# are known.

# %% tags=["hide-input"]
chapter.show(
    diagrams.draw_reranking(),
    "reranking",
    "One model searches, and any number of others score. MERT chooses the weight of each.",
    alt="Beam search produces an n-best list. Five features are computed for each candidate, "
    "multiplied by weights from MERT, and the candidate with the highest sum is selected.",
)

# %% [markdown]
# ## The noisy channel model
#
# Which second opinion should we ask for? The oldest answer comes from Bayes' rule. For a source $x$
# and a candidate $y$,
#
# $$
# \hat{y} = \arg\max_y\; p(y \mid x)
# = \arg\max_y\; \frac{p(x \mid y)\, p(y)}{p(x)}
# = \arg\max_y\; \big[\log p(x \mid y) + \log p(y)\big]
# $$
#
# where $p(x)$ drops out because it is the same for every candidate. This is the **noisy channel
# model**. Imagine that the writer thought of an English sentence $y$, and that a noisy channel
# turned it into the German $x$. To recover the message we need to know what people say, and what
# the channel does. The first is a language model, $p(y)$. The second is the **channel model**
# $p(x \mid y)$, which is just the backward model of chapter 14. Statistical machine translation was
# built on this factorisation, and Yee et al. (2019) apply it to Transformers.
#
# The two factors divide the work. The language model judges **fluency**, whether the candidate is
# good English, and can be trained on monolingual data. The channel model judges **adequacy**,
# whether it says what the source says. It must generate every token of the source from the
# candidate. If the candidate has dropped *müde*, nothing explains that token, and its probability
# is tiny. A forward model has no such duty: it can skip a source word and go on with a fluent
# sentence.
#
# ### Right-to-left and masked language model scores
#
# The WMT20 system used six kinds of scorer, which add chapter 15's right-to-left (R2L) models and
# chapter 13's masked language model:
#
# | Scorer | Value | What it should detect |
# |---|---|---|
# | forward | $\log p(y \mid x)$ | the errors of one seed |
# | forward R2L | the same, factored from the right | a poor ending |
# | backward | $\log p(x \mid y)$ | an omission or a wrong word |
# | backward R2L | the same, factored from the right | the same |
# | LM | $\log p(y)$ | bad English |
# | masked LM | $\operatorname{PLL}(y)$ | a token at odds with either side |
#
# A masked language model does not define the probability of a sentence. It predicts one token from
# all the others. So we mask each of the $T$ tokens in turn, and add up the log-probabilities. With
# $y_{\setminus t}$ for the sentence with token $t$ masked, the **pseudo-log-likelihood** (Salazar
# et al. 2020) is
#
# $$
# \operatorname{PLL}(y) = \sum_{t=1}^{T} \log p(y_t \mid y_{\setminus t})
# \qquad \text{in place of} \qquad
# \log p(y) = \sum_{t=1}^{T} \log p(y_t \mid y_{<t})
# $$
#
# The left sum is not an instance of the chain rule, so it is not the log of any normalised
# distribution. For ranking, that does not matter. The cost does: it takes $T$ passes, where the
# causal model takes one.
#
# Every token adds a negative term to such a sum, so it favours short sentences. The library
# therefore divides each score by the number of tokens that were scored, counting EOS.
#
# ### Build it: the scorers
#
# We use the bundled English-German model as the channel model, and train the two language models on
# the English of chapter 14. To the training loop, each is a translation model that ignores its
# source.

# %%
english_pairs = [(line, line) for _, line in full_corpus.train[: pair_count + monolingual_count]]
english_valid = [(line, line) for _, line in corpus.valid]
english_corpus = Corpus("en", "en", english_pairs, english_valid, [])
lm_directories = [
    chapter.train(english_corpus, **settings | {"preset": preset}, **tokenizer_settings).directory
    for preset in ("transformer-lm", "masked-lm")
]
causal_lm, masked_lm = (ModelBundle.load(directory) for directory in lm_directories)
channel_model = ModelBundle.load("en-de")


def average_label_log_probs(log_probs, labels):
    """Return the mean of `log_probs` [T, V] at the ids `labels` [T]."""
    return log_probs.gather(1, labels[:, None]).mean().item()


@torch.no_grad()
def score_channel(bundle, source, candidate):
    """Return log p(source | candidate) per source token."""
    source_ids, candidate_ids = bundle.text.tokenizer.encode([source, candidate])
    encoder_input_ids = torch.tensor([[*candidate_ids, EOS]])  # the candidate is the input
    hidden = bundle.model(encoder_input_ids, torch.tensor([[BOS, *source_ids]]))[0]  # [S, D]
    return average_label_log_probs(bundle.model.head(hidden), torch.tensor([*source_ids, EOS]))


@torch.no_grad()
def score_causal_lm(bundle, candidate):
    """Return log p(candidate) per token."""
    (ids,) = bundle.text.tokenizer.encode([candidate])
    hidden = bundle.model.extract_features(torch.tensor([[BOS, *ids]]))[0]  # [T, D]
    return average_label_log_probs(bundle.model.head(hidden), torch.tensor([*ids, EOS]))


@torch.no_grad()
def score_masked_lm(bundle, candidate):
    """Return the pseudo-log-likelihood of `candidate` per token."""
    (ids,) = bundle.text.tokenizer.encode([candidate])
    labels = torch.tensor([*ids, EOS])  # [T]
    is_masked = torch.eye(len(labels), dtype=torch.bool)  # [T, T]: copy t masks position t
    input_ids = torch.where(is_masked, MASK, labels)  # [T, T], a batch of T copies
    hidden = bundle.model.extract_features(input_ids)[is_masked]  # [T, D]
    return average_label_log_probs(bundle.model.head(hidden), labels)


def compute_scorer_features(source, candidate):
    """Return the three scores of `candidate` as a translation of `source`, by feature name."""
    return {
        "backward": score_channel(channel_model, source, candidate),
        "LM": score_causal_lm(causal_lm, candidate),
        "masked LM": score_masked_lm(masked_lm, candidate),
    }


# %% [markdown]
# Each function encodes the text with its own model's tokenizer. Reranking passes text between
# models, and never token ids.
#
# Let us see whether the scorers divide the work as promised. We damage a correct translation in
# three ways, and subtract its scores from those of each damaged version. A number well below zero
# means that the scorer has detected the error.

# %%
SHORT_SOURCE = "Die alte Frau kauft ein rotes Auto."
CORRECT = "The old woman buys a red car."
DAMAGED = {
    "omission": "The woman buys a car.",
    "wrong word": "The old man buys a red car.",
    "word order": "The old woman a red car buys.",
}
correct_scores = compute_scorer_features(SHORT_SOURCE, CORRECT)
score_changes = {}
for error, candidate in DAMAGED.items():
    scores = compute_scorer_features(SHORT_SOURCE, candidate)
    score_changes[error] = {name: scores[name] - correct_scores[name] for name in scores}

assert score_changes["omission"]["backward"] < score_changes["omission"]["LM"]
assert score_changes["word order"]["LM"] < score_changes["word order"]["backward"]

# %% tags=["hide-input"]
table(
    [
        {"error": error, "candidate": DAMAGED[error]}
        | {name: f"{change:+.2f}" for name, change in changes.items()}
        for error, changes in score_changes.items()
    ],
    "Computed here: the change in each score, in nats per token.",
)

# %% [markdown]
# The channel model objects to the omission and to the wrong word, since it cannot get the source
# back. It hardly minds the word order, because all the words are there. The language models are the
# reverse. They have no source, so a man is as good as a woman and a shorter sentence is no worse,
# but the misplaced verb is very improbable. Neither kind would do as a judge alone.
#
# ## The linear reranker
#
# Bayes' rule gives both factors a weight of one, and leaves out the forward model. That would be
# right if the models were exact. They are not, so we treat each score as a **feature** $f_k(x, y)$,
# a number that describes a candidate, and give it a weight $w_k$. The reranker selects from the
# n-best list $\mathcal{Y}(x)$ the candidate with the highest weighted sum of its $F$ features:
#
# $$
# \hat{y}(x; w) = \arg\max_{y \in \mathcal{Y}(x)}\; \sum_{k=1}^{F} w_k\, f_k(x, y)
# $$
#
# Since the features are mostly log-probabilities, this is known as a **log-linear model**. In the
# code it is `features @ weights`, with shapes [N, F] and [F]. Besides the scorers we use two more
# features. One is the search's own score, so that the reranker can always fall back on the original
# order. The other is the candidate's length divided by the source's, with which it can correct a
# bias towards short or long output. Only the ratios of the weights matter: doubling them all
# changes no choice.
#
# For example, let candidate A have a search score of −0.4 and a backward score of −1.0, and let B
# have −0.5 and −0.6. With the weights (1, 0), A wins. With (1, 0.5), A has −0.9 and B has −0.8, so
# B wins. They change places where $-0.4 - w = -0.5 - 0.6\,w$, at a backward weight of $w = 0.25$.
# Remember that crossing: the tuning algorithm is built from such points.


# %%
def build_feature_matrix(source, hypotheses, tokenizer):
    """Return the features [N, F] of `hypotheses`: search score, three scorers, length ratio."""
    (source_ids,) = tokenizer.encode([source])
    rows = []
    for hypothesis in hypotheses:
        scores = compute_scorer_features(source, tokenizer.decode(hypothesis.tokens))
        rows.append([hypothesis.score, *scores.values(), len(hypothesis.tokens) / len(source_ids)])
    return np.array(rows)


def rerank_candidates(candidates, features, weights):
    """Return the N `candidates` in descending order of `features` [N, F] @ `weights` [F]."""
    return [candidates[index] for index in np.argsort(-(features @ weights))]


reranker = load_reranker(["de-en"], ["en-de", *lm_directories], torch.device("cpu"), nbest=8)
(candidates,) = reranker.generate_line_candidates([SOURCE])
example_features = build_feature_matrix(SOURCE, candidates.hypotheses, forward_model.tokenizer)
torch.testing.assert_close(example_features, candidates.features, atol=1e-4, rtol=0)

example_weights = {"search": 1.0, "backward": 1.0, "LM": 0.0, "masked LM": 0.0, "length": -1.0}
reranked = rerank_candidates(candidates.texts, example_features, list(example_weights.values()))
system = Translator(replace(reranker, weights=example_weights), reranker.text)
assert reranked == [entry.text for entry in system.nbest([SOURCE], 8)[0]]

# %% tags=["hide-input"]
features_by_text = dict(zip(candidates.texts, example_features, strict=True))
table(
    [
        {
            "old rank": candidates.texts.index(text) + 1,
            "candidate": text,
            "search": f"{features_by_text[text][0]:.2f}",
            "backward": f"{features_by_text[text][1]:.2f}",
            "length": f"{features_by_text[text][-1]:.2f}",
        }
        for text in reranked
    ],
    "Computed here: the list in the order of search + backward − length.",
)

# %% [markdown]
# Our features and our order are the library's. The correct translation has come to the top. Read
# the backward column to see why it took two features. The channel model penalises the candidates
# that lose *neben*, but its two best scores go to candidates with two churches: it asks whether the
# source can be recovered, and extra words do not prevent that. The negative weight on the length is
# what removes them.
#
# The library's [`Reranker`](../nmt_core/inference/reranking.py) scores in batches, through
# [scoring.py](../nmt_core/inference/scoring.py), and works out each scorer's role from its
# architecture and its languages. In transformers, `generate` returns an n-best list if you set
# `num_beams` and `num_return_sequences`. In fairseq, `SequenceScorer` scores given translations,
# and `examples/noisychannel` has a reranker.
#
# ## The oracle: how much is there to gain?
#
# We chose those weights by hand, for one sentence. Before tuning them, ask what a perfect reranker
# would get. The **oracle** selects from each list with the reference in hand, so as to maximise
# BLEU. It is no system, but an upper bound: if it is barely above the first candidate, no reranker
# can help.
#
# We will score many selections, and that must be fast. Recall from chapter 3 that corpus BLEU
# depends on only ten counts: the lengths of the hypothesis and of the reference, and for each order
# from 1 to 4, the number of matching n-grams and of all n-grams. These are its **sufficient
# statistics**, and they add up over sentences. So we compute the vector $c(y)$ once for each
# candidate. The BLEU of any selection $\hat{y}_1, \dots, \hat{y}_S$ for $S$ sentences is then
#
# $$
# \operatorname{BLEU}\Big(\sum_{s=1}^{S} c(\hat{y}_s)\Big)
# $$
#
# with no more work on text. In the code, `statistics` has the shape [S, N, 10], where S counts
# sentences. Note that this is not a mean of sentence scores, so the best candidate for one sentence
# depends slightly on the others. The library's oracle changes one selection at a time until nothing
# improves, which may end a little below the true maximum.
#
# At toy scale, the bundled model translates sentences of the toy grammar, and the three scorers are
# those above. The other scales train the small Transformer of chapter 14, and all six scorers.

# %% tags=["hide-input"]
translator = forward_model
if not is_toy:
    seed_runs = [chapter.train(corpus, seed=seed, **settings) for seed in chapter.list_seeds(4)]
    scorer_runs = [
        seed_runs[1],
        chapter.train(corpus, right_to_left=True, **settings),
        chapter.train(corpus.swap_languages(), **settings),
        chapter.train(corpus.swap_languages(), right_to_left=True, **settings),
    ]
    scorer_paths = [run.directory for run in scorer_runs] + lm_directories
    reranker = load_reranker([seed_runs[0].directory], scorer_paths, select_device(), nbest_size)
    translator = seed_runs[0].translator()

# %%
nbest_texts, features, statistics = {}, {}, {}
for split, pairs in {"valid": corpus.valid, "test": corpus.test}.items():
    sources, references = zip(*pairs, strict=True)
    candidate_lists = reranker.generate_line_candidates(sources)
    nbest_texts[split] = [entry.texts for entry in candidate_lists]
    features[split] = oracle.pad_candidate_lists([entry.features for entry in candidate_lists])
    statistics[split] = oracle.extract_bleu_statistics(nbest_texts[split], references, "en")


def compute_selection_bleu(statistics, selected_indices):
    """Return the corpus BLEU of the candidates `selected_indices` [S], from [S, N, 10] counts."""
    total = statistics[np.arange(len(statistics)), selected_indices].sum(axis=0)  # [10]
    return float(oracle.compute_bleu(total))


sizes = [size for size in (1, 2, 4, 8, 20, 100) if size <= nbest_size]
curves = {"oracle": [], "at random": []}
for size in sizes:
    top_statistics = statistics["valid"][:, :size]
    oracle_indices = oracle.select_oracle_candidates(top_statistics)
    curves["oracle"].append(compute_selection_bleu(top_statistics, oracle_indices))
    expected_total = top_statistics.mean(axis=1).sum(axis=0)  # of a uniformly random selection
    curves["at random"].append(float(oracle.compute_bleu(expected_total)))

# %% tags=["hide-input"]
oracle_row = chapter.record("lists", corpus, "valid", experiment="oracle", sizes=sizes, **curves)
rows_by_title = {"computed here": oracle_row, "recorded": chapter.recorded_rows("oracle")["lists"]}
figure, panels = plots.create_figure(2, height=2.7)
for axes, (title, row) in zip(panels, rows_by_title.items(), strict=True):
    for label in curves:
        axes.plot(row["sizes"], row[label], marker="o", label=label)
    plots.set_log_ticks(axes, row["sizes"])
    axes.set(xlabel="candidates", ylabel="validation BLEU", title=title)
panels[0].legend()
chapter.show(
    figure,
    "oracle",
    "Every doubling of the list raises the oracle's BLEU, and lowers that of a random choice.",
    alt="Two plots of BLEU against the size of the n-best list. In both, the oracle rises "
    "steadily, and random selection ends below the first candidate's score.",
)

# %% [markdown]
# A longer list has better candidates in it, and worse ones, so it helps only a reranker that can
# tell them apart. Do not expect to get near the oracle. Much of its gain is chance: of two good
# translations, it knows which one this reference happens to resemble.
#
# ## Minimum error rate training (MERT)
#
# We want the weights with the best BLEU on held-out pairs, which in this role are called the
# **tuning set**. The training pairs will not do, since the models have memorised them and would all
# look reliable. The objective is
#
# $$
# w^* = \arg\max_w\; \operatorname{BLEU}\Big(\sum_{s=1}^{S} c\big(\hat{y}(x_s; w)\big)\Big)
# $$
#
# Gradient descent is no use here. A small change in $w$ changes no selection, until suddenly it
# changes one. The objective is piecewise constant, like a staircase, and its gradient is zero
# wherever it exists.
#
# **Minimum error rate training** (Och 2003), or MERT, turns this to its advantage. Choose a
# direction $u$, and consider all the weights $w + \gamma u$ for a step size $\gamma$. Finding the
# best $\gamma$ is a **line search**. Along that line, each candidate's score is
#
# $$
# (w + \gamma u) \cdot f(x, y) = \underbrace{w \cdot f(x, y)}_{\text{intercept } a_y}
# + \gamma\, \underbrace{u \cdot f(x, y)}_{\text{slope } b_y}
# $$
#
# which is a straight line in $\gamma$. The selected candidate is the one whose line is on top. The
# pieces that are on top form the **upper envelope**, and the selection changes only at its corners.
# Far to the left, the line with the smallest slope is highest. From a current line $i$, only a
# steeper line $j$ can take over, and it does so at
#
# $$
# \gamma_{ij} = \frac{a_i - a_j}{b_j - b_i}
# $$
#
# So we move to whichever steeper line crosses first, and repeat until none is left.
#
# Try it on the four lines $-\gamma$, $2$, $2\gamma - 2$ and $\gamma - 5$. We start on $-\gamma$.
# The other three cross it at $-2$, $2/3$ and $2.5$, so the constant line takes over at
# $\gamma = -2$. The remaining two cross that at $2$ and $7$, so $2\gamma - 2$ takes over at
# $\gamma = 2$. Nothing is steeper. The fourth candidate is never selected, whatever the step size.
#
# ### Build it: the line search


# %%
def find_upper_envelope(intercepts, slopes):
    """Return (gamma, index) for each line that becomes the highest, from gamma = -inf upwards."""
    indices = range(len(slopes))
    current = min(indices, key=lambda index: (slopes[index], -intercepts[index]))
    envelope = [(-np.inf, current)]
    while steeper := [index for index in indices if slopes[index] > slopes[current]]:
        crossings = [
            ((intercepts[current] - intercepts[index]) / (slopes[index] - slopes[current]), index)
            for index in steeper
        ]
        gamma, current = min(crossings)
        envelope.append((gamma, current))
    return envelope


intercepts, slopes = np.array([0.0, 2, -2, -5]), np.array([-1.0, 0, 2, 1])
assert find_upper_envelope(intercepts, slopes) == [(-np.inf, 0), (-2, 1), (2, 2)]

# %% [markdown]
# Each sentence has its own envelope, with at most $N - 1$ corners. Pooled and sorted, the corners
# of all sentences divide the $\gamma$ axis into intervals, and within one interval no selection
# changes. We sweep from left to right with a running total of the statistics. At each corner, we
# subtract the counts of the candidate that loses its place, and add those of the one that takes it.
# That gives the exact BLEU of every interval. We return the middle of the best one, as far as
# possible from both of its ends.


# %%
def compute_bleu_by_interval(features, statistics, weights, direction):
    """Return the lower bound of each interval of gamma, and the corpus BLEU on it."""
    deltas = defaultdict(float)  # by gamma: the change [10] in the total statistics
    for sentence_features, sentence_statistics in zip(features, statistics, strict=True):
        envelope = find_upper_envelope(sentence_features @ weights, sentence_features @ direction)
        previous_statistics = 0
        for gamma, index in envelope:
            deltas[gamma] += sentence_statistics[index] - previous_statistics
            previous_statistics = sentence_statistics[index]
    lower_bounds = sorted(deltas)
    totals = np.cumsum([deltas[gamma] for gamma in lower_bounds], axis=0)  # [intervals, 10]
    return np.array(lower_bounds), oracle.compute_bleu(totals)


def search_line(features, statistics, weights, direction):
    """Return the weights [F] with the highest BLEU on the line `weights` + gamma `direction`."""
    lower_bounds, bleu_scores = compute_bleu_by_interval(features, statistics, weights, direction)
    corners = lower_bounds[1:]
    bounds = [corners[0] - 1, *corners, corners[-1] + 1]  # the outer intervals get a width of 1
    best_index = bleu_scores.argmax()
    return weights + direction * (bounds[best_index] + bounds[best_index + 1]) / 2


tuning_features, tuning_statistics = features["valid"], statistics["valid"]  # [S, N, F], [S, N, 10]
unit_vectors = dict(zip(reranker.feature_names, np.eye(len(reranker.feature_names)), strict=True))
line = tuning_features, tuning_statistics, unit_vectors["search"], unit_vectors["backward"]
torch.testing.assert_close(search_line(*line), mert.line_search(*line))

# An independent check: select candidates afresh at each point of a grid.
lower_bounds, bleu_scores = compute_bleu_by_interval(*line)
grid = np.linspace(-1, 3, 9) + 0.01
grid_scores = []
for gamma in grid:
    model_scores = tuning_features @ (unit_vectors["search"] + gamma * unit_vectors["backward"])
    grid_scores.append(compute_selection_bleu(tuning_statistics, model_scores.argmax(axis=1)))
assert np.allclose(grid_scores, bleu_scores[np.searchsorted(lower_bounds, grid) - 1])

# %% tags=["hide-input"]
figure, (left, right) = plots.create_figure(2, height=2.9)
gammas = np.linspace(-5, 5, 101)
line_scores = intercepts[:, None] + slopes[:, None] * gammas
left.plot(gammas, line_scores.max(axis=0), color=plots.GREY, linewidth=7, alpha=0.3)
left.plot(gammas, line_scores.T)
left.set(xlabel="γ", ylabel="model score", title="one sentence, four candidates", ylim=(-6, 8))
right.step(lower_bounds[1:], bleu_scores[1:], where="post")
right.plot(grid, grid_scores, "o", color=plots.RED, markersize=4)
right.set(xlabel="γ, the weight of the backward model", ylabel="tuning BLEU", title="all sentences")
right.set(xlim=(-1.1, 3.1), ylim=(min(grid_scores) - 1, bleu_scores.max() + 1))
chapter.show(
    figure,
    "mert",
    "Left: the upper envelope of the worked example, in grey. Right, computed here: one sweep "
    "gives BLEU for every step size, and the grid's dots lie on it.",
    alt="Left, four straight lines whose maximum has corners at minus two and two. Right, a "
    "jagged step function of BLEU against the backward model's weight, with nine dots on it.",
)

# %% [markdown]
# A grid samples this curve, and may miss a peak. The sweep sees all of it. Negative weights are
# bad, and the small steps on the right are mostly accidents of these few sentences. The gain along
# this one axis is small, because the channel model alone favours long candidates. As in our
# example, it needs the length feature beside it.
#
# The search is exact along one line only. The library's
# [`run_mert`](../nmt_core/evaluation/mert.py) repeats it along each axis and along random
# directions, until none helps. The surface has many local maxima, so it also restarts from several
# random weights. One start always has all its weight on the search's score, so on the tuning set
# MERT can never do worse than no reranking.
#
# ## Experiment: which features count?
#
# We tune on the validation lists, and apply the weights to the test lists. Each scorer is tried
# alone, beside the search's score and the length, and then all together.
#
# **Predict before you read on.** Which single scorer will help most? Will the gain be larger on the
# tuning set or on the test set?


# %%
def select_test_texts(selected_indices):
    """Return the text of the candidate at `selected_indices` [S] in each test list."""
    lists_and_indices = zip(nbest_texts["test"], selected_indices, strict=True)
    return [texts[index] for texts, index in lists_and_indices]


all_label = "All three" if is_toy else "All six"
feature_sets = {"+ length": []} | {f"+ {name}": [name] for name in reranker.scorers}
feature_sets[all_label] = list(reranker.scorers)

hypotheses = {"Search alone": [texts[0] for texts in nbest_texts["test"]]}
tuned_bleu = {"Search alone": compute_selection_bleu(tuning_statistics, 0)}
for label, scorer_names in feature_sets.items():
    columns = [reranker.feature_names.index(name) for name in ("search", *scorer_names, "length")]
    weights = mert.run_mert(tuning_features[..., columns], tuning_statistics, seed=chapter.seed)
    tuning_indices = (tuning_features[..., columns] @ weights).argmax(axis=1)
    tuned_bleu[label] = compute_selection_bleu(tuning_statistics, tuning_indices)
    hypotheses[label] = select_test_texts((features["test"][..., columns] @ weights).argmax(axis=1))
assert min(tuned_bleu.values()) == tuned_bleu["Search alone"]

# %% tags=["hide-input"]
if not is_toy:
    hypotheses["Ensemble of four"] = Translator.load([run.directory for run in seed_runs])
hypotheses["Oracle"] = select_test_texts(oracle.select_oracle_candidates(statistics["test"]))
rows = chapter.evaluate("features", hypotheses, corpus, tuned_bleu=tuned_bleu)
chapter.show_scores(rows, "tuned_bleu")
assert rows["Search alone"]["bleu"] < rows[all_label]["bleu"]

# %% [markdown]
# Reranking improves sentences on which it was not tuned. The language models do much of the work,
# for a reason that you should know. They were trained on the toy grammar's English, and the bundled
# translation model was not. So they know that this domain says *shop* and not *store*, and
# reranking acts as domain adaptation. The column "tuned bleu" is for other sentences than the test
# scores, so compare its gains and not its level. It is an optimistic estimate, since MERT fits the
# accidents of the tuning set too. Exercise 2 shows how far that can go.
#
# ## Scale up: six scorers on Multi30k
#
# In the recorded run, the translation models are trained on chapter 14's 4,000 pairs, and the lists
# have 20 candidates. Six scorers are six more models to train, so we also compare with an ensemble,
# as in chapter 15.

# %% tags=["hide-input"]
recorded = chapter.recorded_rows("features")
figure, axes = plots.create_figure(height=3.1, width=6.5)
plots.plot_bleu_deltas(axes, {label: row for label, row in recorded.items() if label != "Oracle"})
chapter.show(
    figure,
    "gains",
    "Recorded, with 95% confidence intervals. Each scorer helps, and all six help most.",
    alt="BLEU gains over the search alone. The length gains nothing, each single scorer and the "
    "ensemble gain between a half and two points, and all six together about three.",
)
chapter.show_recorded_scores("features", "tuned_bleu")

search_row, all_row = recorded["Search alone"], recorded["All six"]
note(
    f"All six gain {all_row['tuned_bleu'] - search_row['tuned_bleu']:.1f} BLEU on the tuning set, "
    f"and {all_row['bleu'] - search_row['bleu']:.1f} on the test set. The oracle gains "
    f"{recorded['Oracle']['bleu'] - search_row['bleu']:.1f}."
)

# %% [markdown]
# Every scorer helps, and the six together gain nearly twice what the best one does alone, which
# suggests that they detect different errors. The length does nothing by itself: the search's score
# is already normalised for it. The metrics also disagree in a telling way. The backward models gain
# more in chrF, which weights recall, and the language model gains more in BLEU. That is what we
# would expect from a judge of adequacy and a judge of fluency.
#
# Three cautions apply.
#
# - **The baseline is weak.** On the same pairs, chapter 15's single, wider RNN is recorded at 29.76
#   BLEU with plain beam search. That is above all seven models here together, by more than the 0.6
#   that chapter 15's other version of the library adds to the baseline. A weak first model leaves
#   the scorers much to correct.
# - **Each model is one run.** We have not measured the standard deviation between seeds in this
#   setting, so, as chapter 3 advises, assume at least 0.5 BLEU. The confidence intervals do not
#   include it. The order of the single scorers is not established.
# - **The ensemble is not an equal control.** It has four models against seven, and none of them has
#   seen the 12,000 monolingual lines on which the language models were also trained.
#
# ## Minimum Bayes risk decoding
#
# So far we have mended the model's ranking with other models. But perhaps we asked the wrong
# question. Beam search looks for the single most probable sentence, which is called **maximum a
# posteriori** decoding, or MAP. Yet probability is spread over countless wordings, and even the
# most probable has only a little of it. That one may be an oddity, with nothing like it nearby,
# while most of the probability lies on a family of similar sentences (Eikema and Aziz 2020).
#
# Suppose that we believe the model, so that the reference is a sample $r$ from $p(\cdot \mid x)$.
# And suppose that a hypothesis $h$ will be marked by a **utility function** $U(h, r)$, such as
# sentence-level chrF. Then we should choose the hypothesis with the highest expected utility. That
# is **minimum Bayes risk** decoding, or MBR; the risk is the negative of the expected utility. We
# cannot sum over all sentences, so we draw $N$ samples $r_1, \dots, r_N$ from the model. They serve
# both as the candidates and as **pseudo-references**:
#
# $$
# \hat{y} = \arg\max_{h}\; \mathbb{E}_{r \sim p(\cdot \mid x)}\, U(h, r)
# \;\approx\; \arg\max_{h \in \{r_1, \dots, r_N\}}\; \frac{1}{N} \sum_{j=1}^{N} U(h, r_j)
# $$
#
# In words: return the sample that is most like the others. Duplicates must stay in the sum, since
# frequency is how the samples express probability.
#
# ### Build it: expected utility


# %%
def estimate_expected_utilities(samples):
    """Return each distinct sample's mean chrF, with all `samples` as pseudo-references."""
    utilities = {}
    for hypothesis in dict.fromkeys(samples):
        scores = [sentence_chrf(hypothesis, [reference]).score for reference in samples]
        utilities[hypothesis] = sum(scores) / len(samples)
    return utilities


samples = ["Hello.", "Hello.", "A dog runs.", "A dog runs fast.", "The dog runs."]
utilities = estimate_expected_utilities(samples)
torch.testing.assert_close(utilities, compute_expected_utility(samples))
assert min(utilities, key=utilities.get) == "Hello."
table([{"sample": text, "expected chrF": f"{value:.1f}"} for text, value in utilities.items()])

# %% [markdown]
# "Hello." is the mode, with two samples in five, and it comes last. It scores 100 against itself
# twice and almost nothing against the rest, for a mean of about 40. The other three are each less
# probable, but they support one another.
#
# The cost is $N$ samples and $N^2$ evaluations of the utility for each sentence. The library
# computes the whole chrF matrix with a few matrix products. It draws the samples by epsilon
# sampling, which removes tokens with a probability below 0.02, so that few samples are ruined by
# one absurd token.
#
# **Predict before you read on.** One sample is a poor translation. Can the best of several, chosen
# with no reference, beat beam search?

# %%
translator.warn = lambda message: None  # a sample can reach the maximum output length
searches = {"Beam search": {}, "One sample": {"epsilon": 0.02}}
for sample_count in chapter.choose(toy=[8], laptop=[8, 64], full=[8, 64]):
    searches[f"MBR over {sample_count}"] = {"mbr": sample_count}

test_sources = [source for source, _ in corpus.test]
hypotheses = {
    label: translator.translate(test_sources, seed=chapter.seed, **search_settings)
    for label, search_settings in searches.items()
}
rows = chapter.evaluate("mbr", hypotheses, corpus)
assert rows[f"MBR over {sample_count}"]["chrf"] > rows["One sample"]["chrf"]
chapter.show_scores(rows)
chapter.show_recorded_scores("mbr")

# %% [markdown]
# In both tables, MBR recovers much of the chrF that a single sample loses. Eight samples are few,
# so for the comparison with beam search, look at the recorded run. (This beam has the default size,
# so its scores differ a little from "Search alone" above.) With 64 samples, MBR beats beam search
# by two points of chrF, and trails it by two of BLEU. It has given us just what we asked for, which
# is not the same as a better translation. A system that selects by a metric will look good on that
# metric, so always judge MBR with another one too.
#
# ## Reranking with your own models
#
# `nmt rerank` tunes the weights and saves them with the models, as a system that translates like
# any model.
#
# ```bash
# nmt rerank forward --scorers r2l backward lm --valid tune.de tune.en --out reranked
# nmt translate reranked --input test.de
# nmt translate forward --mbr 64 --input test.de
# python chapters/16_reranking.py --scale full --dry-run
# ```
#
# The last line prints the plan and the cost of this chapter on a GPU, which we have not run.
#
# ## Limits
#
# A reranker can only choose among what the search found, and a beam's candidates are much alike. If
# all of them mistranslate a word, so will the output. The stronger the first model, the less is
# left to gain: in a talk by its first author, the WMT20 system gains from 0.2 to 1.0 BLEU by
# reranking an ensemble of large models. Every scorer must run on every candidate at test time.
#
# MERT tunes for one metric on one set. It will learn that set's typical length along with
# everything else, and it is reliable only for a handful of features. MBR needs no tuning set, but
# it trusts the model's distribution: an error that most samples share is the consensus.
#
# ## Summary
#
# - Scoring is easier than searching, so any model can score the candidates of an n-best list.
# - The noisy channel model divides the score into adequacy, $p(x \mid y)$, and fluency, $p(y)$. A
#   log-linear model gives each score its own weight.
# - Along a line of weights, BLEU is piecewise constant. MERT finds every interval from the
#   sentences' upper envelopes.
# - Compute the oracle first, and report the gain on sentences that were not tuned on.
# - MBR prefers the typical sample to the most probable one. Evaluate it with a metric other than
#   its utility.
#
# ## Exercises
#
# 1. **Pencil.** By Bayes' rule, $\log p(y \mid x)$ is $\log p(x \mid y) + \log p(y)$ plus a
#    constant. So why does a backward model with a language model add anything to a forward one?
# 2. **Overfitting the tuning set.** Run MERT on ten sentences with twenty features that are pure
#    noise. What does it gain there, and what on other sentences?
# 3. **Another utility.** Give `compute_expected_utility` a utility that is 1 for equal strings and
#    0 otherwise. What does MBR become?
# 4. **Open.** All our features see one sentence. Design one that uses the sentence before.
#
# Worked answers are in the [solutions](solutions/16_reranking.py).
#
# ## Reading
#
# - Och (2003), [*Minimum Error Rate Training in Statistical Machine
#   Translation*](https://aclanthology.org/P03-1021/). The exact line search that we built.
# - Yee, Dauphin and Auli (2019), [*Simple and Effective Noisy Channel Modeling for Neural Machine
#   Translation*](https://arxiv.org/abs/1908.05731). Forward, channel and language models combined,
#   with Transformers.
# - Salazar, Liang, Nguyen and Kirchhoff (2020), [*Masked Language Model
#   Scoring*](https://arxiv.org/abs/1910.14659). The pseudo-log-likelihood as a feature for
#   reranking.
# - Eikema and Aziz (2020), [*Is MAP Decoding All You Need?*](https://arxiv.org/abs/2005.10283) Why
#   the mode is a poor summary of a translation model, and MBR as the alternative.

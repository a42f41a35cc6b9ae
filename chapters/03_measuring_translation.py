# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Measuring translation
#
# **One system scores half a point more than another. Is it better?**
#
# Every later chapter ends in a comparison, so we had better know what a score is and how far it can
# be trusted. Three things move a score while the method stays the same: the way that words are
# counted, the choice of test sentences, and the random seed. By the end of this chapter you will be
# able to:
#
# - compute BLEU and chrF from nothing, and say what each cannot see;
# - tell whether two published scores can be compared;
# - compute a confidence interval and a p-value with the paired bootstrap, and say what they mean;
# - judge whether a gain is larger than a change of seed could explain.
#
# You need chapter 1. The toy run takes under a minute, and the `laptop` run about seven minutes.

# %%
SCALE = "toy"  # or "laptop" or "full"; a script takes --scale

import math
import re
from collections import Counter
from dataclasses import replace
from itertools import combinations
from statistics import mean, stdev, variance

import numpy as np
import sacrebleu
from sacrebleu.significance import PairedTest
from sacrebleu.tokenizers.tokenizer_13a import Tokenizer13a

from nmt_core import Translator, compare, score
from nmt_core.course import Chapter, note, plots, table
from nmt_core.course.diagrams import Canvas, Role
from nmt_core.course.records import load_record, select_experiment_rows
from nmt_core.course.rows import compute_bleu_std
from nmt_core.evaluation.scores import DEFAULT_SEED

chapter = Chapter("03_measuring_translation", SCALE)
SHAPE = {"encoder_layers": 2, "decoder_layers": 1}
corpus_name, settings = chapter.plan(
    toy=("toy", SHAPE | {"steps": 100, "width": 48, "subword_type": "bpe", "valid_every": 100}),
    laptop=("multi30k", SHAPE | {"steps": 1000, "width": 96}),
    full=("iwslt14-de-en", {"preset": "iwslt14"}),
    runs=5,
)
corpus = chapter.corpus(corpus_name, "de", "en")
if chapter.scale == "toy":
    corpus = replace(corpus, train=corpus.train[:2000], valid=corpus.valid[:20])
sources, references = zip(*corpus.test, strict=True)

# %% [markdown]
# ## Where counting words fails
#
# A person can judge a translation, but not a thousand of them after every change to the code. So we
# pay once for a good translation of each test sentence, the **reference**, and measure how like it
# the system's output, the **hypothesis**, is. A function that does so is an automatic **metric**.
#
# To demand the very same sentence would fail nearly every good translation. Let us instead ask what
# fraction of the hypothesis's words occur in the reference. That is its **precision**. Here is an
# honest translation, and three ways to get full marks by cheating.

# %%
REFERENCE = "the old man feeds the ducks in the park"
HYPOTHESES = {
    "honest": "the old man is feeding the ducks in the park",
    "stutter": "the the the the the the the the the",
    "salad": "park the ducks old in the feeds man the",
    "timid": "the ducks in the park",
}

for label, hypothesis in HYPOTHESES.items():
    precision = mean(word in REFERENCE.split() for word in hypothesis.split())
    print(f"{label:8} {precision:4.0%}  {hypothesis}")

# %% [markdown]
# The only real translation scores lowest. **BLEU** (Papineni et al. 2002), the metric that the
# papers in this course report, is this precision with one repair for each cheat.
#
# ## BLEU: one repair for each cheat
#
# ### Clipped n-gram precision
#
# **Against the stutter, clip.** A word counts only as often as the reference holds it. That leaves
# three of the nine *the*, and a precision of 3/9.
#
# **Against the salad, count runs of words too.** The salad has all the right words, so no count of
# single words can expose it. A run of $n$ consecutive tokens is an **n-gram**: a unigram, a bigram,
# a trigram, a 4-gram. Unigrams check that the right things are said, and longer n-grams that they
# are said in the right order, at least locally. Of the salad's eight bigrams, only *the ducks* and
# *in the* survive.
#
# Let $C_\text{hyp}(g)$ and $C_\text{ref}(g)$ be how often the n-gram $g$ occurs in the hypothesis
# and in the reference. The two repairs together give the **modified n-gram precision**, where $g$
# runs over the n-grams of length $n$:
#
# $$
# p_n = \frac{m_n}{t_n}, \qquad
# m_n = \sum_g \min\left(C_\text{hyp}(g), C_\text{ref}(g)\right), \qquad
# t_n = \sum_g C_\text{hyp}(g)
# $$
#
# In the code, $m_n$ is `matches` and $t_n$ is `totals`. Work it out for the honest hypothesis,
# whose wrong words *is feeding* separate two correct stretches, of three words and of five:
#
# | $n$ | Matches in *the old man* | In *the ducks in the park* | $m_n$ | $t_n$ |
# |---|---|---|---|---|
# | 1 | 3 | 5 | 8 | 10 |
# | 2 | 2 | 4 | 6 | 9 |
# | 3 | 1 | 3 | 4 | 8 |
# | 4 | 0 | 2 | 2 | 7 |
#
# One wrong word spoils up to four 4-grams, so precision falls quickly with $n$. BLEU combines the
# four by their geometric mean, in which a relative change in any of them counts alike. An ordinary
# mean would be ruled by the unigrams.
#
# ### The brevity penalty
#
# **Against timidity, punish shortness.** The timid hypothesis says only what it is sure of, and all
# four of its precisions are perfect. The usual partner of precision is **recall**, the fraction of
# the reference that the hypothesis covers. But BLEU was designed for several references at once,
# and a translation should not have to cover them all. It compares lengths instead. If the
# hypothesis has $c$ words and the reference $r$, the **brevity penalty** is
#
# $$
# \text{BP} = \min\left(1, e^{1 - r/c}\right)
# $$
#
# With five words for nine, the timid hypothesis keeps $e^{-0.8} = 0.45$ of its score. A long
# hypothesis needs no penalty, since its extra words already lower its precision. Altogether,
#
# $$
# \text{BLEU} = 100 \cdot \text{BP} \cdot \left(\prod_{n=1}^{4} p_n\right)^{1/4}
# $$
#
# and the honest hypothesis gets
# $100 \cdot 1 \cdot (0.8 \cdot 0.667 \cdot 0.5 \cdot 0.286)^{1/4} = 52.5$.
#
# ### Build it
#
# Everything that the formula needs from a sentence is in ten counts, its **sufficient statistics**.
# So we write two functions: one gathers the counts, and one turns counts into a score.


# %%
def count_ngrams(tokens, n):
    return Counter(tuple(tokens[start : start + n]) for start in range(len(tokens) - n + 1))


def extract_statistics(hypothesis, reference):
    """Return c, r, the four m_n and the four t_n, for two lists of tokens."""
    matches, totals = [], []
    for n in (1, 2, 3, 4):
        hypothesis_counts = count_ngrams(hypothesis, n)
        clipped_counts = hypothesis_counts & count_ngrams(reference, n)  # & takes the minimum
        matches.append(clipped_counts.total())
        totals.append(hypothesis_counts.total())
    return np.array([len(hypothesis), len(reference), *matches, *totals])


def compute_bleu(statistics):
    c, r, matches, totals = statistics[0], statistics[1], statistics[2:6], statistics[6:]
    if not matches.all():
        return 0.0
    brevity_penalty = min(1, math.exp(1 - r / c))
    return 100 * brevity_penalty * math.prod(matches / totals) ** (1 / 4)


honest_statistics = extract_statistics(HYPOTHESES["honest"].split(), REFERENCE.split())
assert honest_statistics.tolist() == [10, 9, 8, 6, 4, 2, 10, 9, 8, 7]
assert round(compute_bleu(honest_statistics), 1) == 52.5

# %% tags=["hide-input"]
figure, axes = plots.create_figure(height=2.8)
tick_labels = []
for index, (label, hypothesis) in enumerate(HYPOTHESES.items()):
    counts = extract_statistics(hypothesis.split(), REFERENCE.split())
    matches, totals = counts[2:6], counts[6:]
    bars = axes.bar(index + np.arange(4) / 5, matches / totals, 0.18, color=plots.COLORS)
    axes.bar_label(bars, [f"{m}/{t}" for m, t in zip(matches, totals, strict=True)], size=8)
    tick_labels.append(f"{label}\nBLEU {compute_bleu(counts):.1f}")
axes.set_xticks(np.arange(4) + 0.3, tick_labels)
axes.set(ylabel="modified precision", ylim=(0, 1.1))
axes.legend(bars, [f"n = {n}" for n in (1, 2, 3, 4)], ncols=4, loc=(0.2, 1))
chapter.show(
    figure,
    "precisions",
    "Longer n-grams expose the stutter and the salad. Only the brevity penalty stops the timid.",
    alt="Four bars, the 1- to 4-gram precisions, for each hypothesis. They fall gradually for the "
    "honest one, drop to zero for the stutter and the salad, and are all 1 for the timid one.",
)

# %% [markdown]
# ### Corpus BLEU and sentence BLEU
#
# The honest hypothesis now wins. But notice that one precision of zero makes the whole product
# zero, and many a decent sentence has no matching 4-gram. So BLEU is defined for a whole test set.
# **Corpus BLEU** adds up the statistics of all sentences, and applies the formula once. That is not
# the mean of the sentences' scores: long sentences weigh more, and one that is a little short can
# be made up for by another that is a little long.
#
# Where a single sentence must be scored, as in [chapter 9](09_distillation.py), **sentence BLEU**
# replaces a zero count by a small positive one, which is called smoothing. With several references,
# an n-gram is clipped at its highest count in any one of them, and $r$ is the reference length
# closest to $c$.
#
# The library calls **sacreBLEU** (Post 2018), the implementation that the field has agreed on. Let
# us train a small translator, briefly, and check that all three of us get the same number. We
# borrow only sacreBLEU's rule for splitting off punctuation, which is named `13a`.

# %%
tokenizer_13a = Tokenizer13a()


def extract_corpus_statistics(hypotheses):
    """Return the statistics [N, 10] of the N test sentences."""
    rows = []
    for hypothesis, reference in zip(hypotheses, references, strict=True):
        tokens = tokenizer_13a(hypothesis).split(), tokenizer_13a(reference).split()
        rows.append(extract_statistics(*tokens))
    return np.array(rows)


run = chapter.train(corpus, **settings)
translator = Translator.load(run, quiet=True)  # no warnings about over-long translations
hypotheses = translator.translate(sources)
statistics = extract_corpus_statistics(hypotheses)
bleu = compute_bleu(statistics.sum(axis=0))
print(f"corpus BLEU {bleu:.2f}, mean over sentences {mean(map(compute_bleu, statistics)):.2f}")

library_score = score(hypotheses, references, "en")
assert math.isclose(bleu, library_score.bleu)
assert math.isclose(bleu, sacrebleu.corpus_bleu(hypotheses, [references]).score)

# %% [markdown]
# The scale runs from 0 to 100, but it is not a percentage of anything, and a faultless translation
# in other words falls far short of 100. A score means something only beside another on the same
# test set.
#
# ## chrF: the character n-gram F-score
#
# To BLEU, *feeding* is as far from *feeds* as *banana* is. That is hard on languages with many
# endings, where a nearly right word loses every n-gram that it is part of. **chrF** (Popović 2015)
# counts n-grams of characters instead, for $n$ from 1 to 6, with the spaces removed. It has no
# brevity penalty, for it uses recall itself. With $m_n$ and $t_n$ as before, and $r_n$ for the
# number of n-grams in the reference, all summed over the corpus, the mean precision and the mean
# recall are
#
# $$
# P = \frac{1}{6} \sum_{n=1}^{6} \frac{m_n}{t_n}, \qquad
# R = \frac{1}{6} \sum_{n=1}^{6} \frac{m_n}{r_n}
# $$
#
# They are combined in an **F-score**, a weighted harmonic mean, which is high only if both are:
#
# $$
# \text{chrF} = 100 \cdot \frac{(1 + \beta^2) \, P R}{\beta^2 P + R}
# $$
#
# The standard $\beta = 2$ favours recall, so that leaving something out costs more than adding
# something. Take *feed* against the reference *feeds*, and stop at bigrams. All four letters and
# all three bigrams match, so $P = 1$. The reference has five and four, so
# $R = (4/5 + 3/4) / 2 = 0.775$, and the score is 81. Counting words would have given 0.


# %%
def compute_chrf(hypotheses, references, max_order=6, beta=2):
    matches, hypothesis_totals, reference_totals = np.zeros((3, max_order))
    for hypothesis, reference in zip(hypotheses, references, strict=True):
        for index in range(max_order):
            hypothesis_counts = count_ngrams("".join(hypothesis.split()), index + 1)
            reference_counts = count_ngrams("".join(reference.split()), index + 1)
            matches[index] += (hypothesis_counts & reference_counts).total()
            reference_totals[index] += reference_counts.total()
            if reference_counts:  # sacreBLEU skips a reference that is shorter than n
                hypothesis_totals[index] += hypothesis_counts.total()
    precision = (matches / hypothesis_totals).mean()
    recall = (matches / reference_totals).mean()
    return 100 * (1 + beta**2) * precision * recall / (beta**2 * precision + recall)


assert round(compute_chrf(["feed"], ["feeds"], max_order=2)) == 81
chrf = compute_chrf(hypotheses, references)
assert math.isclose(chrf, library_score.chrf)
assert math.isclose(chrf, sacrebleu.corpus_chrf(hypotheses, [references]).score)

# %% [markdown]
# ## Look inside: what surface metrics cannot see
#
# Here are three more translations of our sentence. Rank them yourself before you look at the
# scores.

# %% tags=["hide-input"]
EDITS = {
    "a wrong ending": "the old man feed the ducks in the park",
    "the opposite": "the old man never feeds the ducks in the park",
    "a paraphrase": "in the park an elderly man is giving the ducks food",
}
rows = []
for label, line in EDITS.items():
    line_bleu = compute_bleu(extract_statistics(line.split(), REFERENCE.split()))
    columns = {"BLEU": f"{line_bleu:.0f}", "chrF": f"{compute_chrf([line], [REFERENCE]):.0f}"}
    rows.append({"change": label, "hypothesis": line} | columns)
table(rows, f"Computed here, without smoothing, against '{REFERENCE}'.")

# %% [markdown]
# chrF forgives the ending. But both metrics prefer a sentence that says the opposite to a correct
# one in other words. They know spelling, and nothing of meaning: every word weighs the same, and
# *never* is just one word. They are useful all the same, because over hundreds of sentences and
# between similar systems, the one that is more like the reference is usually the better one.
#
# ## Tokenization and the sacreBLEU signature
#
# We passed over a choice when we borrowed `13a`. Is *park.* one word or two? Is *The* the same as
# *the*? Papers have answered differently, and some have counted subwords. Here is the same output
# under each answer.


# %%
def split_punctuation(line):
    return re.findall(r"\w+|\S", line)


def split_subwords(line):
    return translator.tokenizer.convert_ids_to_tokens(translator.tokenizer.encode([line])[0])


TOKENIZATIONS = {
    "at spaces": str.split,
    "punctuation apart": split_punctuation,
    "and lower-cased": lambda line: split_punctuation(line.lower()),
    "subwords": split_subwords,
    "characters": lambda line: list("".join(line.split())),
}
results = {}
for label, tokenize in TOKENIZATIONS.items():
    tokenized_hypotheses = [" ".join(tokenize(line)) for line in hypotheses]
    tokenized_references = [" ".join(tokenize(line)) for line in references]
    results[label] = score(tokenized_hypotheses, tokenized_references, tokenizer="none")

# %% tags=["hide-input"]
rows = {
    label: chapter.record(label, corpus, "test", result, experiment="tokenisation")
    for label, result in results.items()
}
figure, (left, right) = plots.create_figure(2, height=2.4)
plots.plot_intervals(left, rows)
plots.plot_intervals(right, chapter.recorded_rows("tokenisation"))
left.set(title=f"{corpus_name}, computed here")
right.set(title="Multi30k, recorded", yticklabels=[])
chapter.show(
    figure,
    "tokenisation",
    "One set of translations, five scores, all called BLEU.",
    alt="BLEU under five tokenizations, on two corpora. On Multi30k four lie between 35 and 39, "
    "and characters give 61.",
)

# %% [markdown]
# Four characters cover far less than four words, so they are easy to match. Subwords can move the
# score either way, depending on the vocabulary. In the recorded run, merely splitting off the
# punctuation adds 2.5 points, which is more than most of the gains in this course.
#
# Hence the rule: systems output ordinary, detokenized text, and the scorer does the tokenizing.
# Every score carries a **signature** that says how. Scores with different signatures cannot be
# compared, and neither can the "tokenized BLEU" of an older paper be compared with ours.

# %%
print(library_score.bleu_signature)

# %% [markdown]
# That reads: one reference; case counts; all four n-gram orders are always used; the tokenizer is
# `13a`; a zero count is smoothed; and the version of sacreBLEU. The signature does not name the
# test set, so you must.
#
# The tokenizer has to suit the language. Japanese has no spaces, so `13a` takes each sentence for
# one word, and even a perfect translation has no 4-grams:

# %%
JAPANESE = ["おじいさんは公園でアヒルにえさをやります。"]
for name in ("13a", "char"):
    print(f"{name}: BLEU {score(JAPANESE, JAPANESE, tokenizer=name).bleu:.0f}")

# %% [markdown]
# Given the language `ja`, the library uses the word splitter MeCab, as the WMT competition does.
# chrF needs no tokenizer at all, which is one more reason to report it.
#
# ## Bootstrap resampling and confidence intervals
#
# We do not care about these particular test sentences. They are a sample, and we want to know how
# the system does on text of their kind. With another sample the score would differ, but by how
# much? For a mean there is a formula, but corpus BLEU is not a mean. And we cannot buy a thousand
# more test sets.
#
# The **bootstrap** makes them, by letting the test set stand in for all the text that it was
# sampled from. Draw $N$ sentences from our $N$, *with replacement*, so that some come twice and
# others not at all. Score that resample, and repeat. The resamples' scores vary about our score
# much as our score varies about the true one.

# %% tags=["hide-input"]
canvas = Canvas(250)
canvas.add_group(8, 8, 742, 205, "Three resamples of a test set of five sentences")
percentiles = canvas.add_block(670, 119, "2.5th and 97.5th\npercentiles", Role.ATTENTION)
for index, sample in enumerate(["2 5 2 1 4", "3 3 1 5 3", "4 1 5 5 2"]):
    y = 65 + 54 * index
    tokens = canvas.add_tokens(45, y, sample, Role.FIXED, spacing=36)
    rows_block = canvas.add_block(295, y, "their statistics", Role.LAYER, shape="[N, 10]")
    sum_block = canvas.add_block(420, y, "sum", Role.LINEAR, 70, shape="[10]")
    bleu_block = canvas.add_block(520, y, "BLEU", Role.OUTPUT, 70)
    canvas.connect_boxes(tokens[-1], rows_block, sum_block, bleu_block)
    canvas.add_arrow(bleu_block, percentiles)
canvas.add_footnote(
    "The numbers are sentence indices. A paired test gives both systems the same ones."
)
chapter.show(
    canvas.figure,
    "resampling",
    "The bootstrap translates nothing again: it only adds up rows of counts.",
    alt="Three lists of sentence indices, with repeats. Each selects rows of statistics, which are "
    "summed and scored. Percentiles of the scores give the confidence interval.",
)

# %% [markdown]
# Let $u_i$ be the statistics of sentence $i$ (a row of `statistics`), and $i_{k,1}, \dots, i_{k,N}$
# the random indices of resample $k$ (a row of `resample_indices`). Its score is
#
# $$
# b_k = \text{BLEU}\left(\sum_{j=1}^{N} u_{i_{k,j}}\right), \qquad k = 1, \dots, K
# $$
#
# We take $K = 1000$. The middle 95% of the $b_k$, from their 2.5th to their 97.5th percentile, is a
# 95% **confidence interval**, the pair of numbers that you have seen in brackets. The 95% describes
# the procedure: of many test sets, about 19 in 20 would give an interval that contains the system's
# true score.

# %%
generator = np.random.default_rng(DEFAULT_SEED)  # the library's seed, which is also sacreBLEU's
resample_indices = generator.integers(len(references), size=(1000, len(references)))  # [K, N]


def bootstrap_bleu(statistics):
    """Return the BLEU [K] of each resample of `statistics` [N, 10]."""
    return np.array([compute_bleu(statistics[indices].sum(axis=0)) for indices in resample_indices])


def compute_confidence_interval(samples):
    return np.percentile(samples, [2.5, 97.5])


interval = compute_confidence_interval(bootstrap_bleu(statistics))
print(f"BLEU {bleu:.2f}, 95% confidence interval {interval.round(2)}")
np.testing.assert_allclose(interval, library_score.bleu_interval)

# %% [markdown]
# The interval is a few points wide, and it narrows only with the square root of $N$. If that were
# the end of the story, few gains could ever be measured.
#
# ## The paired bootstrap, p-values and statistical significance
#
# Much of that width comes from the sentences, not from the system: a resample with many hard
# sentences lowers the score of every system. So to compare systems A and B, score both on the
# *same* resamples and subtract. What they have in common cancels. This is the **paired bootstrap**
# (Koehn 2004). We write $\delta$ (`delta`) for the difference on the real test set, and $\delta_k$
# (`resampled_deltas`) for that on resample $k$:
#
# $$
# \delta = \text{BLEU}_B - \text{BLEU}_A, \qquad \delta_k = b_k^B - b_k^A
# $$
#
# The percentiles of the $\delta_k$ are a confidence interval for the gain itself.
#
# A significance test puts the question the other way round. Suppose that the systems are equally
# good, which is the **null hypothesis**. How often would the choice of test sentences alone produce
# a difference as large as ours? That probability is the **p-value**. The $\delta_k$ scatter about
# $\delta$, so the values $\delta_k - \delta$ scatter about zero, as differences would under the
# null hypothesis. We count how many are at least as far from zero as $\delta$ is, in either
# direction:
#
# $$
# p = \frac{1 + \#\{k : |\delta_k - \delta| \ge |\delta|\}}{1 + K}
# $$
#
# For example, if $\delta = 0.5$, we count the resamples whose difference is at most 0 or at
# least 1. If there are 120, then $p = 121/1001 = 0.12$. The added 1 keeps a finite number of
# resamples from claiming $p = 0$. By custom, a difference with $p < 0.05$ is
# **statistically significant**, which is nearly the same as its 95% interval excluding zero.
#
# We try it on two searches with one model: the greedy search of chapter 1, and the library's beam
# search. The model is the German-English one that comes with the library.


# %%
def run_paired_bootstrap(statistics_a, statistics_b):
    """Return B's BLEU minus A's, its 95% confidence interval, and its two-sided p-value."""
    delta = compute_bleu(statistics_b.sum(axis=0)) - compute_bleu(statistics_a.sum(axis=0))
    resampled_deltas = bootstrap_bleu(statistics_b) - bootstrap_bleu(statistics_a)  # [K]
    extreme_count = np.sum(abs(resampled_deltas - delta) >= abs(delta))
    p_value = (1 + extreme_count) / (1 + len(resampled_deltas))
    return delta, compute_confidence_interval(resampled_deltas), p_value


bundled_translator = Translator.load("de-en", quiet=True)
greedy_hypotheses = bundled_translator.translate(sources, beam=1)
beam_hypotheses = bundled_translator.translate(sources)
beam_statistics = extract_corpus_statistics(beam_hypotheses)
greedy_statistics = extract_corpus_statistics(greedy_hypotheses)
delta, interval, p_value = run_paired_bootstrap(greedy_statistics, beam_statistics)
print(f"beam minus greedy: {delta:+.2f} BLEU, interval {interval.round(2)}, p = {p_value:.3f}")

expected = compare([greedy_hypotheses, beam_hypotheses], references, "en")[1].bleu_gap
np.testing.assert_allclose(
    [delta, *interval, p_value], [expected.difference, *expected.interval, expected.p]
)

beam_scores, greedy_scores = bootstrap_bleu(beam_statistics), bootstrap_bleu(greedy_statistics)
paired_deltas = beam_scores - greedy_scores
unpaired_deltas = beam_scores - np.roll(greedy_scores, 1)  # each against another resample
assert paired_deltas.std() < unpaired_deltas.std()

# %% tags=["hide-input"]
figure, (left, right) = plots.create_figure(2, height=2.8)
style = {"histtype": "stepfilled", "alpha": 0.6}
left.hist([beam_scores, greedy_scores], 30, label=["beam", "greedy"], **style)
left.set(xlabel="BLEU", ylabel="resamples")
colors, labels = [plots.GREY, plots.GREEN], ["unpaired", "paired"]
right.hist([unpaired_deltas, paired_deltas], 50, color=colors, label=labels, **style)
right.axvline(0, color="black", linewidth=0.8)
right.set(xlabel="BLEU of beam minus greedy")
for axes in (left, right):
    axes.legend(ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
chapter.show(
    figure,
    "bootstrap",
    "Computed here: the two scores overlap, but pairing measures their difference sharply.",
    alt="Left, overlapping histograms of two systems' resampled BLEU. Right, histograms of their "
    "difference: wide when unpaired, and narrow when paired.",
)

# %% [markdown]
# The two systems' scores overlap, and the unpaired difference sometimes falls below zero. The
# paired difference has the same centre and a much smaller spread. So two intervals that overlap do
# not show that two systems are equal. Look at the interval of the *gain*, which our tables give
# against their first row. Three more misreadings are common:
#
# - The p-value is not the probability that the systems are equal. It is computed by assuming that
#   they are.
# - "Not significant" does not mean "no difference". An interval from −0.5 to +2 says that the test
#   set is too small to tell.
# - "Significant" does not mean "large". With enough sentences, a gain of 0.1 is significant, and no
#   reader would notice it.
#
# sacreBLEU has this test too, as `--paired-bs`. It draws the same resamples, but computes its
# p-value by another rule: it centres the absolute differences on their mean, and counts only the
# upper tail. Near the threshold of significance, that gives about half of our two-sided value.
# Applying its rule to our resamples reproduces its answer, so when you quote a p-value, say which
# test made it.

# %%
systems = [("greedy", greedy_hypotheses), ("beam", beam_hypotheses)]
metrics = {"BLEU": sacrebleu.BLEU(references=[references])}
_, test_results = PairedTest(systems, metrics, references=None, test_type="bs")()
expected = test_results["BLEU"][1]

centred_deltas = abs(paired_deltas) - abs(paired_deltas).mean()
upper_tail_p = (1 + np.sum(centred_deltas > abs(delta))) / (1 + len(centred_deltas))
print(f"sacreBLEU's p = {expected.p_value:.3f}, its rule on our resamples {upper_tail_p:.3f}")
assert math.isclose(beam_scores.mean(), expected.mean, rel_tol=1e-5)  # it uses float32
assert math.isclose(upper_tail_p, expected.p_value, abs_tol=0.002)

# %% [markdown]
# ## Experiment: variance across random seeds
#
# The bootstrap compares two finished models. Usually we want to compare two *methods*, and a method
# gives another model each time that it is run, because the initial parameters and the order of the
# batches are random. The number that fixes those choices is the **random seed**. So we train five
# models that differ only in their seed.
#
# **Predict before you read on.** There are ten pairs among them, and none is better by design. If
# the test at $p < 0.05$ accounted for seeds, we would expect half a significant pair. How many will
# there be?

# %%
seeds = chapter.list_seeds(5)
runs = {f"seed {seed}": chapter.train(corpus, seed=seed, **settings) for seed in seeds}
outputs = {
    label: Translator.load(run, quiet=True).translate(sources) for label, run in runs.items()
}
run_statistics = {label: extract_corpus_statistics(lines) for label, lines in outputs.items()}

significant_pairs = []
for first, second in combinations(runs, 2):
    _, _, p_value = run_paired_bootstrap(run_statistics[first], run_statistics[second])
    if p_value < 0.05:
        significant_pairs.append((first, second))
print(f"{len(significant_pairs)} of 10 pairs differ significantly")

# %% tags=["hide-input"]
significant_counts = {label: sum(label in pair for pair in significant_pairs) for label in runs}
rows = chapter.evaluate("seeds on test", outputs, corpus, differs_from=significant_counts)
if chapter.scale != "toy":
    chapter.evaluate("seeds on valid", runs, corpus, "valid")
chapter.show_scores(rows, "differs_from")

# %% [markdown]
# The last column counts the other seeds from which a model differs significantly. The test is not
# wrong, for those models really do differ. But it has answered a question that we did not mean to
# ask. Had we changed one line of code between two of these runs, we would have credited the line.
#
# These toy models are stopped early, while their scores still climb steeply, and that makes the
# effect very large. To learn its usual size we need real text and longer runs.
#
# ## Scale up: the seed standard deviation on Multi30k
#
# The recorded run does the same on Multi30k, from German to English, with five models of 1,000
# updates each. We measure the spread of their $k$ scores $x_1, \dots, x_k$, whose mean is
# $\bar{x}$, by the sample **standard deviation**, an estimate of the true one, $\sigma$:
#
# $$
# \hat{\sigma} = \sqrt{\frac{1}{k - 1} \sum_{i=1}^{k} (x_i - \bar{x})^2}
# $$

# %% tags=["hide-input"]
chapter.show_recorded_scores("seeds on test", "differs_from")

# %% [markdown]
# Here no pair differs significantly, and it is tempting to conclude that seeds hardly matter. But
# other chapters also repeat runs with several seeds. Here is what their records say, beside ours.


# %% tags=["hide-input"]
def load_bleu_by_system(record_name, experiments):
    """Return each system's BLEU in each of the `experiments` of the record `record_name`."""
    record = load_record(chapter.directory, record_name)
    tables = [select_experiment_rows(record, experiment) for experiment in experiments]
    return {system: [rows[system]["bleu"] for rows in tables] for system in tables[0]}


estimates = [
    (
        f"this chapter, {split} set",
        "5",
        compute_bleu_std(chapter.recorded_rows(f"seeds on {split}")),
    )
    for split in ("test", "valid")
]
small_data = load_bleu_by_system("09_distillation.json", ["seed 1", "seed 2", "seed 3"])
estimates += [(f"chapter 9, {system}", "3", stdev(bleus)) for system, bleus in small_data.items()]
variants = load_bleu_by_system("05_transformer.json", ["variants, seed 1", "variants, seed 2"])
pooled_std = math.sqrt(mean(map(variance, variants.values())))
estimates.append((f"chapter 5, pooled over {len(variants)} variants", "2 each", pooled_std))
estimates.append(("chapter 5, the widest variant", "2", max(map(stdev, variants.values()))))
table(
    [
        {"runs": label, "seeds": seed_count, "standard deviation of BLEU": f"{std:.2f}"}
        for label, seed_count, std in estimates
    ],
    "Recorded on Multi30k, German to English. Chapter 9's runs use a small part of the training "
    "set. Chapter 5's are stopped by the clock, so they also differ in their number of updates.",
)
note(
    f"chapter.noise_floor() returns {chapter.noise_floor():.2f}, the larger of the first two rows."
)

# %% [markdown]
# The record supports no single number. Our own five models give 0.15 on the test set and 0.28 on
# the validation set, and five seeds measure a standard deviation very roughly: if scores are
# normally distributed, the 95% confidence interval around 0.28 runs from 0.17 to 0.8. With less
# data, or with a budget in seconds, the recorded value is near 0.5, and one pair of runs is 1.6
# points apart. Nor is the seed all that varies. One configuration, with one seed, scored 24.76 in
# the record of chapter 14 and 25.35 in that of chapter 15, which were made with different versions
# of the library.
#
# We call our 0.28 the **noise floor**. Take the name literally: it comes from the most stable
# setting that we measured, and is an optimistic value. For any other setting, assume at least 0.5
# until you have measured it.
#
# What does that mean for a comparison? Variances of independent runs add, and averaging $k$ runs
# divides the variance by $k$. So if two methods are equally good and each is run with $k$ seeds,
# then about 95% of the time the difference of their means satisfies
#
# $$
# |\bar{x}_B - \bar{x}_A| < 2 \sigma \sqrt{2 / k}
# $$
#
# | $\sigma$ | One seed each | Three seeds | Eight seeds |
# |---|---|---|---|
# | 0.28 | 0.8 | 0.5 | 0.3 |
# | 0.5 | 1.4 | 0.8 | 0.5 |
#
# This treats $\sigma$ as known. If you estimate it from the same few runs, use Student's t-test,
# whose threshold is higher.
#
# Now we can answer the opening question. Half a point between two single runs is no evidence that
# one method is better, even if the paired bootstrap finds the two *models* different. A gain that
# we believe must pass both tests: its confidence interval excludes zero, and it is larger than
# seeds explain.
#
# ```bash
# python chapters/03_measuring_translation.py --scale laptop
# python chapters/03_measuring_translation.py --scale full --dry-run
# nmt score baseline.en candidate.en --ref test.en
# ```
#
# The first line repeats the recorded run. The second prints the plan and the cost for a GPU, which
# we have not run. The third gives scores, confidence intervals and the paired test for any files of
# yours.
#
# ## Limits
#
# The bootstrap treats sentences as independent. Sentences from one document are not, and then its
# intervals are too narrow. It also says nothing about another domain.
#
# If you try twenty ideas that do nothing, expect one to be significant by chance. This is the
# problem of **multiple comparisons**, and the defence is to choose among ideas on the validation
# set, and open the test set last.
#
# Above all, a significant gain in BLEU is a gain in BLEU. Among strong systems it can disagree with
# people, as [chapter 18](18_bleu_and_people.py) shows. Metrics that are themselves trained
# networks, such as COMET, are reported to agree better (Kocmi et al. 2021). We keep to BLEU and
# chrF because they are quick, need no model, and can be set beside the papers in this course.
#
# ## Summary
#
# - BLEU is the geometric mean of clipped n-gram precisions, times a brevity penalty, from counts
#   summed over a corpus.
# - chrF is an F-score of character n-grams. Neither metric knows meaning.
# - Tokenization moves BLEU by several points. Compare only scores with the same test set and
#   signature.
# - The bootstrap gives a confidence interval. The paired bootstrap says whether two models differ
#   significantly.
# - Only several seeds can say whether two methods do. In our records the standard deviation over
#   seeds is mostly between 0.15 and 0.5 BLEU, and can be more.
#
# ## Exercises
#
# 1. **Pencil.** The reference is `a b c d e f`, and the hypothesis `a b c d f`. Find the four
#    precisions, the brevity penalty and BLEU.
# 2. **How many sentences?** Measure the width of the confidence interval on 25, 100 and 400 test
#    sentences. How many would bring it down to one point?
# 3. **False positives.** Make two systems that are equal by construction: for each sentence, toss a
#    coin to deal two models' outputs between them. How often is their difference significant?
# 4. **Open.** Find a change to a system's output that a reader would call much worse, and that
#    costs less BLEU than a change which the reader would not mind.
#
# Worked answers are in the [solutions](solutions/03_measuring_translation.py).
#
# ## Reading
#
# - Papineni, Roukos, Ward and Zhu (2002), [*BLEU: a Method for Automatic Evaluation of Machine
#   Translation*](https://aclanthology.org/P02-1040/). The definition, and the reasons for each
#   part.
# - Popović (2015), [*chrF: character n-gram F-score for automatic MT
#   evaluation*](https://aclanthology.org/W15-3049/). The definition of chrF.
# - Post (2018), [*A Call for Clarity in Reporting BLEU Scores*](https://arxiv.org/abs/1804.08771).
#   sacreBLEU and its signatures.
# - Koehn (2004), [*Statistical Significance Tests for Machine Translation
#   Evaluation*](https://aclanthology.org/W04-3250/). The paired bootstrap.
# - Clark, Dyer, Lavie and Smith (2011), *Better Hypothesis Testing for Statistical Machine
#   Translation*. Why one run is not enough.
# - Kocmi et al. (2021), [*To Ship or Not to Ship*](https://arxiv.org/abs/2107.10821). Which metrics
#   agree with people.

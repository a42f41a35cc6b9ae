# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Back-translation
#
# **How can a translation model learn from text that nobody has translated?**
#
# Translated text is scarce, and plain text is not. We turn plain text into training pairs with a
# model that translates in the opposite direction. This is the first of five chapters that rebuild
# the system with which Tohoku-AIP-NTT won at WMT20. By the end you will be able to:
#
# - explain with Bayes' rule why a machine's output can teach a model something new;
# - build the pipeline by hand: train a backward model, translate, tag and mix;
# - say what beam search and sampling each do to the synthetic data;
# - judge a reported gain against an equal-compute control, and against the way the test set was
#   made.
#
# You need chapters 5 and 6. The toy run takes under a minute, and the `laptop` run about twenty.

# %%
SCALE = "toy"  # or "laptop" or "full"; a script takes --scale

from collections import Counter
from dataclasses import replace

import numpy as np
import torch

from nmt_core.course import Chapter, diagrams, note, plots, table
from nmt_core.course.measures import mean_loss
from nmt_core.data.preprocessing import PreprocessedCorpus
from nmt_core.data.tokenizer import BT, EOS

chapter = Chapter("14_back_translation", SCALE)
corpus_name, settings = chapter.plan(
    toy=("toy", {"steps": 200, "width": 48, "valid_every": 200, "dropout": 0.0}),
    laptop=("multi30k", {"steps": 1200, "width": 64, "valid_every": 600}),
    full=("iwslt14-de-en", {"preset": "iwslt14", "steps": 25_000}),
    runs=11,
)
pair_count, monolingual_count = chapter.choose(
    toy=(400, 1200), laptop=(4000, 12_000), full=(40_000, 120_000)
)
is_toy = chapter.scale == "toy"
tokenizer_settings = {"subword_type": "bpe"} if is_toy else {}

# %% [markdown]
# ## Parallel and monolingual data
#
# Every model so far was trained on a **parallel corpus**: sentences beside their translations.
# Somebody had to translate each one, so for most pairs of languages, and most subjects, there is
# little of it. **Monolingual data** is text in one language with no translation. Newspapers, books
# and the web supply it in far greater amounts. A task with only thousands of pairs, where a large
# one has millions, is called **low-resource**.
#
# We make such a task on purpose. Of a German-English corpus we keep a few pairs. Of three times as
# many others we keep only the English, and withhold the German. So we will be able to say exactly
# what those lines would have been worth with a correct translation beside them. At toy scale the
# corpus comes from the course's synthetic grammar. In the recorded run it is Multi30k's image
# captions.

# %%
full_corpus = chapter.corpus(corpus_name, "de", "en")
if is_toy:
    full_corpus = replace(full_corpus, valid=full_corpus.valid[:60], test=full_corpus.test[:200])
corpus = replace(full_corpus, train=full_corpus.train[:pair_count])
withheld_pairs = full_corpus.train[pair_count : pair_count + monolingual_count]
monolingual = [english for _, english in withheld_pairs]

baseline = chapter.train(corpus, **settings, **tokenizer_settings)

# %% [markdown]
# What goes wrong with so few pairs? A model cannot learn to generate a word that is never a target,
# and it learns little from one occurrence. The figure counts how often the words of the test set's
# references occur in the English that we have.


# %% tags=["hide-input"]
def split_words(texts):
    return [word for line in texts for word in line.lower().rstrip(".").split()]


parallel_english = [target for _, target in corpus.train]
word_counts = {
    "parallel corpus": Counter(split_words(parallel_english)),
    "+ monolingual data": Counter(split_words(parallel_english + monolingual)),
}
test_words = split_words(target for _, target in corpus.test)
thresholds = [1, 2, 5, 10, 20, 50]

figure, axes = plots.create_figure(height=2.6, width=6)
for label, counts in word_counts.items():
    frequencies = np.array([counts[word] for word in test_words])
    percentages = [100 * np.mean(frequencies < threshold) for threshold in thresholds]
    axes.plot(thresholds, percentages, marker="o", label=label)
plots.set_log_ticks(axes, thresholds)
axes.set(xlabel="occurs fewer times than this", ylabel="% of the test's words", ylim=0)
axes.legend()
chapter.show(
    figure,
    "rare",
    "Computed here. The monolingual data makes many rare words common.",
    alt="Two rising curves of the percentage of test words below a frequency threshold. "
    "The curve with monolingual data lies well below that of the parallel corpus alone.",
)

train_loss = mean_loss(baseline.translator(), corpus.train[:200])
valid_loss = mean_loss(baseline.translator(), corpus.valid[:200])
note(
    f"The baseline's cross-entropy is {train_loss:.2f} nats per token on training pairs, "
    f"and {valid_loss:.2f} on validation pairs."
)

# %% [markdown]
# The gap between the two losses is the overfitting of chapter 8. Much of what the model lacks is in
# `monolingual`: more occurrences of the rare words, and more examples of how English words follow
# one another. But the loss is $-\log p_\theta(y \mid x)$, for a source $x$, a target $y$ and
# parameters $\theta$. Without an $x$ we cannot even compute it.
#
# Chapter 13 got round that by training a language model first. Here we leave the model and the loss
# alone, and change only the data. Making new training examples out of what we have is called **data
# augmentation**. Its attraction is that it works with any architecture, and costs nothing at test
# time.
#
# ## Synthetic parallel data
#
# A machine could complete a pair in two ways. It could start from German text and translate it with
# the model that we have. Training on that is called **self-training**, or forward translation. The
# machine's mistakes are then in the target, which is the label. The model is rewarded for repeating
# them, and it is shown no English that it could not already generate.
#
# **Back-translation** (Sennrich et al. 2016) goes the other way. We want a German-to-English model,
# the *forward* model. We first train a **backward model**, also called a reverse model, from
# English to German, and with it we translate the monolingual English. Each output becomes the
# source of a new pair, whose target is the English line that we started from. These are **synthetic
# pairs**, and those of the parallel corpus are **authentic pairs**.

# %% tags=["hide-input"]
chapter.show(
    diagrams.draw_back_translation(),
    "flow",
    "The parallel corpus is used twice: to train the backward model, and then beside its output.",
    alt="A parallel corpus trains an English-to-German model, which translates monolingual "
    "English. The synthetic pairs and the parallel corpus train the German-to-English model.",
)

# %% [markdown]
# The two sides of a pair play different parts. The source is only an input: the model conditions on
# it, and is never asked to generate it. If a source has a wrong article or a missing adjective, the
# model learns to produce good English in spite of that. The target is what the model learns to
# imitate, token by token. Back-translation puts all the errors on the side where they do least
# harm.
#
# ## The back-translation objective
#
# It still looks like something for nothing. The backward model has seen only the pairs that the
# baseline has seen. Where does new information come from?
#
# Ideally we would minimise the expected loss over pairs from the true distribution $p(x, y)$ of the
# text that we will be tested on. That distribution factors as $p(y)\,p(x \mid y)$: first choose an
# English sentence, then a German sentence that means it. The monolingual data $\mathcal{M}$ is a
# large sample of $p(y)$. The backward model $q(x \mid y)$ is an estimate of the other factor. So
# the loss on synthetic pairs is
#
# $$
# \mathcal{L}_\text{syn}(\theta) = -\frac{1}{|\mathcal{M}|} \sum_{y \in \mathcal{M}}
# \mathbb{E}_{x \sim q(\cdot \mid y)} \log p_\theta(y \mid x)
# $$
#
# In the code, $\mathcal{M}$ is `monolingual` and $q$ is `backward_model`. The expectation is
# estimated with one source for each line. No gradient flows into $q$, which is fixed once it is
# trained. A model with unlimited capacity minimises this loss by learning the conditional
# distribution of its training data, and by Bayes' rule that is
#
# $$
# p_\theta(y \mid x)
# = \frac{p_\mathcal{M}(y)\, q(x \mid y)}{\sum_{y'} p_\mathcal{M}(y')\, q(x \mid y')}
# $$
#
# where $p_\mathcal{M}$ is the distribution of the monolingual data. The pairs contribute $q$, which
# says what can translate what. The monolingual data contributes the prior $p_\mathcal{M}$, which
# says what people are likely to write. That is the new information.
#
# ### A worked example: sampling against beam search
#
# Take a world of one-word sentences, with invented probabilities. German *Bank* means either *bank*
# or *bench*. A river's bank is *Ufer*, and a bench can also be *Sitzbank*. The backward model has
# learnt this:
#
# | $q(x \mid y)$ | Bank | Ufer | Sitzbank |
# |---|---|---|---|
# | bank | 0.75 | 0.25 | 0 |
# | bench | 0.4 | 0 | 0.6 |
#
# Our pairs come from financial news, where 80% of the targets are *bank*. The test set and the
# monolingual data describe parks, where 80% are *bench*. How should *Bank* be translated?
#
# In the pairs, (*Bank*, *bank*) has probability $0.8 \times 0.75 = 0.6$ and (*Bank*, *bench*) has
# $0.2 \times 0.4 = 0.08$. So the baseline says *bench* with probability $0.08 / 0.68 = 0.12$. In
# the synthetic pairs the two have $0.2 \times 0.75 = 0.15$ and $0.8 \times 0.4 = 0.32$, and *bench*
# rises to $0.32 / 0.47 = 0.68$. The translation has changed, though nobody has translated anything
# new.
#
# This needed us to *sample* the sources from $q$, as the objective says. That is **sampled
# back-translation** (Edunov et al. 2018). The original method uses beam search, which looks for the
# mode:
#
# $$
# \hat{x}(y) = \arg\max_x\; q(x \mid y)
# $$
#
# The next cell computes all four cases exactly. "Training" is one line, since the best model of a
# table of joint probabilities is that table with its columns normalised.


# %%
def fit_forward_model(joint_probs):
    """Return the p(y | x) [Y, X] with the lowest cross-entropy on `joint_probs` [Y, X]."""
    return joint_probs / joint_probs.sum(dim=0).clamp(min=1e-12)


BANK, BENCH = 0, 1  # row indices; the columns are Bank, Ufer and Sitzbank
backward_probs = torch.tensor([[0.75, 0.25, 0.0], [0.4, 0.0, 0.6]])  # q(x | y) [Y, X]
parallel_prior = torch.tensor([[0.8], [0.2]])  # p(y) [Y, 1]
monolingual_prior = torch.tensor([[0.2], [0.8]])

true_joint_probs = monolingual_prior * backward_probs
baseline_probs = fit_forward_model(parallel_prior * backward_probs)
mode_probs = torch.eye(3)[backward_probs.argmax(dim=1)]  # all probability on the best source
source_probs = true_joint_probs.sum(dim=0)  # p(x) [X] of German text about parks

forward_probs = {
    "authentic pairs": baseline_probs,
    "self-training": fit_forward_model(source_probs * baseline_probs),
    "back-translation, sampled": fit_forward_model(monolingual_prior * backward_probs),
    "back-translation, beam search": fit_forward_model(monolingual_prior * mode_probs),
}
torch.testing.assert_close(forward_probs["self-training"], baseline_probs)
assert forward_probs["back-translation, sampled"][BENCH, 0] > 0.5 > baseline_probs[BENCH, 0]
table(
    [
        {
            "trained on": label,
            "p(bench | Bank)": f"{probs[BENCH, 0]:.2f}",
            "p(bank | Ufer)": f"{probs[BANK, 1]:.2f}",
        }
        for label, probs in forward_probs.items()
    ]
)

# %% [markdown]
# Self-training on the model's own samples returns exactly the model that we started from. Sampled
# back-translation returns the right answer. Beam search turns every *bench* into *Sitzbank* and
# every *bank* into *Bank*. So its data says that *Bank* never means *bench*, and *Ufer* does not
# occur in it at all: the zero in the last cell stands for a source that the model has never seen.
# The mode is always a good translation, and a corpus of modes is still a biased sample.
#
# Why does anybody use beam search, then? Because this $q$ was perfect. A real backward model
# spreads some probability over thousands of wrong tokens, and sampling picks one of them every so
# often. The weaker the model, the more often it does. We trade the bias of the mode against the
# noise of the samples.
#
# ## Build it: backward model, tagging and upsampling
#
# ### The backward model
#
# There is nothing special about a backward model. It is the same architecture, trained on the same
# pairs with their sides swapped. We run it over the monolingual data with both decoding methods.
# Note the order in the synthetic pair: the model's *output* comes first.

# %%
swapped_corpus = corpus.swap_languages()
assert swapped_corpus.train == [(english, german) for german, english in corpus.train]
backward_model = chapter.train(swapped_corpus, **settings, **tokenizer_settings).translator()
backward_model.warn = lambda message: None  # a sample can reach the maximum output length


def back_translate(backward_model, targets, **search_settings):
    """Return a (synthetic source, authentic target) pair for each of the `targets`."""
    sources = backward_model.translate(targets, batch_size=128, **search_settings)
    return list(zip(sources, targets, strict=True))


synthetic_pairs = {
    "beam": back_translate(backward_model, monolingual, beam=4),
    "sampled": back_translate(backward_model, monolingual, sample=True, seed=chapter.seed),
}

# %% tags=["hide-input"]
EXAMPLES = [
    "The old woman finds a red car in the garden.",
    "My friend must buy a small table, and the child sees this lamp.",
]
table(
    [
        {
            "authentic target": line,
            "source by beam search": backward_model(line, beam=4),
            "sampled source": backward_model(line, sample=True, seed=chapter.seed),
        }
        for line in EXAMPLES
    ],
    "Computed here, on sentences that we wrote.",
)

# %% [markdown]
# Expect poor German, since the backward model has no more pairs than the baseline. You need not
# know the language to see the faults: count the nouns, which German capitalises, on both sides. The
# question is whether poor German is good enough.
#
# ### Tagged back-translation
#
# Synthetic sources differ from authentic ones. If they often lack a word, the model learns to
# supply words that its source does not have, and at test time that habit is a **hallucination**:
# fluent output that the source does not support. We would like it to learn English from all the
# pairs, and how far to trust a source from the authentic ones.
#
# **Tagged back-translation** (Caswell et al. 2019) lets it tell them apart. One reserved token,
# `<BT>`, goes before each synthetic source. It has an embedding like any other token, and every
# encoder position can attend to it. Authentic sources are never tagged, in training or at test
# time, so at test time the model behaves as it learnt to on authentic pairs. The tag is a token id,
# and not a string that we prepend: the tokenizer would split such a string into pieces, and a user
# could type it.
#
# ### Upsampling
#
# There are also more synthetic pairs than authentic ones, often many times more. If we just
# concatenate them, most of each batch comes from the less reliable data. **Upsampling** repeats
# each pair of the parallel corpus $\mathcal{P}$ a number of times $r$, `repeat_count` in the code.
# By default the library chooses it so that the two kinds have about the same weight:
#
# $$
# r = \max\left(1, \operatorname{round}\frac{|\mathcal{M}|}{|\mathcal{P}|}\right)
# $$
#
# With 4,000 authentic and 12,000 synthetic pairs, $r = 3$. Repeating a pair is the same, in
# expectation, as multiplying its loss. So with $\hat{x}(y)$ for the synthetic source, however it
# was decoded, the whole training loss is
#
# $$
# \mathcal{L}(\theta) = -\,r \sum_{(x, y) \in \mathcal{P}} \log p_\theta(y \mid x)
# \;-\; \sum_{y \in \mathcal{M}} \log p_\theta\big(y \mid \texttt{<BT>}\,\hat{x}(y)\big)
# $$
#
# The training loop needs to know none of this. It gets a longer list of examples, and shuffles it.


# %%
def mix_pairs(authentic_pairs, synthetic_pairs, tokenizer):
    """Return (source ids, target ids) of the upsampled authentic and the tagged synthetic pairs."""

    def encode_pair(pair, tag_ids):
        source_ids, target_ids = tokenizer.encode(pair)
        return [*tag_ids, *source_ids, EOS], [*target_ids, EOS]

    repeat_count = max(1, round(len(synthetic_pairs) / len(authentic_pairs)))
    authentic_examples = [encode_pair(pair, tag_ids=[]) for pair in authentic_pairs]
    synthetic_examples = [encode_pair(pair, tag_ids=[BT]) for pair in synthetic_pairs]
    return repeat_count * authentic_examples + synthetic_examples


AUTHENTIC = [
    ("Der Mann sieht ein Buch.", "The man sees a book."),
    ("Die Frau kauft eine Lampe.", "The woman buys a lamp."),
]
SYNTHETIC = [  # with the kinds of error that a backward model makes
    ("Das Kind sieht eine Auto.", "The child sees a car."),
    ("Mein Freund kauft ein Buch.", "My friend buys a new book."),
    ("Die Frau findet den Tisch.", "The woman finds the table."),
    ("Der Mann sieht das das Haus.", "The man sees the house."),
]
tokenizer = baseline.translator().tokenizer
examples = mix_pairs(AUTHENTIC, SYNTHETIC, tokenizer)
for source_ids, _ in examples:
    print(*tokenizer.convert_ids_to_tokens(source_ids))

# %% [markdown]
# Two authentic pairs, twice each, balance four synthetic ones. To check this against the library,
# we give it the same six pairs for a run of one update, and load the token ids that it trained on.

# %%
shared_settings = settings | {"subwords": baseline.directory}  # reuse the baseline's tokenizer
small_corpus = replace(corpus, train=AUTHENTIC, valid=corpus.valid[:2])
small_run = chapter.train(
    small_corpus, synthetic=SYNTHETIC, subwords=baseline.directory, steps=1, width=16
)
preprocessed = PreprocessedCorpus.load(small_run.state_directory)
library_examples = [
    (list(source_ids), list(target_ids))
    for source_ids, target_ids in zip(preprocessed.source, preprocessed.target, strict=True)
]
assert examples == library_examples

# %% [markdown]
# They are equal, id for id. The library's `mix_synthetic_data`, in
# [preprocessing.py](../nmt_core/data/preprocessing.py), is part of a pipeline that streams from
# disk, so the corpus need not fit in memory. That pipeline also drops pairs whose two lengths are
# far apart, which catches a backward model that repeats itself. And it drops synthetic pairs that
# share a sentence with the validation set. Monolingual data is often crawled from the same sites as
# the held-out sets, and a reference among the training targets is leakage, whatever its source.
#
# In fairseq the recipe is `examples/backtranslation`, and $r$ is `--upsample-primary`. Since only
# the data changes, any trainer will do, including that of transformers.
#
# ## Experiment: does synthetic data help?
#
# We train the forward model again from scratch, on the mixture. It has the baseline's size,
# vocabulary and number of updates.
#
# **Predict before you read on.** The mixture has six times as many examples as the parallel corpus,
# so each authentic pair is now seen half as often. What happens to the cross-entropy on the
# authentic training pairs? And on test pairs?

# %%
tagged_run = chapter.train(corpus, synthetic=synthetic_pairs["beam"], **shared_settings)

train_losses, test_losses = {}, {}
for label, run in {"baseline": baseline, "back-translation": tagged_run}.items():
    train_losses[label] = mean_loss(run.translator(), corpus.train[:200])
    test_losses[label] = mean_loss(run.translator(), corpus.test)
assert test_losses["back-translation"] < test_losses["baseline"]

# %% tags=["hide-input"]
table(
    [
        {
            "system": label,
            "authentic training pairs": f"{train_losses[label]:.2f}",
            "test pairs": f"{test_losses[label]:.2f}",
            "gap": f"{test_losses[label] - train_losses[label]:.2f}",
        }
        for label in test_losses
    ],
    "Cross-entropy in nats per token, computed here.",
)

# %% [markdown]
# The new model fits its authentic training pairs less well, and predicts unseen pairs better.
# Back-translation has acted as a regulariser: with four times as many different targets, the
# decoder gains less from memorising them, and has more English to learn from.
#
# That is all that the toy run can show. A lower cross-entropy does not promise a higher BLEU, and
# after 200 updates these models are limited by training time more than by data. For translation
# quality we turn to real text.
#
# ## Scale up: beam search, sampling, tags and a control
#
# The recorded run has 4,000 pairs of Multi30k, and the English of 12,000 more. It changes each of
# our three choices in turn: no tag, no upsampling ("without copies"), and sampled sources. Two more
# systems put the gain in proportion. Back-translation needs a backward model and a long decoding
# job, so the equal-compute control is a baseline with four times the updates. And "the hidden
# German" trains on the pairs that we withheld, which is what a perfect backward model would supply.
#
# **Predict before you read on.** What fraction of the way from the baseline to the hidden German
# will back-translation get? Will the control get as far?

# %% tags=["hide-input"]
if not is_toy:
    longer_settings = settings | {
        "steps": 4 * settings["steps"],
        "valid_every": 2 * settings["steps"],
        "batch_tokens": baseline.record["settings"]["batch_tokens"],
    }
    beam_settings = shared_settings | {"synthetic": synthetic_pairs["beam"]}
    sampled_settings = shared_settings | {"synthetic": synthetic_pairs["sampled"]}
    complete_corpus = replace(corpus, train=corpus.train + withheld_pairs)
    runs = {
        "Real pairs only": baseline,
        "Real pairs, 4x the updates": chapter.train(corpus, **longer_settings),
        "Back-translation": tagged_run,
        "… without the tag": chapter.train(corpus, tag=False, **beam_settings),
        "… without copies": chapter.train(corpus, upsample=1, **beam_settings),
        "… sampled": chapter.train(corpus, **sampled_settings),
        "The hidden German": chapter.train(complete_corpus, **shared_settings),
    }
    losses = {label: mean_loss(run.translator(), corpus.valid) for label, run in runs.items()}
    rows = chapter.evaluate("data", runs, corpus, valid_loss=losses)
    chapter.show_scores(rows, "valid_loss")

recorded = chapter.recorded_rows("data")
figure, axes = plots.create_figure(height=2.6, width=6.5)
plots.plot_bleu_deltas(axes, recorded)
chapter.show(
    figure,
    "gains",
    "Recorded, with 95% confidence intervals. Every variant of back-translation beats the "
    "baseline, and longer training comes close to them.",
    alt="BLEU gains of six systems. Four variants of back-translation and a longer baseline have "
    "overlapping intervals. The withheld authentic pairs gain more than twice as much.",
)
chapter.show_recorded_scores("data", "valid_loss", "seconds")

gain = recorded["Back-translation"]["bleu_gap"]["difference"]
max_gain = recorded["The hidden German"]["bleu_gap"]["difference"]
note(f"Back-translation gains {gain:.1f} BLEU, {gain / max_gain:.0%} of the hidden German's gain.")

# %% [markdown]
# Synthetic German is worth a good part of the real thing. But the control takes most of the shine
# off: a longer baseline comes within about a point of BLEU, and is level in chrF. The two have no
# paired test against each other, so that last point is suggestive and no more.
#
# The three choices matter less than their fame suggests. Neither the tag nor upsampling gains
# anything here. Both protect the authentic pairs from synthetic ones that are different or far more
# numerous, and ours are captions of the same kind, only three times as many. Sampling is no better
# than beam search, and about a point worse in chrF. That agrees with Edunov et al. (2018), who
# report that sampling is the more effective in all but low-resource settings.
#
# Three cautions apply to the whole table.
#
# - **The baseline is weak.** On the same 4,000 pairs, with as many updates and no monolingual data,
#   the single, wider RNN of [chapter 15](15_fine_tuning_and_ensembles.py) is recorded at 29.76
#   BLEU. That is above every back-translation row, though only by a point or two, and it comes from
#   another version of the library. With that version and the same seed, our baseline scores 25.35
#   and not 24.76. We have shown that back-translation helps this undertrained Transformer, and not
#   that it is the best use of the time.
# - **Each row is one run.** We have not measured the standard deviation between seeds in this
#   setting, so, as chapter 3 advises, assume at least 0.5 BLEU. The confidence intervals resample
#   the test sentences, and do not include it. The order of the four variants means nothing.
# - **More than the data changes.** The library chooses dropout and the positional encoding from the
#   amount of data and the budget, so those can differ between rows too.
#
# ## Look inside: the diversity of synthetic sources
#
# The worked example predicted that beam search would lose rare source words. We have the withheld
# German, so we can check. We count the distinct words in each set of sources. We also measure the
# baseline's cross-entropy on the English given each set, which rises when a source has lost or
# changed part of the meaning.

# %% tags=["hide-input"]
source_rows = {}
for label, pairs in (synthetic_pairs | {"by people": withheld_pairs}).items():
    source_rows[label] = chapter.record(
        label,
        corpus,
        "train",
        experiment="sources",
        different_words=len(set(split_words(source for source, _ in pairs))),
        baseline_loss=mean_loss(baseline.translator(), pairs[:1000]),
    )
assert source_rows["beam"]["different_words"] < source_rows["sampled"]["different_words"]
if is_toy:
    source_rows["by the grammar"] = source_rows.pop("by people")
chapter.show_scores(source_rows, "different_words", "baseline_loss")
chapter.show_recorded_scores("sources", "different_words", "baseline_loss")

# %% [markdown]
# In both tables, sampling uses far more words than beam search. The toy grammar has so few words
# that even beam search, by misspelling them, ends up with more than the grammar has. In the
# recorded run, beam search gets by on a third of the words that people use: the missing *Ufer*,
# thousands of times over. Sampling has *more* than people, since a weak model joins subwords into
# words that do not exist. Both lose meaning on the way, and the samples lose more. There is the
# trade between bias and noise, measured.
#
# We began with rare words. Did the forward model learn them? For each word of the references, we
# ask whether the system's translation of that sentence contains it too. That is its recall, which
# we group by how often the word is a target in the *authentic* pairs.

# %% tags=["hide-input"]
FREQUENCY_BINS = {"never": (0, 1), "1 to 4": (1, 5), "5 to 49": (5, 50), "50 or more": (50, np.inf)}


def compute_recall_by_frequency(hypotheses, references, counts):
    """Return the percentage of reference words that their hypothesis has, by bin of `counts`."""
    matches = {name: [] for name in FREQUENCY_BINS}
    for hypothesis, reference in zip(hypotheses, references, strict=True):
        for word in split_words([reference]):
            for name, (lower, upper) in FREQUENCY_BINS.items():
                if lower <= counts[word] < upper:
                    matches[name].append(word in split_words([hypothesis]))
    return {name: 100 * sum(values) / max(1, len(values)) for name, values in matches.items()}


if not is_toy:
    test_sources, references = zip(*corpus.test, strict=True)
    for label in ("Real pairs only", "Back-translation", "The hidden German"):
        hypotheses = runs[label].translator().translate(test_sources)
        recall = compute_recall_by_frequency(hypotheses, references, word_counts["parallel corpus"])
        chapter.record(label, corpus, "test", experiment="words", **recall)

figure, axes = plots.create_figure(height=2.6, width=6.5)
for index, (label, row) in enumerate(chapter.recorded_rows("words").items()):
    recalls = [row[name] for name in FREQUENCY_BINS]
    axes.bar(np.arange(4) + 0.27 * (index - 1), recalls, 0.27, label=label)
axes.set_xticks(range(4), FREQUENCY_BINS)
axes.set(xlabel="occurrences in the authentic pairs", ylabel="recall (%)")
axes.legend()
chapter.show(
    figure,
    "recall",
    "Recorded. The gain is in words that the authentic pairs already had.",
    alt="Bars of recall for three systems in four frequency bins. All are near zero for unseen "
    "words. Back-translation gains most on words that occur 5 to 49 times.",
)

# %% [markdown]
# Not the new ones. Back-translation mostly gives more practice, in new sentences, with words that
# were half known. Our equation predicts as much: a backward model cannot translate a word that it
# has never seen, and a better prior is no use where $q$ knows nothing. But this run does not test
# that explanation. Even with the withheld German, the recall of the new words is under 2%, so at
# this size and training time the model hardly learns them from any source.
#
# ## Translationese and the direction of the test set
#
# Every pair has a side that was written first and a side that was translated from it. Translators,
# like beam search, tend towards common words and towards the structure of their source. The
# resulting style is called **translationese**. A test set can therefore be of two kinds. In a
# *source-original* one, the source is natural text and the reference is a translation. This is the
# task that users have. In a *target-original* one, the source is a translation and the reference is
# natural text.
#
# Now look at a synthetic pair: its source is a translation and its target is natural text. It
# resembles the second kind of test set. Edunov et al. (2020) report that back-translation's gains
# in BLEU appear mainly there. They also report that human judges prefer its output on both kinds,
# for its fluency. BLEU misses that on source-original text, where the references are themselves
# translationese.
#
# Multi30k's captions were written in English and translated into German. So our German-to-English
# test set is target-original, the kind that flatters back-translation. Whenever you read of a gain,
# ask which way the test set was translated. [Chapter 18](18_bleu_and_people.py) takes this up with
# human scores.
#
# ## Back-translation on your own files
#
# It takes three commands. The second can be interrupted and resumed, and under `torchrun` its ranks
# share the work. That matters at the scale of the WMT20 system, whose English-German recipe yields
# 284 million synthetic pairs.
#
# ```bash
# nmt train --train pairs.en pairs.de --minutes 5 --out backward
# nmt translate backward --input text.en --output text.de
# nmt train --train pairs.de pairs.en --synthetic text.de text.en --minutes 10 --out forward
# python chapters/14_back_translation.py --scale full --dry-run
# ```
#
# Add `--sample` to the second command for sampled sources, and `--no-tag` or `--upsample 1` to the
# third for our other variants. The last line prints the plan and the cost of this chapter on a GPU,
# which we have not run.
#
# ## Limits
#
# Our monolingual data comes from the test set's own domain, which is the best case. The prior
# $p_\mathcal{M}$ moves the model towards whatever text it is given, so text from elsewhere moves it
# elsewhere. Used on purpose, that is a way to adapt to a domain for which no pairs exist.
#
# The method needs enough pairs to train a usable backward model, and it has less to add when pairs
# are plentiful. In a talk by its first author, the WMT20 system gains 0.3 BLEU from
# back-translation into German, where it had about 44 million pairs, and 2.3 into Japanese, where it
# had fewer. Finally, decoding is slower than training on the same sentence, since it goes one token
# at a time. With a large monolingual corpus, making the data is a major part of the cost.
#
# ## Summary
#
# - Back-translation pairs authentic targets with sources from a backward model. The machine's
#   errors are in the input, and never in the label.
# - The new information is the prior $p(y)$. Which word translates which is still learnt from the
#   parallel corpus alone.
# - The objective asks for samples. Beam search gives cleaner and less diverse sources, which did at
#   least as well with our weak backward model.
# - A tag and upsampling protect the authentic pairs from synthetic data that is unlike them. Ours
#   was not, and they gained nothing.
# - Compare with a baseline that is given the same compute, and check the direction of the test set.
#
# ## Exercises
#
# 1. **Pencil.** The WMT20 recipe yields 44.2 million authentic and 284.3 million synthetic pairs.
#    What `repeat_count` does `mix_pairs` choose? In 40,000 updates of 512,000 tokens, at 30 tokens
#    a sentence, how often is each pair of either kind seen?
# 2. **Copied monolingual data.** Use each English line as its own source, with no backward model at
#    all. What can the model learn from that? What does it do with an English source that has no
#    tag?
# 3. **The mixture.** In the worked example, train on equal amounts of authentic and sampled
#    synthetic pairs. What is the probability of *bench* given *Bank*, without a tag and with one?
#    What does that say about tagging when the monolingual data is closer to the test set than the
#    pairs are?
# 4. **Open.** The improved forward model could now make data for a better backward model, and so
#    on. What would make such a loop stop improving?
#
# Worked answers are in the [solutions](solutions/14_back_translation.py).
#
# ## Reading
#
# - Sennrich, Haddow and Birch (2016), [*Improving Neural Machine Translation Models with
#   Monolingual Data*](https://arxiv.org/abs/1511.06709). The paper that brought back-translation to
#   neural models.
# - Edunov, Ott, Auli and Grangier (2018), [*Understanding Back-Translation at
#   Scale*](https://arxiv.org/abs/1808.09381). Compares sampling, noise and beam search, on up to
#   hundreds of millions of sentences.
# - Caswell, Chelba and Grangier (2019), [*Tagged
#   Back-Translation*](https://arxiv.org/abs/1906.06442). Argues that noise helps by marking a
#   source as synthetic, which one token can do.
# - Edunov, Ott, Ranzato and Auli (2020), [*On The Evaluation of Machine Translation Systems Trained
#   With Back-Translation*](https://arxiv.org/abs/1908.05204). Translationese, BLEU and human
#   judges.
# - Kiyono, Ito, Konno, Morishita and Suzuki (2020), *Tohoku-AIP-NTT at WMT 2020 News Translation
#   Task*. The system that these five chapters rebuild.

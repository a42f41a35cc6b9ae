# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Search
#
# **The model gives every sentence a probability. Which one should we output?**
#
# The most probable, one would think. In this chapter we build the search that looks for it, and
# then find that we do not quite want it. By the end you can
#
# - implement greedy search and beam search, and trace them by hand;
# - explain why a wider beam can give worse translations, and what a length penalty does about it;
# - sample translations, with a temperature or a truncated distribution;
# - build a KV cache, and say what it saves and what it costs;
# - tell a search error from a model error, and recognize a hallucination.
#
# You need chapters 1, 3 and 5. The toy run trains nothing and takes under half a minute, and the
# `laptop` run takes about five minutes.

# %%
SCALE = "toy"  # or "laptop" or "full"; a script takes --scale

import math
import time

import numpy as np
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from nmt_core import Translator
from nmt_core.course import Chapter, diagrams, plots, steppers, table
from nmt_core.data.tokenizer import BOS, EOS
from nmt_core.layers.attention import Memory, causal_mask
from nmt_core.search import beam as library_beam
from nmt_core.search.logits_processor import LogitsProcessor
from nmt_core.search.sampling import filter_top_k_top_p
from nmt_core.settings.search import SearchSettings

chapter = Chapter("06_search", SCALE)
corpus_name, settings = chapter.plan(  # the first model of chapter 3
    toy=("toy", {"steps": 200, "width": 64, "subword_type": "bpe"}),
    laptop=("multi30k", {"steps": 1000, "width": 96, "encoder_layers": 2, "decoder_layers": 1}),
    full=("iwslt14-de-en", {"preset": "iwslt14"}),
    runs=1,
)
corpus = chapter.corpus(corpus_name, "de", "en")

# %% [markdown]
# ## Decoding as search
#
# A trained model does not translate. It only answers one question: given the source $x$ and a
# **prefix** $y_{<t}$, the target tokens so far, how probable is each next token? Turning those
# answers into a sentence is **decoding**, and it is an algorithm of its own, which we can change
# without touching a parameter.
#
# By the chain rule, the log-probability of a translation of T tokens, counting the end-of-sentence
# token EOS, is a sum. The obvious goal is the translation for which that sum is highest, the mode
# of the distribution. This is **maximum a posteriori (MAP) decoding**:
#
# $$
# \hat y = \operatorname*{arg\,max}_y \; \log p(y \mid x), \qquad
# \log p(y \mid x) = \sum_{t=1}^{T} \log p(y_t \mid y_{<t}, x)
# $$
#
# Picture a tree whose root is the empty prefix, and in which every node has a child for each of the
# V tokens. A translation is a path from the root to an EOS. With 8,000 tokens there are $8000^{20}$
# paths of twenty steps, so we cannot try them all. Nor can we merge paths, as dynamic programming
# would, because the next token depends on the *whole* prefix. Every practical search visits a tiny
# part of the tree.
#
# We will search with the bundled German-English model. One function is all that our searches need
# from it. Unlike our model of chapter 5, the library's returns the decoder's hidden states, and its
# `head` turns those into log-probabilities.

# %%
bundled = Translator.load("de-en", device="cpu")
model, tokenizer = bundled.model, bundled.tokenizer


def encode_source(line):  # [1, S]
    return torch.tensor([[*tokenizer.encode([line])[0], EOS]])


@torch.no_grad()
def compute_next_log_probs(source, prefixes):
    """Return log p(next token | prefix, source) [K, V] for K `prefixes` of equal length."""
    hidden = model(source, torch.tensor(prefixes))  # [K, t, D]
    return model.head(hidden[:, -1])


# %% [markdown]
# ## Greedy search
#
# The cheapest search follows a single path. **Greedy search** takes the most probable token at each
# step, and never reconsiders:
#
# $$
# y_t = \operatorname*{arg\,max}_v \; p(v \mid y_{<t}, x)
# $$
#
# Nothing forces a model ever to choose EOS, so every search also needs a maximum length.


# %%
def search_greedy(source, prefix=(BOS,), max_length=40):
    """Return (log-probability, token ids) of the greedy continuation of `prefix`."""
    token_ids, log_prob = list(prefix), 0.0
    while token_ids[-1] != EOS and len(token_ids) <= max_length:
        log_probs = compute_next_log_probs(source, [token_ids])[0]  # [V]
        token_ids.append(log_probs.argmax().item())
        log_prob += log_probs.max().item()
    return log_prob, token_ids


SENTENCE = "Das Essen schmeckt mir."
source = encode_source(SENTENCE)
greedy_log_prob, greedy_ids = search_greedy(source)
assert tokenizer.decode(greedy_ids) == bundled(SENTENCE, beam=1)

(correct,) = bundled.score([SENTENCE], ["I like the food."])
print(f"p = {math.exp(greedy_log_prob):.3f}  {tokenizer.decode(greedy_ids)}  (greedy search)")
print(f"p = {math.exp(correct.log_prob):.3f}  I like the food.")
assert correct.log_prob > greedy_log_prob

# %% [markdown]
# Word for word the German is "the food tastes to me", and *taste* was tempting. But the model
# itself prefers the correct sentence, so the fault lies with the search. When a search returns
# something less probable than the mode, we call it a **search error**. When the mode itself is a
# bad translation, it is a **model error**, and a better search cannot help.
#
# Here is the trap at its smallest. The first token is *A* with probability 0.6, or *B* with 0.4.
# After *A* come three words, equally likely, while *B* is always followed by the same word. Greedy
# search takes *A*, and ends with $0.6 \times 1/3 = 0.2$. It never finds the sentence worth 0.4. A
# likely opening can lead to a place where every way on is poor.
#
# ## Beam search
#
# So put off the decision. **Beam search** keeps the K most probable prefixes, where K is the
# **beam size**. Each is called a **hypothesis**, and together they are the beam. One step goes like
# this:
#
# - Extend each hypothesis by every token, which gives $K \times V$ candidates.
# - Score each candidate by its cumulative log-probability.
# - Of the best K candidates, move those that end in EOS to a list of finished hypotheses.
# - Keep the best K unfinished candidates as the new beam, and prune the rest.
#
# Scoring a candidate takes one addition. We add log-probabilities because a product of many small
# probabilities would underflow.
#
# $$
# \log p(y_{\le t} \mid x) = \log p(y_{<t} \mid x) + \log p(y_t \mid y_{<t}, x)
# $$
#
# With $K = 2$, the small example keeps both *A* and *B* after the first step. The second step has
# four candidates, worth 0.2, 0.2, 0.2 and 0.4, and the continuation of *B* takes the lead. Notice
# that candidates compete across the whole beam: one hypothesis may leave several children, and
# another none. All of them have the same length, so the contest is fair. With $K = 1$ we are back
# at greedy search.
#
# When can we stop? A log-probability can only fall as tokens are added. So once K finished
# hypotheses are ahead of the best one in the beam, nothing can displace them. Sorted by score, they
# are the **n-best list**, and its first entry is the translation.
#
# Two details remain. Each hypothesis has only one EOS child, so the best $2K$ candidates always
# include K unfinished ones, and we need look no further. And finished hypotheses are ranked by
# their log-probability divided by `length**length_penalty`. Leave that exponent at 0 for now, where
# it does nothing.


# %%
def search_beam(source, beam_size, length_penalty=0.0, max_length=40):
    """Return the n-best list of (score, token ids), and the candidates of every step."""
    beam, finished, history = [(0.0, [BOS])], [], []
    for length in range(1, max_length + 1):
        cumulative_log_probs, prefixes = zip(*beam, strict=True)
        log_probs = compute_next_log_probs(source, prefixes)  # [K, V]
        if length == 1:
            log_probs[:, EOS] = -math.inf  # forbid the empty translation
        candidate_log_probs = torch.tensor(cumulative_log_probs)[:, None] + log_probs  # [K, V]
        top_log_probs, top_indices = candidate_log_probs.flatten().topk(2 * beam_size)

        beam, candidates, normalizer = [], [], length**length_penalty
        for rank, log_prob in enumerate(top_log_probs.tolist()):
            beam_index, token_id = divmod(top_indices[rank].item(), log_probs.size(1))
            token_ids, status = [*prefixes[beam_index], token_id], "pruned"
            if token_id == EOS and rank < beam_size:
                finished.append((log_prob / normalizer, token_ids))
                status = "finished"
            elif token_id != EOS and len(beam) < beam_size:
                beam.append((log_prob, token_ids))
                status = "kept"
            candidates.append((token_ids, log_prob, status))
        history.append(candidates)

        finished = sorted(finished, reverse=True)[:beam_size]
        best_unfinished_score = beam[0][0] / normalizer
        if len(finished) == beam_size and finished[-1][0] >= best_unfinished_score:
            break
    return finished, history


nbest, history = search_beam(source, beam_size=3)
for score, token_ids in nbest:
    print(f"p = {math.exp(score):.3f}  {tokenizer.decode(token_ids)}")

# %% [markdown]
# A beam of three finds the sentence that greedy search missed. Step through the search below. Each
# frame shows the best six of the step's candidates, and what became of them. Watch for the step at
# which *I like* would have been lost with a beam of one.

# %% tags=["hide-input"]
steps = [
    [
        (tokenizer.convert_ids_to_tokens(token_ids[1:]), log_prob, status)
        for token_ids, log_prob, status in candidates
    ]
    for candidates in history
]
chapter.show_stepper(
    steppers.build_beam_search_stepper(steps),
    "A beam of three recovers from a tempting second token.",
)


# %% tags=["hide-input"]
def plot_beam_tree(axes, history, best_ids):
    """Draw the candidates in `history` that were not pruned, with the path of `best_ids` in red."""
    coordinates = {(BOS,): (0, 1)}
    for step, candidates in enumerate(history, start=1):
        survivors = [candidate for candidate in candidates if candidate[2] != "pruned"]
        for rank, (token_ids, log_prob, _) in enumerate(survivors):
            coordinates[tuple(token_ids)] = step, rank
            color = plots.RED if token_ids == best_ids[: len(token_ids)] else plots.GREY
            parent_x, parent_y = coordinates[tuple(token_ids[:-1])]
            axes.plot([parent_x + 0.3, step - 0.3], [parent_y, rank], color=color, linewidth=1)
            label = f"{tokenizer.convert_ids_to_tokens(token_ids)[-1]}\n{math.exp(log_prob):.2g}"
            axes.text(step, rank, label, color=color, size=8, ha="center", va="center")
    axes.set_axis_off()


LINES = [SENTENCE, "Wo ist der Bahnhof?"]
searches = [search_beam(encode_source(line), beam_size=3) for line in LINES]
step_count = max(len(history) for _, history in searches)
figure, panels = plots.create_figure(rows=len(LINES), height=6.0)
for axes, line, (nbest, history) in zip(panels, LINES, searches, strict=True):
    plot_beam_tree(axes, history, best_ids=nbest[0][1])
    axes.set(title=line, xlim=(0, step_count + 0.5), ylim=(5.5, -0.5))
chapter.show(
    figure,
    "tree",
    "A beam of three, with each prefix's probability. The winner, in red, need not lead early on.",
    alt="Two search trees, growing from left to right. In the first, the winning path 'I like the "
    "food' runs below 'The food tastes' until its full stop. In the second, the winner leads "
    "throughout.",
)

# %% [markdown]
# The trees show the same search at a glance, and one more. Each column is sorted from the top. In
# the first tree, *I like* is just behind *I taste*, so greedy search loses it. It then trails *The
# food tastes*, and takes the lead only at the full stop. In the second, greedy search was right,
# and the beam is spent on small variations. A finished hypothesis gives up its slot in the beam, so
# some columns are longer.
#
# The library's search must return the same n-best lists, with the same scores.

# %%
processor = LogitsProcessor(len(tokenizer), suppressed_token_ids=[], whitespace_token_ids=[])
for line in LINES:
    for beam_size, length_penalty in [(1, 0.0), (3, 0.0), (5, 1.0)]:
        nbest, _ = search_beam(encode_source(line), beam_size, length_penalty)
        (expected,) = library_beam.beam_search(
            model, encode_source(line), [40], processor, beam_size, length_penalty
        )
        for (score, token_ids), hypothesis in zip(nbest, expected[:beam_size], strict=True):
            assert token_ids[1:-1] == hypothesis.tokens  # the library omits BOS and EOS
            assert_close(score, hypothesis.score, atol=1e-4, rtol=0)

# %% [markdown]
# What it adds is speed and safety. It searches B sentences at once, as a tensor of $B \times K$
# hypotheses, and a sentence that is done leaves the batch. Its `LogitsProcessor` masks tokens that
# must not be generated, such as padding, and forces EOS at the maximum length. And it asks only
# three things of a model: to `start` on the sources, to `step` every hypothesis by one token, and
# to `reorder` its state to follow the surviving hypotheses. The RNNs of chapter 4 have those
# methods too, so one search serves them all.
#
# ## Length bias and the length penalty
#
# Every token multiplies a sentence's probability by a number below 1. If a model gives about 0.5 to
# each token of a good translation, then ten tokens are worth $0.5^{10} \approx 0.001$. Stopping
# after three of them, with an EOS to which it gives just 0.01, is worth
# $0.5^3 \times 0.01 = 0.00125$. The fragment wins, although the model was 99% sure that it should
# go on. This preference for short output is **length bias**.
#
# The usual remedy is length normalization. We rank finished hypotheses by
#
# $$
# \operatorname{score}(y) = \frac{\log p(y \mid x)}{T^\alpha}
# $$
#
# where the exponent $\alpha$ is the **length penalty** (`length_penalty`). With $\alpha = 0$ the
# score is the log-probability. With $\alpha = 1$, the library's default, it is the mean
# log-probability of a token: $-0.69$ for the full sentence above, and $-1.67$ for the four tokens
# of the fragment. Despite the name, a larger penalty favours *longer* output, because it divides a
# negative number.
#
# Vaswani et al. decode with a beam of 4 and $\alpha = 0.6$, but they take the penalty of Wu et al.
# (2016), which divides by $((5 + T) / 6)^\alpha$. So values of $\alpha$ do not carry over between
# formulas.

# %%
rows = []
for length_penalty in (0, 1):
    nbest, _ = search_beam(source, beam_size=5, length_penalty=length_penalty)
    for score, token_ids in nbest[:3]:
        text, length = tokenizer.decode(token_ids), len(token_ids) - 1
        rows.append({"α": length_penalty, "hypothesis": text, "T": length, "score": f"{score:.2f}"})
table(rows, f"The three best of a beam of five for '{SENTENCE}', computed here.")

# %% [markdown]
# On this sentence the penalty does harm: it promotes a longer and sillier translation over the
# right one. It is a heuristic, with no basis in the model's probabilities, and it also makes our
# rule for stopping a guess, since a hypothesis can now raise its score by growing. It has to earn
# its place on average, over a whole validation set.
#
# ## Experiment: beam size and BLEU
#
# **Predict before you read on.** A wider beam makes fewer search errors. With $\alpha = 0$, what
# will happen to the probability of the output as the beam grows? To its length? To BLEU?
#
# The toy grammar leaves a model too little doubt for a search to matter. So we check the mechanism
# with the bundled model, on sentences that are long enough to trouble it, and take BLEU from the
# recorded run.

# %%
HARD_SENTENCES = [
    "Obwohl es den ganzen Tag geregnet hatte, wollten die Kinder unbedingt draußen spielen.",
    "Der Zug, mit dem wir nach Hamburg fahren wollten, ist leider ausgefallen.",
    "Nach dem Essen räumte mein Bruder die Küche auf und brachte den Müll hinaus.",
    "Sie hat mir versprochen, dass sie sich morgen früh um die Rechnung kümmert.",
    "Je länger ich darüber nachdenke, desto weniger gefällt mir dein Vorschlag.",
    "Wegen einer Baustelle müssen alle Busse einen Umweg durch die Altstadt fahren.",
    "Hätte ich das früher gewusst, wäre ich gar nicht erst hingegangen.",
    "Die Nachbarn beschweren sich ständig darüber, dass unser Hund nachts bellt.",
]
mean_log_probs, mean_lengths = {}, {}
for beam_size in (1, 2, 10):
    hypotheses = bundled.translate(HARD_SENTENCES, beam=beam_size, length_penalty=0)
    likelihoods = bundled.score(HARD_SENTENCES, hypotheses)
    mean_log_probs[beam_size] = np.mean([likelihood.log_prob for likelihood in likelihoods])
    mean_lengths[beam_size] = np.mean([len(ids) for ids in tokenizer.encode(hypotheses)])
    print(
        f"beam {beam_size:2}: mean log-probability {mean_log_probs[beam_size]:.1f}, "
        f"mean length {mean_lengths[beam_size]:.1f} tokens"
    )
assert mean_log_probs[10] > mean_log_probs[1] and mean_lengths[10] < mean_lengths[1]

# %% [markdown]
# The wider beam finds more probable translations, and they are a little shorter. The recorded run
# does the same with a small model trained on Multi30k, for the whole validation set and both values
# of $\alpha$.


# %% tags=["hide-input"]
def compute_length_ratio(hypotheses, references):
    hypothesis_word_count = sum(len(line.split()) for line in hypotheses)
    return hypothesis_word_count / sum(len(line.split()) for line in references)


if chapter.scale != "toy":
    translator = chapter.train(corpus, **settings).translator()
    sources, references = zip(*corpus.valid, strict=True)
    beam_sizes = chapter.choose(toy=[], laptop=[1, 2, 5, 20, 100], full=[1, 2, 5, 20, 100, 500])
    for alpha in (0, 1):
        outputs = {
            str(k): translator.translate(sources, beam=k, length_penalty=alpha, batch_size=640 // k)
            for k in beam_sizes
        }
        chapter.evaluate(
            f"alpha {alpha}",
            outputs,
            corpus,
            "valid",
            length={k: compute_length_ratio(lines, references) for k, lines in outputs.items()},
            log_probability={
                k: np.mean([entry.log_prob for entry in translator.score(sources, lines)])
                for k, lines in outputs.items()
            },
        )

figure, (left, middle, right) = plots.create_figure(3, height=2.8)
for alpha in (0, 1):
    rows = chapter.recorded_rows(f"alpha {alpha}")
    beam_sizes = [int(k) for k in rows]
    left.plot(beam_sizes, [row["log_probability"] for row in rows.values()], "o-", markersize=4)
    middle.plot(beam_sizes, [row["length"] for row in rows.values()], "o-", markersize=4)
    plots.plot_confidence_band(right, beam_sizes, rows.values(), f"α = {alpha}")
left.set(ylabel="log-probability of a sentence")
middle.set(ylabel="length / reference's length")
for axes in (left, middle, right):
    plots.set_log_ticks(axes, beam_sizes)
    axes.set(xlabel="beam size")
figure.legend(loc="outside upper right", ncols=2)
chapter.show(
    figure,
    "beams-recorded",
    "Recorded on Multi30k: with α = 0, wide beams find more probable, shorter, worse sentences.",
    alt="Three plots against beam size. Log-probability rises for both length penalties. Length "
    "and BLEU fall without a penalty; with it, length is steady and BLEU rises, then levels off.",
)
chapter.show_recorded_scores("alpha 0", "length", "log_probability")
chapter.show_recorded_scores("alpha 1", "length", "log_probability")

# %% [markdown]
# The first table is for $\alpha = 0$ and the second for $\alpha = 1$, with a row for each beam
# size. Without the penalty, a beam of 100 is about 4 BLEU *worse* than greedy search, and its
# output is a quarter shorter than the references. This is known as the **beam search curse**.
#
# The search does its job, for the probability rises. These are model errors: the model's most
# probable sentence is not its best. Where a thought can be put in many ways, the probability of
# "say it all" is divided among them, while there are few ways to stop early. Label smoothing, which
# chapter 8 explains, adds to this by lowering the probability of every good token. Stahlberg and
# Byrne searched exactly, and report that the mode is often the empty sentence. So a narrow beam
# works partly because it fails to find the mode.
#
# With the penalty, a beam of five gains 1.7 BLEU over greedy search, and wider beams add nothing
# that we can measure. That is why five, with $\alpha = 1$, is the default.
#
# ## Sampling: temperature, top-k and nucleus
#
# We need not look for the mode at all. Draw each token at random by its probability, append it, and
# repeat. This is **ancestral sampling**, and the whole sentence is then an exact sample from
# $p(y \mid x)$. It gives variety, which chapter 14 needs to make training data, and chapter 16 to
# collect candidates.
#
# The trouble is the tail. Thousands of tokens, each absurd and each very unlikely, are together
# quite likely. If they hold 5% at each step, then a sentence of twenty tokens avoids them all with
# probability $0.95^{20}$, about one time in three. So we sample from a modified distribution $q$. A
# **temperature** $\tau$ divides the logits before the softmax, which is the same as
#
# $$
# q(v) = \frac{p(v)^{1/\tau}}{\sum_{v'} p(v')^{1/\tau}}
# $$
#
# With $\tau = 0.5$, probabilities of 0.8 and 0.2 become 0.94 and 0.06. As $\tau$ approaches 0 we
# get greedy search, and above 1 the distribution gets flatter. Or we cut the tail off: keep a set
# of tokens $C$, give the others nothing, and renormalize.
#
# $$
# q(v) = \frac{p(v)}{\sum_{v' \in C} p(v')} \quad \text{for } v \in C
# $$
#
# **Top-k sampling** keeps the $k$ most probable tokens. But no one $k$ suits every step: in the
# middle of a word only one token is right, and at the start of a sentence dozens may be.
# **Nucleus sampling**, or top-p, adapts, by keeping the fewest tokens whose probabilities sum to at
# least `top_p`. **Epsilon sampling** keeps every token whose own probability is at least
# $\epsilon$. Take five tokens with probabilities 0.5, 0.25, 0.15, 0.09 and 0.01. Top-k with $k = 2$
# keeps two of them. A nucleus of 0.8 keeps three, since two reach only 0.75. And $\epsilon = 0.02$
# keeps four.


# %%
def truncate_distribution(log_probs, temperature=1.0, top_k=None, top_p=None, epsilon=None):
    """Return the distribution q [V] to sample from, given `log_probs` [V]."""
    probs, token_ids = (log_probs / temperature).softmax(dim=0).sort(descending=True)
    is_kept = torch.ones_like(probs, dtype=torch.bool)
    if top_k:
        is_kept[top_k:] = False
    if top_p:
        is_kept &= probs.cumsum(dim=0) - probs < top_p  # the mass of the more probable tokens
    if epsilon:
        is_kept &= probs >= epsilon
    is_kept[0] = True  # never remove the most probable token
    q = torch.zeros_like(probs)
    q[token_ids[is_kept]] = probs[is_kept]
    return q / q.sum()


def sample_translation(source, max_length=40, **options):
    token_ids = [BOS]
    while token_ids[-1] != EOS and len(token_ids) <= max_length:
        q = truncate_distribution(compute_next_log_probs(source, [token_ids])[0], **options)
        token_ids.append(torch.multinomial(q, num_samples=1).item())
    return tokenizer.decode(token_ids)


log_probs = torch.tensor([0.5, 0.25, 0.15, 0.09, 0.01]).log()
expected = torch.tensor([0.5, 0.25, 0.15, 0, 0]) / 0.9
assert_close(truncate_distribution(log_probs, top_p=0.8), expected)

log_probs = compute_next_log_probs(source, [[BOS]])[0]
for options in [{"temperature": 0.7}, {"top_k": 10}, {"top_p": 0.8}, {"epsilon": 0.02}]:
    expected = filter_top_k_top_p(log_probs, SearchSettings(**options))
    assert_close(truncate_distribution(log_probs, **options), expected)

# %%
torch.manual_seed(chapter.seed)
LINE = "Das Wetter ist heute wirklich schön."
rows = [
    {
        "ancestral sampling": sample_translation(encode_source(LINE)),
        "epsilon 0.02": sample_translation(encode_source(LINE), epsilon=0.02),
    }
    for _ in range(8)
]
table(rows, f"Samples for '{LINE}', computed here.")

# %% [markdown]
# In the left column, look for the token at which a sample goes astray. Cutting the tail keeps the
# honest variety and loses most of the nonsense. The recorded run measures both sides of that trade.
# It scores one sample of each validation sentence, and counts how many of five samples differ.

# %% tags=["hide-input"]
SAMPLING_METHODS = {
    "plain sampling": {"sample": True},
    "temperature 0.7": {"temperature": 0.7},
    "top-k 10": {"top_k": 10},
    "nucleus 0.8": {"top_p": 0.8},
    "epsilon 0.02": {"epsilon": 0.02},
}
if chapter.scale != "toy":
    outputs, distinct_counts = {"beam search": translator.translate(sources)}, {"beam search": 1.0}
    for label, options in SAMPLING_METHODS.items():
        outputs[label] = translator.translate(sources, **options)
        sample_lists = translator.nbest(sources, 5, **options)
        distinct_counts[label] = np.mean([len(samples) for samples in sample_lists])
    chapter.evaluate("sampling", outputs, corpus, "valid", different_of_five=distinct_counts)
chapter.show_recorded_scores("sampling", "different_of_five")

# %% [markdown]
# Every method loses to beam search, and plain ancestral sampling, the most varied, loses most. Each
# method was run at one setting, so the table does not rank the other four. If you need one
# translation, search for it. Samples come into their own in numbers: exercise 4 draws several, and
# picks the one that agrees most with the others.
#
# ## The KV cache
#
# Our searches are wasteful. `compute_next_log_probs` encodes the source again at every step, and
# runs the decoder over the whole prefix only to use its last position. A translation of T tokens
# costs $1 + 2 + \dots + T$ decoder positions, which for twenty tokens is 210.
#
# Thanks to the causal mask, nothing at a position depends on later tokens. So its keys and values,
# in every layer, never change once they are computed. And they are all that later positions need
# from it: its query was used once, for its own output. The **key-value cache** (KV cache) stores
# them. At step $t$, each layer projects only the newest position to $q_t$, $k_t$ and $v_t$, appends
# the last two, and attends:
#
# $$
# \text{output}_t =
# \operatorname{softmax}\left(\frac{q_t \, [k_1; \dots; k_t]^\top}{\sqrt{d_k}}\right)
# [v_1; \dots; v_t]
# $$
#
# Here the semicolons stack rows. No mask is needed, because the future is not in the cache.
# Cross-attention is simpler still: its keys and values depend only on the source, so we compute
# them once. Decoding one position at a time from a stored state is called **incremental decoding**.
# An RNN does it by nature, with its hidden state as the cache.

# %% tags=["hide-input"]
chapter.show(
    diagrams.draw_kv_cache(),
    "kv-cache",
    "Each step computes one query, one key and one value, and takes the rest from the cache.",
    alt="The newest token's hidden state is projected to a key and a value, which are appended to "
    "those of three earlier tokens, and to a query, which attends to all four.",
)

# %% [markdown]
# We write the step with the bundled model's own sublayers, which are pre-LN. The library's
# attention comes in two halves for just this purpose: `project_key_value` makes a `Memory`, a pair
# of keys and values, and calling the module attends to one. Note the argument `position`. The new
# token is alone in its tensor, so the positional encoding must be told where it stands. Forgetting
# that is the classic bug of a cache.


# %%
@torch.no_grad()
def decode_step(token_ids, position, kv_cache, encoder_kv):
    """Return log-probabilities [K, V] after `token_ids` [K, 1], and extend `kv_cache` in place."""
    x = model.target_embedding(token_ids, position)  # [K, 1, D]
    for index, layer in enumerate(model.decoder):
        hidden = layer.self_attn_residual.norm(x)
        keys, values = layer.self_attention.project_key_value(hidden, position)  # [K, H, 1, d_k]
        if position > 0:
            keys = torch.cat([kv_cache[index].keys, keys], dim=2)  # [K, H, position + 1, d_k]
            values = torch.cat([kv_cache[index].values, values], dim=2)
        kv_cache[index] = Memory(keys, values)
        x = x + layer.self_attention(hidden, kv_cache[index], None)  # no mask
        x = x + layer.cross_attention(layer.cross_attn_residual.norm(x), encoder_kv[index], None)
        x = x + layer.feed_forward(layer.ffn_residual.norm(x))
    return model.head(model.decoder_norm(x[:, 0]))


encoder_output = model.encode(source, None)  # once; a single sentence has no padding to mask
encoder_kv = [layer.cross_attention.project_key_value(encoder_output) for layer in model.decoder]
kv_cache = {}
for position, token_id in enumerate(greedy_ids[:-1]):
    cached = decode_step(torch.tensor([[token_id]]), position, kv_cache, encoder_kv)
    uncached = compute_next_log_probs(source, [greedy_ids[: position + 1]])
    assert_close(cached, uncached, atol=1e-4, rtol=0)
print(f"{len(kv_cache)} layers, each with keys and values of shape {list(kv_cache[0].keys.shape)}")

# %% [markdown]
# The cache is exact: at every step, it gives the log-probabilities that the full computation gives.
# In beam search there is one more duty. Row $i$ of the cache belongs to hypothesis $i$, and after
# pruning, the new hypothesis $i$ may descend from any old one. If the survivors have the
# `beam_index` values 0, 0 and 2, then every cached tensor must become `tensor[[0, 0, 2]]`. That is
# what `reorder` does. Without it, the search runs with no error, and each hypothesis continues from
# another's past.
#
# You can now read the rest of `MarianAttention`. Its `EncoderDecoderCache` holds a
# `self_attention_cache`, our `kv_cache`, and a `cross_attention_cache`, our `encoder_kv`. The
# method `update` is our `torch.cat`, and the flag `is_updated` says that a layer has already
# projected the source. `cache_length` in `MarianDecoder` is our `position`.
#
# What does the cache save? The recorded run decodes batches of 32 sentences with the library's
# `step`, and again without a cache.


# %% tags=["hide-input"]
@torch.no_grad()
def decode_with_cache(source, token_ids):
    state = model.start(source)
    for position in range(token_ids.size(1)):
        log_probs, state = model.step(state, token_ids[:, position : position + 1])
    return log_probs[:, 0]


@torch.no_grad()
def decode_without_cache(source, token_ids):
    state = model.start(source)  # for a fair comparison, the encoder runs only once here too
    for length in range(1, token_ids.size(1) + 1):
        hidden, _ = model.decode(state, token_ids[:, :length], causal_mask(length, source.device))
        log_probs = model.head.build_shortlist_head()(hidden[:, -1])
    return log_probs


def count_flops(decode, inputs):
    with FlopCounterMode(display=False) as counter:
        decode(*inputs)
    return counter.get_total_flops()


def measure_seconds(decode, inputs, repeat_count=5):
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        decode(*inputs)
        durations.append(time.perf_counter() - start_time)
    return min(durations)


torch.manual_seed(0)
for length in chapter.choose(toy=[5], laptop=[5, 10, 20, 40, 80], full=[5, 10, 20, 40, 80]):
    inputs = torch.randint(300, len(tokenizer), (2, 32, length))  # 32 sources, and their targets
    assert_close(decode_with_cache(*inputs), decode_without_cache(*inputs), atol=1e-3, rtol=1e-5)
    if chapter.scale != "toy":
        flop_ratio, time_ratio = (
            measure(decode_without_cache, inputs) / measure(decode_with_cache, inputs)
            for measure in (count_flops, measure_seconds)
        )
        chapter.record(
            str(length), corpus, "random", experiment="cache", work=flop_ratio, time=time_ratio
        )

rows = chapter.recorded_rows("cache")
figure, axes = plots.create_figure(height=2.6, width=5)
for key, label in (("work", "FLOPs in linear layers"), ("time", "time")):
    ratios = [row[key] for row in rows.values()]
    axes.plot([int(length) for length in rows], ratios, "o-", markersize=4, label=label)
axes.set(xlabel="tokens in a sentence", ylabel="without the cache / with it", xlim=0, ylim=0)
axes.legend()
chapter.show(
    figure,
    "cache",
    "Recorded with the bundled model on a CPU: the saving grows with the length.",
    alt="Two rising lines. At 80 tokens, decoding without a cache takes about 15 times the "
    "floating-point operations and 5 times the time.",
)

# %% [markdown]
# The saving in floating-point operations (FLOPs) grows in step with the length. It is less than the
# $T/2$ that the count of positions suggests, because the encoder and the output layer cost the same
# either way. In time the saving is smaller still, since many small matrix products run less
# efficiently than a few large ones.
#
# The price is memory. Each hypothesis stores a key and a value of D numbers, for each position and
# each of $L$ decoder layers, which makes $2 L T D$ numbers. For the base Transformer, with 64
# sentences, a beam of 5 and 50 tokens, that is 98 million numbers, more than the model has
# parameters.
#
# ## Look inside: exposure bias and hallucination
#
# Under teacher forcing, every prefix that the model sees in training comes from a correct
# translation. In search it must continue its own prefixes, mistakes included, and it has never been
# taught how. This mismatch is **exposure bias**. We can provoke it by forcing the first words, and
# letting greedy search go on from there.

# %%
LINE = "Meine Schwester macht heute die alte Tür auf."
rows = []
for prefix_text in ["My sister", "Today", "My sister makes", "The cat", "I don't"]:
    prefix = [BOS, *tokenizer.encode([prefix_text])[0]]
    _, token_ids = search_greedy(encode_source(LINE), prefix)
    rows.append({"forced prefix": prefix_text, "output": tokenizer.decode(token_ids)})
table(rows, f"Greedy continuations for '{LINE}', computed here.")

# %% [markdown]
# The model cannot take a token back, and it never says that something has gone wrong. It treats the
# prefix as correct, and makes what it can of the rest. The decoder is a language model of English
# as well as a translator, and when prefix and source disagree, it will give up part of the source
# to keep the sentence going.
#
# The same happens when the source is unlike the training data. Output that reads like a translation
# but has content with no basis in the source is a **hallucination**. The bundled model was trained
# on short, everyday sentences, so we give it a line of financial news ("the central bank's interest
# rate remains unchanged"), some random letters, and one word repeated.

# %%
UNUSUAL_LINES = [
    "Der Zinssatz der Zentralbank bleibt unverändert.",
    "xqz vbn rrt",
    "Die die die die die die.",
]
rows = []
for line in [LINE, *UNUSUAL_LINES]:
    ((best,),) = bundled.nbest([line], 1)
    rows.append({"source": line, "beam search": best.text, "score": f"{best.score:.2f}"})
table(rows, "Computed here. The score is the mean log-probability of a token.")

# %% [markdown]
# Nothing in the German mentions a crew or a vaccination. The softmax must put its probability
# somewhere, and there is no token for "I do not know". A low score is a useful warning, as the
# comparison with the first row shows, but it is no guarantee, for a model can also be confidently
# wrong. Large models hallucinate more fluently than this one, which makes it harder for a reader to
# notice. Wang and Sennrich trace part of the problem to exposure bias, and find it worst outside
# the training domain. Misaligned training pairs are another cause, since they teach the model to
# ignore its source.
#
# ## Scale up
#
# ```bash
# python chapters/06_search.py --scale laptop
# python chapters/06_search.py --scale full --dry-run
# echo "Der Laden hat zu." | nmt translate de-en --nbest 5 --length-penalty 0
# echo "Der Laden hat zu." | nmt translate de-en --nbest 5 --epsilon 0.02
# ```
#
# The first line made the record that you have been reading. The second prints the plan and the cost
# for a GPU, which we have not run.
#
# In transformers, all of this chapter is the method `generate`, and in fairseq it is the class
# `SequenceGenerator`. Both divide by $T^\alpha$, as we do.
#
# | Here | transformers | fairseq |
# |---|---|---|
# | `beam`, `beam_size` | `num_beams` | `beam_size` |
# | `length_penalty` | `length_penalty` | `len_penalty` |
# | `sample`, `temperature` | `do_sample`, `temperature` | `sampling`, `temperature` |
# | `top_k`, `top_p` | `top_k`, `top_p` | `sampling_topk`, `sampling_topp` |
# | `epsilon` | `epsilon_cutoff` | |
# | `kv_cache`, `encoder_kv` | `EncoderDecoderCache` | `incremental_state` |
# | `reorder` | `reorder_cache` | `reorder_incremental_state` |
#
# ## Limits
#
# Beam search promises nothing: the mode can fall out of any beam short of a vast one. The best
# $\alpha$ depends on the model and the languages, so tune it on the validation set. Our recorded
# curves come from one small model, and a stronger one may suffer less from a wide beam.
#
# No search can find a translation that the model does not know, and an n-best list is mostly one
# sentence with small changes. Finally, even with a cache, T tokens take T passes through the
# decoder, one after another. Chapters 19 and 20 try to remove that limit.
#
# ## Summary
#
# - Decoding is a search in a tree of prefixes. Greedy search follows one path, and beam search
#   keeps K.
# - A search error misses the model's mode. A model error is a mode that is a bad translation.
# - The mode tends to be too short, so use a length penalty, and keep the beam small.
# - Sampling gives variety at a price in quality. A lower temperature or a truncated tail reduces
#   the price.
# - The KV cache computes each position once, exactly, and must be reordered with the beam.
# - A model continues any prefix and translates any input, whether or not it has grounds to.
#
# ## Exercises
#
# 1. **Pencil.** One translation has 3 tokens and the log-probability $-3$, and another has 6 tokens
#    and $-4$. From which $\alpha$ on does the longer one win?
# 2. **A model of your own.** Write the example of *A* and *B* as a class with `start`, `step` and
#    `reorder`, and give it to the library's `beam_search` with beam sizes of one and two.
# 3. **Search error or model error?** When the output differs from the reference, either the model
#    prefers the reference and the search missed it, or the model prefers the output. Train a model
#    on the toy corpus, and count both kinds.
# 4. **Open.** Instead of the most probable sample, choose the one that is most like the other
#    samples, by chrF. Can that beat beam search?
#
# Worked answers are in the [solutions](solutions/06_search.py).
#
# ## Reading
#
# - Sutskever, Vinyals and Le (2014), [*Sequence to Sequence Learning with Neural
#   Networks*](https://arxiv.org/abs/1409.3215). Beam search for a neural translator.
# - Wu et al. (2016), [*Google's Neural Machine Translation
#   System*](https://arxiv.org/abs/1609.08144). The length penalty that the Transformer paper uses.
# - Koehn and Knowles (2017), [*Six Challenges for Neural Machine
#   Translation*](https://arxiv.org/abs/1706.03872). Wide beams do harm.
# - Murray and Chiang (2018), [*Correcting Length Bias in Neural Machine
#   Translation*](https://arxiv.org/abs/1808.10006). The harm is mostly length bias.
# - Stahlberg and Byrne (2019), [*On NMT Search Errors and Model
#   Errors*](https://arxiv.org/abs/1908.10090). By exact search, the most probable translation is
#   often the empty one.
# - Holtzman et al. (2020), [*The Curious Case of Neural Text
#   Degeneration*](https://arxiv.org/abs/1904.09751). Nucleus sampling.
# - Eikema and Aziz (2020), [*Is MAP Decoding All You Need?*](https://arxiv.org/abs/2005.10283) The
#   distribution is better than its mode.
# - Wang and Sennrich (2020), [*On Exposure Bias, Hallucination and Domain Shift in Neural Machine
#   Translation*](https://arxiv.org/abs/2005.03642). How the three are connected.

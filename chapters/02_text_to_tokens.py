# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # From text to tokens
#
# **A network takes ids from a fixed list. How do we give it text, whose words never end?**
#
# In chapter 1 a corpus went in and a translator came out. Here we follow the text on its way. No
# step is difficult, and a mistake in any of them spoils every score that comes after. By the end
# you will be able to:
#
# - build the two standard subword algorithms, byte-pair encoding and the unigram model;
# - choose the size of a vocabulary;
# - pad and batch sentences without wasting half of the computation;
# - clean a corpus, and split it so that the test set is really new.
#
# You need chapter 1. The toy run takes under a minute, and the `laptop` run about five minutes.

# %%
SCALE = "toy"  # or "laptop" or "full"; a script takes --scale

import math
import unicodedata
from collections import Counter
from dataclasses import replace
from itertools import compress, pairwise

import numpy as np
import torch
from sentencepiece import SentencePieceProcessor

from nmt_core import Translator
from nmt_core.course import Chapter, note, plots, table
from nmt_core.course.diagrams import Canvas, Role
from nmt_core.data import leakage
from nmt_core.data.batching import batch_by_size
from nmt_core.data.cleaning import clean_pairs, describe_drop_counts
from nmt_core.data.indexed_dataset import IndexedDataset
from nmt_core.data.tokenizer import BOS, EOS, PAD, RESERVED_TOKEN_COUNT, SentencePieceTokenizer
from nmt_core.data.toy import corpus as toy

chapter = Chapter("02_text_to_tokens", SCALE)
SHAPE = {"encoder_layers": 2, "decoder_layers": 1, "dropout": 0.0, "positions": "rotary"}
corpus_name, settings = chapter.plan(
    toy=("toy", SHAPE | {"steps": 200, "width": 64, "subword_type": "bpe", "valid_every": 200}),
    laptop=("multi30k", SHAPE | {"minutes": 0.75, "width": 96}),
    full=("iwslt14-de-en", {"preset": "iwslt14"}),
    runs=5,
)
corpus = chapter.corpus(corpus_name, "en", "de")

# %% [markdown]
# ## Where words fail: the out-of-vocabulary problem
#
# A **tokenizer** splits text into tokens and maps each to its id; turning ids back into text is
# **detokenization**. The obvious token is the word. List every word of the training text, number
# them, and use a special token, `<unk>`, for any other. Such a word is **out of vocabulary** (OOV):
# the model cannot tell it from any other unknown word, and can never generate it.
#
# How often will that happen? We let the training text grow, and count the validation sentences that
# hold a German word which it lacks.


# %%
def split_words(sentence):
    return [word.strip(".,!?") for word in sentence.split()]


def compute_oov_percent(train_pairs):
    vocabulary = {word for _, german in train_pairs for word in split_words(german)}
    has_oov = [not vocabulary.issuperset(split_words(german)) for _, german in corpus.valid]
    return 100 * np.mean(has_oov)


sizes = np.geomspace(30, len(corpus.train), 12).astype(int).tolist()
oov_percents = [compute_oov_percent(corpus.train[:size]) for size in sizes]

# %% tags=["hide-input"]
chapter.record("words", corpus, "valid", experiment="unknown", pairs=sizes, percent=oov_percents)
recorded = chapter.recorded_rows("unknown")["words"]
figure, axes = plots.create_figure(height=2.8)
axes.plot(sizes, oov_percents, label=f"{corpus_name}, computed here")
axes.plot(recorded["pairs"], recorded["percent"], label="Multi30k, recorded")
plots.set_log_ticks(axes, [30, 300, 3000, 30_000])
axes.set(xlabel="training pairs", ylabel="% of sentences with an OOV word", ylim=0)
axes.legend()
chapter.show(
    figure,
    "unknown",
    "Our grammar runs out of new words. Real German does not.",
    alt="Sentences with an OOV word, against training pairs. The toy curve falls to about zero. "
    "The Multi30k curve is still at 30% after 29,000 pairs.",
)

# %% [markdown]
# Even in captions, after all 29,000 pairs, three sentences in ten cannot be generated. German makes
# it worse by building words on the spot, but every language has names, numbers and typing errors. A
# larger list helps less and less, because the words that it adds are too rare to learn: each has an
# embedding of its own, which knows nothing of *Hund* when it meets *Hunden*.
#
# Single characters would hardly ever run out. They would also make every sentence about five times
# as long, and leave the network to learn spelling before it can learn meaning. We want something
# between: whole words where they are frequent, and smaller pieces elsewhere. Such tokens are
# **subwords**, and a way of splitting a text into them is a **segmentation**. A subword algorithm
# has two parts: training, which chooses the vocabulary from a corpus, and encoding, which segments
# any text with it.
#
# ## Byte-pair encoding (BPE)
#
# ### Learning the merges
#
# **Byte-pair encoding** (BPE) starts from characters and repeats one move: find the two adjacent
# tokens that occur together most often, and join them into a new token. That is a **merge**. With
# $f(w)$ for how often the word $w$ occurs (`word_counts`), and $n_w(a, b)$ for how often $b$
# directly follows $a$ in its current segmentation, the next merge is
#
# $$
# \operatorname*{argmax}_{(a, b)} \sum_w f(w) \, n_w(a, b)
# $$
#
# The sum (`pair_counts`) is the number of tokens that the merge will save, so BPE is a greedy way
# to compress the corpus. Each merge adds one token to the vocabulary, and we stop at whatever size
# we like.
#
# Every word begins with the mark ▁, which stands for the space before it. So the tokens alone say
# where the spaces were, and to detokenize is to join them and turn each mark back into a space.
# Merges never cross a word boundary, which lets us work on a table of word counts. Here is a small
# one, of three German verbs in the present and two in the past:
#
# | Word | malen | sagen | holen | malte | holte |
# |---|---|---|---|---|---|
# | Count | 5 | 4 | 3 | 3 | 3 |
#
# Try it before you run it. The pair `e n` occurs 5 + 4 + 3 = 12 times. Does any other pair beat it?
# Once it is merged, `l e` no longer exists, and there is a new pair, `l en`, with the count 8.


# %%
def apply_merge(tokens, pair):
    """Return `tokens` with each occurrence of the adjacent `pair` joined, from left to right."""
    merged_tokens = []
    for token in tokens:
        if merged_tokens and (merged_tokens[-1], token) == pair:
            merged_tokens[-1] += token
        else:
            merged_tokens.append(token)
    return merged_tokens


def learn_merges(word_counts, merge_count):
    segmentations = {word: list("▁" + word) for word in word_counts}
    merges = []
    for _ in range(merge_count):
        pair_counts = Counter()
        for word, tokens in segmentations.items():
            for pair in pairwise(tokens):
                pair_counts[pair] += word_counts[word]
        # SentencePiece breaks ties by the shorter token, and then by character order.
        candidates = sorted(pair_counts, key=lambda pair: (len("".join(pair)), "".join(pair)))
        best_pair = max(candidates, key=pair_counts.get)  # the first of the most frequent
        merges.append(best_pair)
        for word, tokens in segmentations.items():
            segmentations[word] = apply_merge(tokens, best_pair)
    return merges


TEXT = "malen " * 5 + "sagen " * 4 + "holen " * 3 + "malte " * 3 + "holte " * 3
word_counts = Counter(TEXT.split())
merges = learn_merges(word_counts, merge_count=11)

# %% [markdown]
# ### Encoding with the merges
#
# The trained tokenizer is nothing but that ordered list. To encode a word, split it into characters
# and replay the merges in the order in which they were learnt. The order matters, because later
# merges are made of the results of earlier ones.


# %%
def encode_bpe(word, merges):
    tokens = list("▁" + word)
    for pair in merges:
        tokens = apply_merge(tokens, pair)
    return tokens


# %% tags=["hide-input"]
rows = []
for count, pair in enumerate(merges, start=1):
    examples = {word: " ".join(encode_bpe(word, merges[:count])) for word in ("malen", "sagte")}
    rows.append({"step": count, "merge": " + ".join(pair)} | examples)
table(rows, "Each merge in turn, and what it does to two words. The second is not in the text.")

# %% [markdown]
# *Sagte* never occurred, and yet it can be encoded, with the ending that *malte* and *holte*
# supplied. BPE knows nothing of grammar, though. It has only counted, and its boundaries often fall
# in the middle of a stem.
#
# The library leaves this work to **SentencePiece**, a fast implementation that trains on raw text.
# In our vocabularies the first 264 ids are reserved, for special tokens and for bytes, and the
# merges follow. They are ours, in the same order. With the vocabulary limited to those merges and
# the characters, it also segments words as we do, including words that it was not trained on.

# %%
character_count = len(set(TEXT))  # the space stands for ▁
vocab_size = RESERVED_TOKEN_COUNT + len(merges) + character_count
bpe_tokenizer = SentencePieceTokenizer.train([TEXT], vocab_size=vocab_size, model_type="bpe")

merge_ids = range(RESERVED_TOKEN_COUNT, RESERVED_TOKEN_COUNT + len(merges))
assert bpe_tokenizer.convert_ids_to_tokens(merge_ids) == ["".join(pair) for pair in merges]
for word in [*word_counts, "sagte", "gemalt", "gesagt", "halten", "mahlen"]:
    expected_tokens = bpe_tokenizer.convert_ids_to_tokens(bpe_tokenizer.encode([word])[0])
    assert encode_bpe(word, merges) == expected_tokens

# %% [markdown]
# ## The unigram language model
#
# BPE gives one segmentation and has no notion of how good it is. SentencePiece's other algorithm,
# which is the library's default, starts from such a notion. The **unigram language model** (Kudo
# 2018) gives every token $v$ a probability $p(v)$, and pretends that a text is made by drawing
# tokens independently. A segmentation $s = (s_1, \dots, s_n)$ then has the probability
#
# $$
# P(s) = \prod_{i=1}^{n} p(s_i)
# $$
#
# and to encode a word $w$ is to find the most probable member of $\mathcal{S}(w)$, the set of its
# segmentations. Every factor is below 1, so the model prefers few tokens, and among those, frequent
# ones.
#
# Take the word *malte*, leaving out ▁ for now, and a vocabulary of nine tokens: the five letters at
# 0.05 each, `mal` at 0.2, `te` at 0.25, `alt` at 0.2 and `malt` at 0.1. Draw a node for each
# position between letters, and an arc for each token that fits there. The result is a **lattice**,
# and each path through it is a segmentation.

# %% tags=["hide-input"]
canvas = Canvas(290)
nodes = [canvas.add_block(75 + 120 * index, 140, str(index), Role.FIXED, 40) for index in range(6)]
for letter, (start, end) in zip("malte", pairwise(nodes), strict=True):
    canvas.add_arrow(start, end, f"{letter}  0.05", dashed=True)
for start, end, label, y, is_best in [
    (0, 3, "mal  0.2", 75, True),
    (3, 5, "te  0.25", 75, True),
    (1, 4, "alt  0.2", 200, False),
    (0, 4, "malt  0.1", 235, False),
]:
    end_offset = 10 if label.startswith("malt") else -10
    corners = [(nodes[start].x + 10, y), (nodes[end].x + end_offset, y)]
    canvas.add_arrow(nodes[start], nodes[end], label, via=corners, dashed=not is_best)
canvas.add_text(375, 22, "P(mal, te) = 0.2 × 0.25 = 0.05          P(malt, e) = 0.1 × 0.05 = 0.005")
canvas.add_footnote("Node j is the position after j letters. Solid arcs are the best path.")
chapter.show(
    canvas.figure,
    "lattice",
    "The best path through 'malte' does not begin with the longest token.",
    alt="Six nodes in a row, joined by the letters m, a, l, t and e. Longer arcs are labelled "
    "mal, te, alt and malt. The arcs mal and te form the best path.",
)

# %% [markdown]
# ### Viterbi segmentation
#
# Always taking the longest token that fits gives `malt e`, ten times less probable than `mal te`.
# Trying every path is safe, but a word of $n$ letters can have $2^{n-1}$ of them, and a Japanese
# sentence is one long word.
#
# The way out is that the best path to a node ends with some arc, and what comes before that arc
# must be the best path to where it starts. Let $\delta_j$ (`best_scores[end]`) be the
# log-probability of the best segmentation of the first $j$ letters, and $w_{i:j}$ the letters
# between nodes $i$ and $j$ (`word[start:end]`):
#
# $$
# \delta_0 = 0, \qquad \delta_j = \max_{i < j} \left[ \delta_i + \log p(w_{i:j}) \right]
# $$
#
# Fill these in from left to right, note which $i$ won each time, and follow those back-pointers
# from the end. This is the **Viterbi algorithm**, a case of dynamic programming. In our lattice,
# written as probabilities, the best paths to nodes 1, 2 and 3 have 0.05, 0.0025 and 0.2. Node 4 can
# be reached by `t` (0.2 × 0.05), by `alt` (0.05 × 0.2) or by `malt` (0.1), which wins. At node 5,
# `e` gives 0.1 × 0.05 and `te` gives 0.2 × 0.25. So the best path never visits node 4.


# %%
def segment_viterbi(word, log_probs):
    """Return the most probable segmentation of `word`, whose characters are all in `log_probs`."""
    best_scores = [0.0] + [-math.inf] * len(word)
    back_pointers = [0] * (len(word) + 1)
    for end in range(1, len(word) + 1):
        for start in range(end):
            path_score = best_scores[start] + log_probs.get(word[start:end], -math.inf)
            if path_score > best_scores[end]:
                best_scores[end], back_pointers[end] = path_score, start

    tokens, end = [], len(word)
    while end > 0:
        tokens.append(word[back_pointers[end] : end])
        end = back_pointers[end]
    return tokens[::-1]


probs = dict.fromkeys("malte", 0.05) | {"mal": 0.2, "te": 0.25, "alt": 0.2, "malt": 0.1}
assert segment_viterbi("malte", {token: math.log(p) for token, p in probs.items()}) == ["mal", "te"]

# %% [markdown]
# That is the whole encoder. The German-English model that comes with the library has a unigram
# vocabulary, whose file stores each token's log-probability. Given those numbers, our function must
# reproduce SentencePiece on every word.

# %%
translator = Translator.load("de-en", device="cpu")
tokenizer = translator.tokenizer
processor = SentencePieceProcessor(model_proto=tokenizer.model)
log_probs = {
    processor.id_to_piece(token_id): processor.get_score(token_id)
    for token_id in range(RESERVED_TOKEN_COUNT, len(tokenizer))
}

words = {word for pair in toy.pairs(500) for line in pair for word in line.split()}
for word in words:
    assert segment_viterbi("▁" + word, log_probs) == processor.encode(word, out_type=str)
print(f"{len(words):,} words are segmented as SentencePiece segments them.")
print(segment_viterbi("▁Fahrradschlüsselanhänger", log_probs))

# %% [markdown]
# ### Training by expectation-maximization (EM)
#
# Where do the probabilities come from? As in chapter 1, we maximise the log-likelihood of the
# corpus. A word can arise by any of its segmentations, so its probability is their sum:
#
# $$
# \mathcal{L} = \sum_w f(w) \log \sum_{s \in \mathcal{S}(w)} P(s)
# $$
#
# If we knew the segmentations, we would just count tokens. If we knew the probabilities, we could
# find the segmentations. We know neither: the segmentation is a **latent variable**, one that the
# model needs and the data do not show. **Expectation-maximization** (EM) breaks the circle by
# starting from any probabilities and alternating two steps.
#
# The E-step lets all segmentations of a word share its count, each in proportion to its
# probability. That fraction is its posterior probability, $P(s \mid w)$. With $n_s(v)$ for how
# often token $v$ occurs in $s$, the token's expected count is $c(v)$:
#
# $$
# P(s \mid w) = \frac{P(s)}{\sum_{s' \in \mathcal{S}(w)} P(s')}, \qquad
# c(v) = \sum_w f(w) \sum_{s \in \mathcal{S}(w)} P(s \mid w) \, n_s(v)
# $$
#
# The M-step treats those counts as if they had been observed:
#
# $$
# p(v) \leftarrow \frac{c(v)}{\sum_u c(u)}
# $$
#
# In our lattice the six paths sum to 0.056, so `mal te` has the posterior 0.05 / 0.056 = 0.89 and
# `malt e` has 0.09. The three occurrences of *malte* add 2.7 to the count of `te`, and 0.27 to that
# of `malt`. A token that is useful in many words collects counts from all of them, becomes more
# probable, and wins a larger fraction next time. No iteration can lower $\mathcal{L}$, although EM
# may stop at a local maximum.
#
# We run it on the five verbs, starting from equal probabilities for all their substrings of up to
# three letters. These words are short enough to list every path. SentencePiece gets the same sums
# from a recurrence like Viterbi's, as exercise 2 shows.


# %%
def list_segmentations(word, vocabulary):
    if not word:
        return [[]]
    segmentations = []
    for end in range(1, len(word) + 1):
        if word[:end] in vocabulary:
            for suffix_tokens in list_segmentations(word[end:], vocabulary):
                segmentations.append([word[:end], *suffix_tokens])
    return segmentations


def run_em_step(word_counts, probs):
    """Return the new token probabilities, and the log-likelihood of the corpus under `probs`."""
    expected_counts, log_likelihood = dict.fromkeys(probs, 0.0), 0.0
    for word, count in word_counts.items():  # E-step
        paths = list_segmentations(word, probs)
        path_probs = [math.prod(probs[token] for token in path) for path in paths]
        word_prob = sum(path_probs)
        log_likelihood += count * math.log(word_prob)
        for path, path_prob in zip(paths, path_probs, strict=True):
            for token in path:
                expected_counts[token] += count * path_prob / word_prob
    total = sum(expected_counts.values())  # M-step
    return {token: count / total for token, count in expected_counts.items()}, log_likelihood


substrings = sorted({w[i : i + n] for w in word_counts for i in range(len(w)) for n in (1, 2, 3)})
probs = dict.fromkeys(substrings, 1 / len(substrings))
log_likelihoods = []
for iteration in range(1, 21):
    probs, log_likelihood = run_em_step(word_counts, probs)
    log_likelihoods.append(log_likelihood)
    if iteration in (1, 2, 5, 10, 20):
        top_tokens = [f"{v} {probs[v]:.2f}" for v in sorted(probs, key=probs.get, reverse=True)[:6]]
        print(f"{iteration:2}: from L = {log_likelihood:6.1f} to", ", ".join(top_tokens))
assert all(later >= earlier - 1e-9 for earlier, later in pairwise(log_likelihoods))

# SentencePiece's lattice has the same paths as ours.
expected_paths = processor.nbest_encode("malte", nbest_size=100, out_type=str)
assert sorted(list_segmentations("▁malte", log_probs)) == sorted(expected_paths)

# %% [markdown]
# Nearly all the probability ends on five tokens: the three stems and the two endings. Nobody told
# EM about verbs. Reusing `mal` and `en` simply explains this text better than `ma` and `len` do.
#
# EM sets the probabilities, but not the vocabulary's size. Had we allowed whole words as tokens, it
# would have chosen them. So unigram training works from the top down, where BPE works from the
# bottom up. It starts with far too many frequent substrings, runs EM, and estimates for each token
# how much $\mathcal{L}$ would fall without it. It prunes the tokens that would be missed least,
# always keeping single characters, and repeats until few enough remain. SentencePiece's trainer has
# further refinements, so we do not compare its probabilities with ours.
#
# ### Byte fallback and joint vocabularies
#
# Here is the real vocabulary at work on harder text.

# %%
LINES = ["Wo ist der Bahnhof?", "Okonkwo paid 1984 euros.", "5 m² ☃"]
for line, ids in zip(LINES, tokenizer.encode(LINES), strict=True):
    print(*tokenizer.convert_ids_to_tokens(ids))
    assert tokenizer.decode(ids) == line

# %% [markdown]
# Everyday words are whole, and the name falls into parts. A character that the vocabulary lacks is
# encoded as its bytes in UTF-8, such as `<0xE2>`. This is **byte fallback**. All 256 bytes are
# among the reserved ids, so no text is ever `<unk>`, and decoding gives back what went in. The same
# list serves both languages, a **joint vocabulary**, so that a name is segmented alike on both
# sides and is easy to copy.
#
# In transformers, `MarianTokenizer` wraps SentencePiece too, and its `convert_ids_to_tokens` does
# what ours does. A model and its tokenizer belong together: with another tokenizer, the same ids
# select the wrong embeddings, and no error says so.
#
# ## Experiment: vocabulary size
#
# The size V is a hyperparameter, and it pulls two ways. A small vocabulary makes long sequences: a
# batch holds fewer sentences, and the decoder needs more steps for each. A large one adds D
# parameters for each token, makes every softmax more expensive, and holds tokens that occur too
# seldom to be learnt.
#
# **Predict before you read on.** Which is the worse mistake, a vocabulary that is too small or one
# that is too large? Since we are choosing a hyperparameter, we measure on the validation set.

# %%
vocab_sizes = chapter.choose(
    toy=[320, 1200], laptop=[400, 1000, 2500, 6000, 15_000], full=[500, 2000, 8000, 32_000]
)
runs = {
    f"{size:,} asked for": chapter.train(corpus, vocab_size=size, **settings)
    for size in vocab_sizes
}

# %% tags=["hide-input"]
tokenizers = {label: run.translator().tokenizer for label, run in runs.items()}
valid_targets = [german for _, german in corpus.valid]
mean_lengths = {
    label: np.mean([len(ids) for ids in run_tokenizer.encode(valid_targets)])
    for label, run_tokenizer in tokenizers.items()
}
actual_sizes = {label: len(run_tokenizer) for label, run_tokenizer in tokenizers.items()}
rows = chapter.evaluate(
    "vocabulary", runs, corpus, "valid", pieces=actual_sizes, tokens_a_sentence=mean_lengths
)
chapter.show_scores(rows, "pieces", "tokens_a_sentence")

# %% [markdown]
# After its reserved ids, the small vocabulary is little more than the alphabet, and with the same
# number of updates it is far behind. The large one holds nearly every word of the toy grammar,
# which is too regular to have any that are too rare. To look for the other end we need real text.
# In the recorded run each model had the same *time*, so the large vocabularies also paid for their
# size.

# %% tags=["hide-input"]
recorded = chapter.recorded_rows("vocabulary").values()
recorded_sizes = [row["pieces"] for row in recorded]
figure, (left, right) = plots.create_figure(2, height=2.8)
left.plot(recorded_sizes, [row["tokens_a_sentence"] for row in recorded], marker="o", markersize=4)
left.set(ylabel="tokens in a German sentence", ylim=0)
plots.plot_confidence_band(right, recorded_sizes, recorded)
for axes in (left, right):
    plots.set_log_ticks(axes, recorded_sizes)
    axes.set(xlabel="vocabulary size")
chapter.show(
    figure,
    "sizes",
    "Recorded on Multi30k: in a short run, too small a vocabulary is the costly mistake.",
    alt="As the vocabulary grows from 400 to 15,000 tokens, sentence length falls from 47 to 15 "
    "tokens and BLEU rises from 12 to 35. Both level off at about 6,000.",
)
chapter.show_recorded_scores("vocabulary", "tokens_a_sentence", "parameters", "steps")

# %% [markdown]
# Quality rises for as long as the sentences get much shorter, and then levels off. We did not reach
# the size at which it falls: the largest vocabulary doubles the parameters and gains nothing that
# we can measure, but the sampled softmax ([chapter 7](07_optimisation.py)) keeps it cheap. So here
# the size need only be large enough. The library's default grows with the square root of the
# corpus's size, and is about 6,000 for Multi30k.
#
# ## Padding and batching by length
#
# ### Padding and the attention mask
#
# A batch is a tensor of ids, [B, T], so its short sentences are filled out with `PAD` to the length
# of the longest. This is **padding**, and it must not affect any result. Chapter 1 kept it out of
# the loss. The network must also ignore it in the source, and for that it uses an
# **attention mask**: a boolean tensor, here true on tokens and false on padding. Our models compute
# it from the ids, and transformers takes it as `attention_mask`. Beware that PyTorch's
# `key_padding_mask` has the opposite meaning.
#
# Here is the test to run on any model that you write: a sentence must give the same output alone as
# beside a longer one.


# %%
def pad_batch(sentences):
    """Return the lists of ids `sentences` as one tensor [B, T], padded on the right."""
    max_length = max(len(ids) for ids in sentences)
    return torch.tensor([ids + [PAD] * (max_length - len(ids)) for ids in sentences])


sentences = [[*ids, EOS] for ids in tokenizer.encode(["Danke!", "Wo ist der Bahnhof?"])]
source = pad_batch(sentences)
print(source, source != PAD, sep="\n")
assert np.array_equal(source, IndexedDataset.from_lists(sentences).pad_batch(np.arange(2)))

with torch.no_grad():
    padded_hidden = translator.model(source, torch.tensor([[BOS], [BOS]]))  # [2, 1, D]
    unpadded_hidden = translator.model(pad_batch(sentences[:1]), torch.tensor([[BOS]]))  # [1, 1, D]
torch.testing.assert_close(padded_hidden[0], unpadded_hidden[0], atol=1e-4, rtol=1e-4)

# %% [markdown]
# ### Length bucketing
#
# Masked positions are ignored, but they are still computed. If $\ell_i$ (`lengths`) is the length
# of sentence $i$, a batch $b$ of $|b|$ sentences costs $|b| \max_{i \in b} \ell_i$ positions, and
# the fraction of an epoch that is spent on padding is
#
# $$
# 1 - \frac{\sum_i \ell_i}{\sum_b |b| \max_{i \in b} \ell_i}
# $$
#
# Take four sentences of 2, 10, 3 and 9 tokens, in batches of two. In that order they fill 2 × 10 +
# 2 × 9 = 38 positions with 24 tokens. Sorted, they fill 2 × 10 + 2 × 3 = 26. Putting sentences of
# similar length together is **length bucketing**.
#
# In translation we also measure the **batch size** in tokens, padding included, and not in
# sentences. Then every batch needs about the same memory, whether it holds many short sentences or
# a few long ones, and every update averages over about as many predictions. The library calls this
# limit `batch_tokens`, and fairseq calls it `--max-tokens`.


# %%
def batch_by_length(lengths, max_tokens):
    """Return lists of sentence indices, each of at most `max_tokens` positions once padded."""
    batches = []
    for index in np.argsort(-lengths, kind="stable").tolist():  # longest first
        # A batch's first sentence is its longest, and so sets its width.
        if batches and (len(batches[-1]) + 1) * lengths[batches[-1][0]] <= max_tokens:
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches


def compute_padding_fraction(batches, lengths):
    position_count = sum(len(batch) * lengths[batch].max() for batch in batches)
    return 1 - lengths.sum() / position_count


largest_tokenizer = list(runs.values())[-1].translator().tokenizer
target_ids = largest_tokenizer.encode([german for _, german in corpus.train])
lengths = np.array([len(ids) + 1 for ids in target_ids])  # with EOS
shuffled_indices = np.random.default_rng(0).permutation(len(lengths))
random_batches = np.array_split(shuffled_indices, lengths.sum() // 1024)
sorted_batches = batch_by_length(lengths, max_tokens=1024)

expected_batches = batch_by_size(np.argsort(-lengths, kind="stable"), lengths, max_tokens=1024)
assert sorted_batches == [batch.tolist() for batch in expected_batches]

# %% tags=["hide-input"]
figure, panels = plots.create_figure(2, height=3.0)
batches_by_label = {"at random": random_batches, "by length": sorted_batches}
for axes, (label, batches) in zip(panels, batches_by_label.items(), strict=True):
    fraction = compute_padding_fraction(batches, lengths)
    chapter.record(label, corpus, "train", experiment="padding", percent_padding=100 * fraction)
    shown = [lengths[batch] for batch in batches[len(batches) // 8 :: len(batches) // 4 + 1]]
    padded = np.concatenate([np.full(len(batch), batch.max()) for batch in shown])
    axes.stairs(padded, fill=True, color=plots.ORANGE, label="padding")
    axes.stairs(np.concatenate(shown), fill=True, color=plots.BLUE, label="tokens")
    axes.set(title=f"{label}: {fraction:.0%} padding", xlabel="sentences of four batches")
    axes.set(ylabel="length", ylim=(0, lengths.max()))
panels[1].legend()
chapter.show(
    figure,
    "padding",
    "Computed here: sorting by length removes nearly all padding.",
    alt="Sentence lengths in four batches. Random batches are ragged and about half padding. "
    "Sorted batches are four full rectangles, of different heights.",
)
chapter.show_recorded_scores("padding", "percent_padding")

# %% [markdown]
# That halves the positions to compute, at no cost. The library then shuffles the order of the
# batches, and breaks ties anew in each epoch, so that the model does not get all the long sentences
# first. It also has two sides to sort by, and so pads somewhat more than this.
#
# ## Cleaning a parallel corpus
#
# We have taken the pairs on trust. Real corpora are gathered by programs, from web pages and
# subtitles, and they hold blank lines, whole pages on one line, and sentences paired with the wrong
# translation. The library drops a pair if a side is empty or over 256 tokens, or if one side is
# more than nine times as long as the other.
#
# One rule matters more than any threshold: *drop pairs, never lines*. Remove a blank line from one
# file alone, and every later sentence is paired with its neighbour's translation.

# %%
NOISY_PAIRS = [
    ("  Good morning. ", "Guten Morgen."),
    ("Thank you.", ""),
    ("All rights reserved. " * 300, "Alle Rechte vorbehalten."),
    ("The shop is closed.", "Ich habe zwei Katzen."),
    ("Click here.", "Click here."),
]
drop_counts = Counter()
kept_pairs = clean_pairs(NOISY_PAIRS, max_length=256, drop_counts=drop_counts)
table([{"English": english, "German": german} for english, german in kept_pairs])
note(f"Dropped: {describe_drop_counts(drop_counts)}.")

# %% [markdown]
# Two bad pairs got through, for lengths cannot see meaning. The last kind is the more harmful: a
# misaligned pair is noise, but an untranslated copy teaches a consistent lesson, and the lesson is
# wrong. Exercise 3 compares them.
#
# ## Data leakage
#
# A test set must be new to the model. Picking lines at random does not ensure it, because corpora
# repeat themselves: the same sentence returns with another translation, or another full stop. Test
# material in the training set is **data leakage**, or contamination, and it lets memorising pass
# for generalization.
#
# So the library hashes each sentence, ignoring case and punctuation. Call two pairs relatives if
# they share a hash on either side. A chain of relatives forms a group, a connected component, and
# only whole groups are held out. Below, the first and third pairs share no sentence, but the second
# links them.

# %%
RELATIVES = [("Go!", "Geh!"), ("Go.", "Lauf!"), ("Run!", "Lauf!"), ("Wait!", "Warte!")]
assert leakage.find_connected_groups(leakage.hash_pairs(RELATIVES)).tolist() == [0, 0, 0, 3]

pairs = toy.pairs(500) + toy.pairs(250, wording=1)  # 250 sources occur twice
hashes = leakage.hash_pairs(pairs)  # [pairs, 2]
groups = leakage.find_connected_groups(hashes)  # [pairs]
test_masks = {
    "random lines": np.random.default_rng(chapter.seed).permutation(len(pairs)) < 100,
    "whole groups": leakage.split_by_group(hashes, sizes=[100]) == 1,
}
leak_counts = {}
for label, is_test in test_masks.items():
    leak_counts[label] = np.isin(groups[is_test], groups[~is_test]).sum()
    print(
        f"{label}: {leak_counts[label]} of {is_test.sum()} test pairs have a relative in training"
    )
assert leak_counts["random lines"] > leak_counts["whole groups"] == 0

# %% [markdown]
# How much does leakage flatter a score? The recorded run took about 8,000 pairs of Tatoeba, a
# collection of everyday sentences in which we planted nothing, and picked an eighth at random for
# testing. It then trained on two sets of equal size. One kept the test pairs' relatives, as a
# careless split would. The other had none of them.


# %% tags=["hide-input"]
def run_leakage_experiment(pool_size, steps):
    tatoeba = chapter.corpus("tatoeba-en-de", "en", "de")
    is_in_pool = leakage.split_by_group(leakage.hash_pairs(tatoeba.train), [pool_size]) == 1
    pool = list(compress(tatoeba.train, is_in_pool))
    pool = [pool[index] for index in np.random.default_rng(0).permutation(len(pool))]
    groups, test_size = leakage.find_connected_groups(leakage.hash_pairs(pool)), len(pool) // 8
    is_related = np.isin(groups[test_size:], groups[:test_size])
    related = list(compress(pool[test_size:], is_related))
    unrelated = list(compress(pool[test_size:], ~is_related))

    train_sets = {"leak-free": unrelated, "with relatives": related + unrelated[len(related) :]}
    runs = {
        label: chapter.train(replace(tatoeba, train=pairs), steps=steps, width=64, vocab_size=2000)
        for label, pairs in train_sets.items()
    }
    leak_count = int(np.isin(groups[:test_size], groups[test_size:]).sum())
    counts = {"leak-free": 0, "with relatives": leak_count}
    test_corpus = replace(tatoeba, test=pool[:test_size])
    return chapter.evaluate("leaks", runs, test_corpus, lines_with_relatives=counts)


if chapter.scale == "laptop":
    run_leakage_experiment(pool_size=8000, steps=800)
elif chapter.scale == "full":
    chapter.show_scores(run_leakage_experiment(100_000, 15_000), "lines_with_relatives")
chapter.show_recorded_scores("leaks", "lines_with_relatives")

# %% [markdown]
# Two test pairs in five had a relative, so the leakage is real. Its effect here is small, and the
# confidence interval of the BLEU gain includes zero. Probably that is because the relatives are
# worded differently and this model is too weak to memorise much. Do not count on the same with a
# stronger one.
#
# ## Languages without spaces: Japanese
#
# Japanese has no spaces, several thousand characters, and nearly the opposite word order to
# English.

# %% tags=["hide-input"]
JAPANESE = ["女の人", "は", "赤い", "ランプ", "を", "買いました", "。"]
links = [(1, 0), (2, 5), (4, 2), (5, 3), (6, 6)]
chapter.show(
    plots.plot_alignment(["The", "woman", "bought", "a", "red", "lamp", "."], JAPANESE, links),
    "japanese",
    "The gaps are ours. The verb comes last, and the markers は and を have no English partner.",
    alt="Lines join 'The woman bought a red lamp' to its Japanese translation. "
    "The line from 'bought' crosses to the end.",
)

# %% [markdown]
# Splitting at spaces would make each sentence one word. Neither of our algorithms needs spaces, for
# both only count which characters occur together. But the vocabulary must be learnt from Japanese.
# Compare the German-English vocabulary with one that the recorded run learnt from Tatoeba.

# %% tags=["hide-input"]
sentence = "".join(JAPANESE)
if chapter.scale != "toy":
    lines = [line for pair in chapter.corpus("tatoeba-en-ja", "en", "ja").train for line in pair]
    japanese_tokenizer = SentencePieceTokenizer.train(lines, vocab_size=8000)
    tokens = japanese_tokenizer.convert_ids_to_tokens(japanese_tokenizer.encode([sentence])[0])
    chapter.record_samples([{"pieces": " ".join(tokens)}])

segmentations = {
    "German-English": tokenizer.convert_ids_to_tokens(tokenizer.encode([sentence])[0]),
    "English-Japanese, recorded": chapter.recorded()["samples"][0]["pieces"].split(),
}
table(
    [
        {"vocabulary": label, "tokens": len(tokens), "first eight": " ".join(tokens[:8])}
        for label, tokens in segmentations.items()
    ]
)

# %% [markdown]
# Bytes lose nothing, but they cost three tokens a character. One more trap lies here. Many
# tokenizers, SentencePiece by default among them, first apply **Unicode normalization**, which maps
# variants of a character to one form. The form called NFKC replaces the wide punctuation and digits
# that Japanese uses with narrow ones:

# %%
QUESTION = "何時ですか？（１２時）"
print(QUESTION, "becomes", unicodedata.normalize("NFKC", QUESTION))
assert tokenizer.decode(tokenizer.encode([QUESTION])[0]) == QUESTION

# %% [markdown]
# A model trained on such text can never generate what its references hold. The library turns
# SentencePiece's normalization off.
#
# ## Scale up
#
# ```bash
# python chapters/02_text_to_tokens.py --scale laptop
# python chapters/02_text_to_tokens.py --scale full --dry-run
# nmt train --train my.en my.ja --out my-model --vocab-size 8000 --subword-type bpe
# ```
#
# The first made the record that you have been reading. The second prints the plan and the cost for
# a GPU, which we have not run. On your own files, `nmt train` does all of this chapter: it cleans,
# reports what it dropped, holds out whole groups, trains the tokenizer on the training set, and
# warns if a validation set that you gave it has leaked.
#
# ## Limits
#
# The best vocabulary size depends on the corpus and on the budget. Our recorded runs had 45 seconds
# and one seed each, which favours short sequences. With less data and more time, a smaller
# vocabulary may well win, since each of its tokens occurs more often. We did not compare BPE with
# the unigram model for translation quality.
#
# Subwords follow frequency, not meaning, so numbers and misspelt words are split in arbitrary ways.
# Our hashes find only exact relatives: "Tom is tired" and "Mary is tired" count as unrelated, and
# Tatoeba is full of such near-duplicates. And a vocabulary is chosen once. A model cannot be given
# another without further training.
#
# ## Summary
#
# - Subwords give a fixed vocabulary that can encode any text: frequent words whole, the rest in
#   pieces or bytes.
# - BPE merges the most frequent adjacent pair, again and again, and encodes by replaying the
#   merges.
# - The unigram model learns token probabilities by EM, prunes a large vocabulary, and encodes with
#   the Viterbi algorithm.
# - In a short run, too small a vocabulary is the worse mistake.
# - Mask the padding, bucket by length, and measure batches in tokens.
# - Drop pairs, never lines. Hold out groups, never lines.
#
# ## Exercises
#
# 1. **Pencil.** A text holds `ab` four times, `abc` three times and `bc` twice. With the mark ▁ and
#    our rule for ties, what are the first three merges? How is `bab` segmented?
# 2. **The forward algorithm.** Change the Viterbi recurrence so that it gives the total probability
#    of a word, over all its segmentations, without listing them. Check it on the lattice of
#    *malte*. How would you get a token's expected count in the same way?
# 3. **Two kinds of noise.** Corrupt two fifths of the toy training pairs, once by giving them
#    another pair's German, and once by copying the English. Which harms the model more?
# 4. **Open.** Write a filter that finds the misaligned pairs of exercise 3, using only the model
#    that was trained on them. `translator.score` may help.
#
# Worked answers are in the [solutions](solutions/02_text_to_tokens.py).
#
# ## Reading
#
# - Sennrich, Haddow and Birch (2016), [*Neural Machine Translation of Rare Words with Subword
#   Units*](https://arxiv.org/abs/1508.07909). BPE for translation.
# - Kudo (2018), [*Subword Regularization*](https://arxiv.org/abs/1804.10959). The unigram model,
#   and training on segmentations sampled from it.
# - Kudo and Richardson (2018), [*SentencePiece*](https://arxiv.org/abs/1808.06226). The program.
# - Sennrich and Zhang (2019), [*Revisiting Low-Resource Neural Machine
#   Translation*](https://arxiv.org/abs/1905.11901). Hyperparameters for small corpora, the
#   vocabulary among them.
# - Khayrallah and Koehn (2018), [*On the Impact of Various Types of Noise on Neural Machine
#   Translation*](https://arxiv.org/abs/1805.12282). Which kinds of bad pair do harm.

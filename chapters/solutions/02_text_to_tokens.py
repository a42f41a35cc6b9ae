# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Solutions 2: from text to tokens
#
# These answer the exercises of [chapter 2](../02_text_to_tokens.py). All scores on this page are
# computed here, on the synthetic toy corpus.

# %%
import math
from dataclasses import replace

import numpy as np

from nmt_core.course import Chapter
from nmt_core.data.tokenizer import RESERVED_TOKEN_COUNT, SentencePieceTokenizer

chapter = Chapter("02_text_to_tokens")
corpus = chapter.corpus("toy", "en", "de")
corpus = replace(corpus, valid=corpus.valid[:20], test=corpus.test[:200])

# %% [markdown]
# ## 1. Pencil
#
# At first `▁ a` and `a b` both occur 7 times, and `ab` comes first in character order. Then `▁ ab`
# occurs 7 times, and then `▁ab c` 3 times, while `b c` is left with 2. So the merges make `ab`,
# `▁ab` and `▁abc`, and `bab` is segmented as `▁ b ab`.

# %%
text = "ab " * 4 + "abc " * 3 + "bc " * 2
vocab_size = RESERVED_TOKEN_COUNT + 3 + 4  # three merges and four characters
tokenizer = SentencePieceTokenizer.train([text], vocab_size, model_type="bpe")
merge_ids = range(RESERVED_TOKEN_COUNT, RESERVED_TOKEN_COUNT + 3)
assert tokenizer.convert_ids_to_tokens(merge_ids) == ["ab", "▁ab", "▁abc"]
assert tokenizer.convert_ids_to_tokens(tokenizer.encode(["bab"])[0]) == ["▁", "b", "ab"]

# %% [markdown]
# ## 2. The forward algorithm
#
# Replace the maximum by a sum. If $\alpha_j$ is the total probability of all paths to node $j$,
# then
#
# $$
# \alpha_0 = 1, \qquad \alpha_j = \sum_{i < j} \alpha_i \, p(w_{i:j})
# $$
#
# and the word's probability is $\alpha_n$, at its last node. Let $\beta_j$ be the same total for
# the paths from node $j$ to the end. The paths through the arc from $i$ to $j$ are any path to $i$,
# then the arc, then any path from $j$. So the arc's posterior probability is
# $\alpha_i \, p(w_{i:j}) \, \beta_j / \alpha_n$, and a token's expected count is the sum over its
# arcs. This is the forward-backward algorithm. Real implementations work with logarithms, to avoid
# underflow.


# %%
def compute_total_prob(word, probs):
    alphas = [1.0]
    for end in range(1, len(word) + 1):
        alphas.append(sum(alphas[start] * probs.get(word[start:end], 0) for start in range(end)))
    return alphas[-1]


probs = dict.fromkeys("malte", 0.05) | {"mal": 0.2, "te": 0.25, "alt": 0.2, "malt": 0.1}
PATHS = ["mal te", "malt e", "mal t e", "m alt e", "m a l te", "m a l t e"]
path_probs = {path: math.prod(probs[token] for token in path.split()) for path in PATHS}
word_prob = compute_total_prob("malte", probs)
assert math.isclose(word_prob, sum(path_probs.values()))

te_count = compute_total_prob("mal", probs) * probs["te"] / word_prob  # β is 1 at the last node
assert math.isclose(te_count, (path_probs["mal te"] + path_probs["m a l te"]) / word_prob)
print(f"P(malte) = {word_prob:.4f}; one occurrence adds {te_count:.2f} to the count of 'te'")

# %% [markdown]
# ## 3. Two kinds of noise

# %%
noisy_count = len(corpus.train) * 2 // 5
english, german = zip(*corpus.train[:noisy_count], strict=True)
replacements = {
    "clean": corpus.train[:noisy_count],
    "misaligned": list(zip(english, german[1:] + german[:1], strict=True)),
    "copies": list(zip(english, english, strict=True)),
}
train_sets = {label: pairs + corpus.train[noisy_count:] for label, pairs in replacements.items()}
settings = {"steps": 200, "width": 64, "subword_type": "bpe", "valid_every": 200}
runs = {
    label: chapter.train(replace(corpus, train=pairs), **settings)
    for label, pairs in train_sets.items()
}
rows = chapter.evaluate("noise", runs, corpus)
chapter.show_scores(rows)
assert rows["copies"]["bleu"] < rows["misaligned"]["bleu"] < rows["clean"]["bleu"]

# %% [markdown]
# Misaligned pairs spread their probability over all German sentences, so none of them becomes the
# most probable. Copies put all of theirs on one sentence. The right translations must share the
# rest among several wordings, so the copy can win although it is the rarer kind of pair. The table
# uses beam search, which finds that copy. Greedy search suffers far less from copies.
#
# ## 4. Open
#
# A model learns what is regular before it memorises what is not. So after a short training it still
# finds the misaligned pairs improbable, and we can drop those with the lowest log-probability per
# token.

# %%
sources, targets = zip(*train_sets["misaligned"], strict=True)
scores = runs["misaligned"].translator().score(sources, targets)
ranking = np.argsort([log_prob / token_count for log_prob, token_count in scores])
precision = np.mean(ranking[:noisy_count] < noisy_count)  # the misaligned pairs come first
print(f"{precision:.0%} of the {noisy_count:,} least probable pairs are misaligned")
assert precision > 0.8

# %% [markdown]
# On real text, hard and free translations are improbable too, and this filter would not catch
# copies. Junczys-Dowmunt (2018), *Dual Conditional Cross-Entropy Filtering of Noisy Parallel
# Corpora*, requires two models, one for each direction, to agree.

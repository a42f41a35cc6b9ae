# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Solutions 6: search
#
# These answer the exercises of [chapter 6](../06_search.py). All scores on this page are computed
# here, on the synthetic toy corpus.

# %%
import math

import torch
from sacrebleu import sentence_chrf

from nmt_core.course import Chapter, table
from nmt_core.data.tokenizer import BOS, EOS
from nmt_core.search.beam import beam_search
from nmt_core.search.logits_processor import LogitsProcessor

chapter = Chapter("06_search")
corpus = chapter.corpus("toy", "de", "en")
translator = chapter.train(corpus, steps=200, width=64, subword_type="bpe").translator()
sources, references = zip(*corpus.valid, strict=True)

# %% [markdown]
# ## 1. Pencil
#
# They tie when $3 / 3^\alpha = 4 / 6^\alpha$, that is when $2^\alpha = 4/3$, or
# $\alpha \approx 0.415$. Above that, the longer one wins.

# %%
alpha = math.log2(4 / 3)
assert math.isclose(-3 / 3**alpha, -4 / 6**alpha) and round(alpha, 3) == 0.415

# %% [markdown]
# ## 2. A model of your own
#
# The next token depends only on the last, so this is a bigram model, and needs no state at all.

# %%
A, B, X, Y, Z = range(4, 9)


class BigramModel:
    def __init__(self):
        self.probs = torch.zeros(9, 9)  # probs[last token, next token]
        self.probs[BOS, A], self.probs[BOS, B] = 0.6, 0.4
        self.probs[A, [X, Y, Z]] = 1 / 3
        self.probs[B, X] = 1
        self.probs[[X, Y, Z], EOS] = 1

    def start(self, source):
        return None

    def step(self, state, tokens):  # [B, K] -> [B, K, V]
        return self.probs[tokens].log(), state

    def reorder(self, state, batch_indices, beam_indices):
        return state


def find_best_hypothesis(beam_size):
    source, processor = torch.zeros(1, 1), LogitsProcessor(9, [], [])
    (nbest,) = beam_search(BigramModel(), source, [5], processor, beam_size, length_penalty=0)
    return nbest[0]


greedy, beam = find_best_hypothesis(1), find_best_hypothesis(2)
assert greedy.tokens[0] == A and math.isclose(math.exp(greedy.score), 0.2, rel_tol=1e-5)
assert beam.tokens == [B, X] and math.isclose(math.exp(beam.score), 0.4, rel_tol=1e-5)

# %% [markdown]
# ## 3. Search error or model error?
#
# We score each output and its reference with the model, and compare the two.

# %%
reference_log_probs = [entry.log_prob for entry in translator.score(sources, references)]
rows = []
for beam_size in (1, 5):
    hypotheses = translator.translate(sources, beam=beam_size, length_penalty=0)
    row = {"beam size": beam_size, "search errors": 0, "model errors": 0}
    for index, likelihood in enumerate(translator.score(sources, hypotheses)):
        if hypotheses[index] != references[index]:
            is_search_error = reference_log_probs[index] > likelihood.log_prob
            row["search errors" if is_search_error else "model errors"] += 1
    assert row["search errors"] < row["model errors"]
    rows.append(row)
table(rows, f"Outputs that differ from the reference, among {len(sources)} sentences.")

# %% [markdown]
# Nearly all are model errors. This test finds only some search errors, since a third sentence may
# be more probable than both. But it tells you what a better search could gain, so make it before
# spending time on one.
#
# ## 4. Open
#
# This is minimum Bayes risk (MBR) decoding, to which chapter 16 returns. A start, with eight
# samples:


# %%
def select_mbr_candidate(candidates):
    def compute_total_chrf(candidate):
        return sum(sentence_chrf(candidate, [other]).score for other in candidates)

    return max(dict.fromkeys(candidates), key=compute_total_chrf)


samples = [translator.translate(sources, epsilon=0.02, seed=seed) for seed in range(8)]
systems = {
    "one sample": samples[0],
    "MBR over eight": [select_mbr_candidate(column) for column in zip(*samples, strict=True)],
    "beam search": translator.translate(sources),
}
rows = chapter.evaluate("mbr", systems, corpus, "valid")
chapter.show_scores(rows)
assert rows["MBR over eight"]["chrf"] > rows["one sample"]["chrf"]

# %% [markdown]
# Agreement repairs much of what sampling costs. Eight samples are few, so try more. They only
# improve the estimate of which candidate is typical, whereas a wider beam moves closer to a mode
# that may be bad.

# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Solutions 16: reranking
#
# These answer the exercises of [chapter 16](../16_reranking.py). All numbers on this page are
# computed here, on the synthetic toy corpus.

# %%
import numpy as np

from nmt_core.course import table
from nmt_core.data.toy import corpus as toy
from nmt_core.evaluation.mert import compute_reranked_bleu, run_mert
from nmt_core.evaluation.oracle import extract_bleu_statistics
from nmt_core.search.mbr import compute_expected_utility

# %% [markdown]
# ## 1. Pencil
#
# The rule holds for the true distributions. Our models are three separate estimates of them, with
# separate errors. A forward model can rely on the prefix that it has generated, and neglect the
# source. A backward model cannot neglect it, since it must assign a probability to every source
# token. And the language model can be trained on monolingual data that the forward model has not
# seen.
#
# ## 2. Overfitting the tuning set
#
# The toy grammar can word the German of one English sentence in several ways. We take one wording
# as the reference and eight others as the candidates, and draw the features at random. They carry
# no information about which candidate is most like the reference.

# %%
wordings = [[german for _, german in toy.pairs(500, "valid", wording=index)] for index in range(9)]
references = wordings[0]
candidate_lists = list(zip(*wordings[1:], strict=True))
statistics = extract_bleu_statistics(candidate_lists, references, "de")  # [S, N, 10]
features = np.random.default_rng(0).normal(size=(500, 8, 20))  # [S, N, F]

initial_weights = np.eye(20)[0]
tuned_weights = run_mert(features[:10], statistics[:10])
gains = {}
for label, rows in {"the 10 tuned on": slice(10), "the 490 others": slice(10, None)}.items():
    before = compute_reranked_bleu(features[rows], statistics[rows], initial_weights)
    after = compute_reranked_bleu(features[rows], statistics[rows], tuned_weights)
    gains[label] = after - before
table([{"sentences": label, "BLEU gain": f"{gain:+.1f}"} for label, gain in gains.items()])
assert gains["the 10 tuned on"] > 5 > gains["the 490 others"]

# %% [markdown]
# Twenty weights can make ten selections come out almost any way that you like. The score on the
# tuning set is therefore no evidence of a gain, and `nmt system` requires a separate test set.
#
# ## 3. Another utility
#
# The utility receives the distinct samples, and returns the matrix of their scores against each
# other. For exact match, that is the identity matrix.

# %%
samples = ["Hello.", "Hello.", "A dog runs.", "A dog runs fast.", "The dog runs."]
utilities = compute_expected_utility(samples, lambda texts: np.eye(len(texts)))
assert max(utilities, key=utilities.get) == "Hello."
assert utilities["Hello."] == 0.4

# %% [markdown]
# The expected utility of a sentence is now its relative frequency, which estimates its probability.
# MBR selects the most frequent sample, and with enough samples that is the mode. So MAP decoding is
# MBR too, for a reader who gives no credit unless every word is right.
#
# ## 4. Open
#
# Train the language model on pairs of neighbouring sentences, and let the feature be
# $\log p(y \mid y_\text{previous}) - \log p(y)$. The subtraction removes general fluency, and
# leaves what the context adds. It rewards the pronoun that agrees with the last sentence, and the
# term that was used there. BLEU will hardly notice, since few words change, so MERT may give it no
# weight. Judge it with a test suite, as in chapter 18.

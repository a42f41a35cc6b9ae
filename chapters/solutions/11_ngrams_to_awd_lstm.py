# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Solutions 11: from n-grams to AWD-LSTM
#
# These answer the exercises of [chapter 11](../11_ngrams_to_awd_lstm.py).

# %%
import math

import torch

from nmt_core import perplexity
from nmt_core.course import Chapter, note
from nmt_core.data.vocabulary import Vocabulary, tokenize_words
from nmt_core.layers.dropout import DropConnect
from nmt_core.models.kneser_ney import KneserNey

chapter = Chapter("11_ngrams_to_awd_lstm")

# %% [markdown]
# ## 1. Pencil
#
# The three probabilities multiply to 1/64, whose cube root is 1/4, so the perplexity is 4. A text's
# probability is a product, so the mean that belongs to it is the geometric one. The arithmetic
# mean, 4.67, would let one improbable word outweigh all the others.
#
# ## 2. Counts
#
# The history *a* was seen twice, before *day* and before *sunny*. Each bigram loses 0.5, so
# $\gamma(\text{a}) = 1/2$. Then $p(\text{day} \mid \text{a}) = 0.5/2 + 0.5 \cdot 0.2125 = 0.35625$,
# and $p(\text{francisco} \mid \text{a}) = 0.5 \cdot 0.1125 = 0.05625$.

# %%
corpus = 4 * ["san francisco"] + ["a day", "my day", "a sunny day"]
vocabulary = Vocabulary(["<eos>", "<unk>", "san", "francisco", "a", "my", "sunny", "day"])
model = KneserNey.fit(vocabulary.encode(tokenize_words(corpus)), len(vocabulary), order=2)
for word, expected in [("day", 0.35625), ("francisco", 0.05625)]:
    log_prob = model.log_probs(vocabulary.encode(["a", word]))[1]
    assert math.isclose(math.exp(log_prob), expected)

# %% [markdown]
# The back-off weight is larger than that of *san*, 0.375. A history that has had a different
# continuation each time is likely to have another.
#
# ## 3. Cheating

# %%
text = chapter.texts("toy")
scores = {}
for vocab_size in (100, 30_000):
    run = chapter.train_lm(text, preset="kneser-ney", order=3, vocab_size=vocab_size)
    scores[vocab_size] = perplexity(run.directory, text.test)
note(f"With 100 words, {scores[100]}. With all, {scores[30_000]}.")
assert scores[100].perplexity < scores[30_000].perplexity

# %% [markdown]
# The small vocabulary wins by being asked an easier question. It gets full marks for predicting
# `<unk>`, where the other has to say which rare word comes next.
#
# ## 4. DropConnect

# %%
torch.manual_seed(chapter.seed)
lstm = torch.nn.LSTM(4, 4, batch_first=True)
x = torch.randn(1, 2, 4)  # [B, T, D]
output, _ = lstm(x)
masked_output, _ = DropConnect(0.5).call_with_dropped_weights(lstm, x)
torch.testing.assert_close(output[:, 0], masked_output[:, 0])
assert not torch.allclose(output[:, 1], masked_output[:, 1])

# %% [markdown]
# The masked matrix multiplies the previous hidden state, and at the first step that is zero.
#
# ## 5. Open
#
# Overfitting shows when a model meets the same text again. In a single epoch every batch is new, so
# the training loss *is* a loss on unseen text, and there is no gap to close. Dropout then mostly
# slows learning down, which is why our autosized presets use none for a single epoch.

# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Solutions 19: non-autoregressive translation
#
# These answer the exercises of [chapter 19](../19_non_autoregressive.py).

# %%
import math
from collections import Counter
from itertools import groupby
from statistics import linear_regression

from nmt_core import faults
from nmt_core.course import Chapter, note

chapter = Chapter("19_non_autoregressive")

# %% [markdown]
# ## 1. Pencil
#
# Each of the $n$ positions gives 0.9 to the first translation's token and 0.1 to the second's, so
# the two sentences get $0.9^n + 0.1^n$ together. For $n = 10$ that is 0.35. But the most probable
# token at every position is the first translation's, so decoding returns that translation whole.
# Distillation need not remove the other modes. It is enough to make one of them dominant.
#
# ## 2. Three modes


# %%
def compute_entropy(probabilities):
    """Return the entropy in bits."""
    return -sum(p * math.log2(p) for p in probabilities)


MODES = {("Vielen", "Dank"): 0.4, ("Danke", "schön"): 0.3, ("Danke", "sehr"): 0.3}
marginals = [Counter(), Counter()]
for words, probability in MODES.items():
    for marginal, word in zip(marginals, words, strict=True):
        marginal[word] += probability
output = tuple(marginal.most_common(1)[0][0] for marginal in marginals)
assert output == ("Danke", "Dank") and output not in MODES

marginal_entropy = sum(compute_entropy(marginal.values()) for marginal in marginals)
total_correlation = marginal_entropy - compute_entropy(MODES.values())
assert round(total_correlation, 2) == 0.97

# %% [markdown]
# *Danke* wins the first position with 0.6, and *Dank* the second with 0.4. The second word
# determines the sentence, so its entropy equals the sentence's. The total correlation is therefore
# the entropy of the first word, 0.97 bits.
#
# ## 3. Merging duplicates


# %%
def merge_duplicates(text):
    """Return `text` with each run of equal adjacent words replaced by one."""
    return " ".join(word for word, _ in groupby(text.split()))


hypothesis, reference = "Das liest liest Kind", "Das Kind liest heute"
before = faults([hypothesis], [reference])
after = faults([merge_duplicates(hypothesis)], [reference])
assert after.repeated < before.repeated and after.missing == before.missing
assert merge_duplicates("She had had enough") == "She had enough"

# %% [markdown]
# It lowers the repetition rate. But the second copy stood where another word belonged, and that
# word is still missing. Merging also breaks sentences that correctly say a word twice. The library
# never merges, so that Rep measures the model and not the post-processing.
#
# ## 4. Fixed costs

# %%
rows = chapter.recorded_rows("frontier")
pass_counts = [2, 4, 10]
latencies = [rows[f"CMLM, {count} passes"]["milliseconds"] for count in pass_counts]
slope, intercept = linear_regression(pass_counts, latencies)
max_speedup = rows["Transformer greedy"]["milliseconds"] / intercept
note(
    f"From the recorded run: {slope:.1f} ms for each pass and {intercept:.1f} ms for the rest, "
    f"so the speed-up is at most {max_speedup:.1f}."
)
assert rows["NAT"]["speedup"] < max_speedup < rows["Transformer greedy"]["steps"]

# %% [markdown]
# The intercept is the time for tokenization, the encoder and length prediction, which fewer passes
# do not reduce. It limits the speed-up to less than half of the ratio of steps. This is Amdahl's
# law: the part that we do not accelerate ends up as most of the time.
#
# ## 5. Open
#
# When you translate in large batches, or on a CPU. The hardware is then busy anyway, so what counts
# is the amount of computation and not the number of steps. A parallel decoder saves none of it, and
# a shallow one does. A shallow autoregressive decoder also keeps beam search, sampling and exact
# sentence probabilities. Kasai et al. (2021) make this case.

# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Solutions 3: measuring translation
#
# These answer the exercises of [chapter 3](../03_measuring_translation.py). All scores on this page
# are computed here, on the synthetic toy corpus.

# %%
import math
from dataclasses import replace

import numpy as np

from nmt_core import Translator, score
from nmt_core.course import Chapter, table
from nmt_core.evaluation.scores import Scorer

chapter = Chapter("03_measuring_translation")
corpus = chapter.corpus("toy", "de", "en")
corpus = replace(corpus, train=corpus.train[:2000], valid=corpus.valid[:20])
sources, references = zip(*corpus.test, strict=True)
SHAPE = {"encoder_layers": 2, "decoder_layers": 1}
settings = SHAPE | {"steps": 100, "width": 48, "subword_type": "bpe", "valid_every": 100}
first_hypotheses, second_hypotheses = (  # from the chapter's cached runs
    Translator.load(chapter.train(corpus, seed=seed, **settings), quiet=True).translate(sources)
    for seed in chapter.list_seeds(5)[:2]
)

# %% [markdown]
# ## 1. Pencil
#
# The precisions are 5/5, 3/4, 2/3 and 1/2, whose product is 1/4. The brevity penalty is
# $e^{1 - 6/5}$. So one missing word in six costs over two fifths of the score.

# %%
expected_bleu = 100 * math.exp(1 - 6 / 5) * (1 / 4) ** (1 / 4)
print(f"{expected_bleu:.1f}")
assert math.isclose(expected_bleu, score(["a b c d f"], ["a b c d e f"]).bleu)

# %% [markdown]
# ## 2. How many sentences?

# %%
widths = {}
for count in (25, 100, 400):
    lower, upper = score(first_hypotheses[:count], references[:count]).bleu_interval
    widths[count] = upper - lower
table([{"sentences": count, "width": f"{width:.1f}"} for count, width in widths.items()])
print(f"for a width of one point: about {round(400 * widths[400] ** 2, -3):,.0f} sentences")
assert widths[400] < widths[100] < widths[25]

# %% [markdown]
# Four times the sentences give about half the width, as they would for a mean. A narrow interval is
# expensive, which is why pairing matters.
#
# ## 3. False positives

# %%
scorer, generator = Scorer(references[:100]), np.random.default_rng(chapter.seed)
p_values = []
for _ in range(40):
    is_swapped = generator.random(100) < 0.5
    system_a = np.where(is_swapped, second_hypotheses[:100], first_hypotheses[:100]).tolist()
    system_b = np.where(is_swapped, first_hypotheses[:100], second_hypotheses[:100]).tolist()
    p_values.append(scorer.compare([system_a, system_b])[1].bleu_gap.p)
false_positive_count = sum(p_value < 0.05 for p_value in p_values)
print(f"{false_positive_count} false positives in {len(p_values)} trials")
assert false_positive_count < 8

# %% [markdown]
# Here the null hypothesis is true, so every significant result is a false positive, or type I
# error. One in twenty is what $p < 0.05$ promises, give or take a few in so short a series. Dealing
# at random is also a test in its own right, *approximate randomisation*: count how often a random
# deal gives a difference as large as the real one.
#
# ## 4. Open
#
# Start from the references themselves. Turn every obligation into its opposite, or else leave off
# the capital letter and the full stop.

# %%
changes = {
    "must becomes must not": [line.replace(" must ", " must not ") for line in references],
    "no capital or full stop": [line.lower().rstrip(".") for line in references],
}
results = {label: score(lines, references) for label, lines in changes.items()}
table([{"change": label} | result.format_columns() for label, result in results.items()])
harmful, harmless = results.values()
assert harmful.bleu > harmless.bleu

# %% [markdown]
# Errors that are rare and grave barely show in a corpus score. They are found by reading, or by a
# *test suite* of sentences that are written to provoke one kind of error.

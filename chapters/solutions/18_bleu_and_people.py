# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Solutions 18: human evaluation
#
# These answer the exercises of [chapter 18](../18_bleu_and_people.py). Exercise 4 uses the recorded
# scores of WMT20. All other numbers are computed here, on invented text.

# %%
from itertools import combinations

import numpy as np

from nmt_core import Translator, compare
from nmt_core.course import Chapter, table
from nmt_core.course.competition import TOY_POOL, build_toy_competition
from nmt_core.course.suite import Item, judge_translation
from nmt_core.data.toy import corpus as toy

chapter = Chapter("18_bleu_and_people")

# %% [markdown]
# ## 1. Pencil
#
# The first annotator has the mean 80 and the standard deviation $\sqrt{200 / 3} = 8.16$. The second
# has 50 and 32.66. Both get the z-scores $-1.22$, 0 and $+1.22$.

# %%
ratings = np.array([[70, 80, 90], [10, 50, 90]])  # [annotators, translations]
z_scores = (ratings - ratings.mean(axis=1, keepdims=True)) / ratings.std(axis=1, keepdims=True)
assert np.allclose(z_scores, [-1.2247, 0, 1.2247], atol=1e-4)

# %% [markdown]
# That is right if the second annotator is only stricter, and wrong if the second was really given
# worse translations. So standardizing assumes that every annotator sees a similar mixture of
# systems. In the extreme, where each annotator rates just one system, every system's mean z-score
# is exactly zero.
#
# ## 2. More references

# %%
competition = build_toy_competition()
official_reference = competition.humans["Human-A"]
wordings = [dict(toy.pairs(TOY_POOL, "test", wording=index)) for index in range(10, 19)]
extra_references = [[wording[source] for source in competition.sources] for wording in wordings]
reference_sets = {
    "A": [official_reference],
    "A and P": [official_reference, competition.humans["Human-P"]],
    "ten": [official_reference, *extra_references],
}
hypotheses = [competition.systems["Careful"], competition.systems["Parrot"]]
bleu_deltas = {}
for name, references in reference_sets.items():
    _, parrot_score = compare(hypotheses, references, "de")
    bleu_deltas[name] = parrot_score.bleu_gap.difference
table(
    [
        {"references": name, "Parrot's lead": f"{delta:+.1f} BLEU"}
        for name, delta in bleu_deltas.items()
    ]
)
assert bleu_deltas["A"] > 0 > bleu_deltas["ten"]

# %% [markdown]
# With enough references every correct wording is among them, and only the real errors are left to
# count. BLEU was designed for several references, though most test sets have one. The toy grammar
# has few wordings, and a real language has more than anyone could pay for.
#
# ## 3. Your own test suite

# %%
items = [
    Item("False friends", "Das Gift ist in der Flasche.", r"poison", r"gift|present"),
    Item("False friends", "Mein Chef ist müde.", r"boss", r"chef|cook"),
    Item("False friends", "Wo ist dein Handy?", r"phone|mobile", r"handy"),
]
translations = Translator.load("de-en").translate([item.source for item in items])
table(
    [
        {"source": item.source, "translation": text, "verdict": judge_translation(item, text)}
        for item, text in zip(items, translations, strict=True)
    ]
)
assert judge_translation(items[1], "My chef is tired.") == "wrong"

# %% [markdown]
# A good item has one way to go wrong, and regular expressions that ignore everything else. Read the
# undecided translations, and extend the expressions. Most of the work in a real suite goes into
# that.
#
# ## 4. Close pairs
#
# Scores can be compared only within a language, but the pairs of both languages can be pooled. That
# is an advantage of pairwise accuracy over a correlation.

# %%
agreements = {"under 2 BLEU": [], "2 BLEU or more": []}
for experiment in ("into de", "into ja"):
    rows = chapter.recorded_rows(experiment)
    systems = [row for name, row in rows.items() if not name.startswith("Human")]
    for first, second in combinations(systems, 2):
        bleu_difference = first["bleu"] - second["bleu"]
        group = "under 2 BLEU" if abs(bleu_difference) < 2 else "2 BLEU or more"
        agreements[group].append(bleu_difference * (first["DA"] - second["DA"]) > 0)

for group, values in agreements.items():
    print(f"{group}: {sum(values)} of {len(values)} pairs, {np.mean(values):.0%}")
assert np.mean(agreements["under 2 BLEU"]) < np.mean(agreements["2 BLEU or more"])

# %% [markdown]
# The chapter's high accuracy comes mostly from pairs that are far apart. The close pairs are much
# less certain, and those are the size of difference that a paper usually reports. Not all of the
# disagreement is BLEU's fault, since the DA scores of close systems are noisy too.
#
# ## 5. Open
#
# The most typical translation is a safe one, with common words in the source's order. So with an
# overlap metric as its utility, we would expect MBR to produce at least as much translationese as
# beam search. A learned metric as the utility does not reward shared wording, and may select freer
# translations with a lower BLEU. Neither the utility nor BLEU could judge that fairly, so the
# experiment needs MQM or another human evaluation.

# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Human evaluation: BLEU and people
#
# **We have spent four chapters raising BLEU. Did the translations get better?**
#
# Only people can answer that, and WMT20 published both every team's output and what people thought
# of it. So we can test the metric itself. We will find that BLEU ranks machines well, and ranks
# professional translators below the best of them. In this chapter you will
#
# - compute the two standard kinds of human score, direct assessment and MQM;
# - build the three statistics by which a metric is judged: Pearson correlation, Kendall's tau and
#   pairwise accuracy;
# - see how translationese biases any metric that compares with a reference;
# - learn how learned metrics work, and write a test that names a system's mistakes.
#
# You need chapter 3. The toy run takes under half a minute, and the `laptop` run about two minutes.
# We collected no human judgements ourselves. The real ones are WMT20's and those of Freitag et al.
# (2021), and the small examples are invented or simulated.

# %%
SCALE = "toy"  # or "laptop" or "full"; a script takes --scale

import statistics
from collections import Counter
from itertools import combinations

import numpy as np

from nmt_core import Translator, score
from nmt_core.course import Chapter, note, plots, table
from nmt_core.course.competition import build_toy_competition, wmt20
from nmt_core.course.diagrams import Canvas, Role
from nmt_core.course.suite import Item, dfki_suite, judge_translation, toy_suite
from nmt_core.data.corpora import Corpus
from nmt_core.data.leakage import HeldOutIndex
from nmt_core.evaluation.bootstrap import compute_confidence_interval
from nmt_core.evaluation.oracle import compute_bleu, extract_bleu_statistics

chapter = Chapter("18_bleu_and_people", SCALE)
corpus_name, run_settings = chapter.plan(
    toy=("toy", {"steps": 200, "width": 64, "subword_type": "bpe"}),
    laptop=("tatoeba-en-de", {"steps": 1200, "width": 64, "valid_every": 600}),
    full=("wmt14-en-de", {"preset": "wmt14-base"}),
    runs=1,
)
is_toy = chapter.scale == "toy"
generator = np.random.default_rng(chapter.seed)

# %% [markdown]
# ## Where BLEU fails
#
# BLEU counts the n-grams that a hypothesis shares with a reference. It knows nothing of meaning,
# and so it can be wrong in both directions at once.

# %%
REFERENCE = "The minister said on Monday that she will resign at the end of the year."
HYPOTHESES = {
    "opposite": "The minister said on Monday that she will not resign at the end of the year.",
    "same": "On Monday the minister announced her intention to step down when the year ends.",
}
bleu_scores = {}
for meaning, hypothesis in HYPOTHESES.items():
    bleu_scores[meaning] = score([hypothesis], [REFERENCE], "en").bleu
    print(f"BLEU {bleu_scores[meaning]:2.0f}, {meaning} meaning: {hypothesis}")
assert bleu_scores["opposite"] > 5 * bleu_scores["same"]

# %% [markdown]
# A translation can be good in two ways. Its **adequacy** is how much of the source's meaning it
# keeps, and its **fluency** is how natural it is as text in the target language. Both hypotheses
# are fluent. Only the second is adequate, and BLEU much prefers the first.
#
# The usual defence is that such cases cancel out over a thousand sentences. They do if they are
# accidents, for noise shrinks as the test set grows. They do not if one kind of translator is
# *always* freer in its wording than another. That would be a bias, and no amount of data removes a
# bias. To find out which it is, we need scores from people.
#
# ## Direct assessment and z-scores
#
# The simplest way is to ask. In **direct assessment**, or DA, an annotator sees a translation
# beside its source or a reference, and moves a slider from 0 to 100 to say how well it expresses
# the meaning. The unit that is rated, usually one sentence, is called a **segment**. A rating takes
# seconds, so thousands can be collected for each system.
#
# But people use the slider differently. One never goes below 70, and another spreads the same
# opinions from 10 to 90. Nobody rates everything, so a system that happens to meet the generous
# annotator gets an advantage. To remove it, each raw rating $x$ from annotator $a$ is converted to
# a **z-score**:
#
# $$
# z = \frac{x - \mu_a}{\sigma_a}
# $$
#
# where $\mu_a$ and $\sigma_a$ are the mean and the standard deviation of all of that annotator's
# ratings. A z-score of $+1$ says "one standard deviation better than what this person usually
# sees". A system's DA score is the mean of its z-scores. (WMT first averages the ratings of each
# segment, where there are several.)
#
# Let us simulate it. System 0 is truly better than system 1. A strict annotator and a generous one
# both see that, but the strict one is given more of system 0.


# %%
def standardize_ratings(ratings, annotators):
    """Return the z-scores [N] of `ratings` [N], each among those of its annotator."""
    z_scores = np.empty(len(ratings))
    for annotator in np.unique(annotators):
        is_selected = annotators == annotator
        selected = ratings[is_selected]
        z_scores[is_selected] = (selected - selected.mean()) / selected.std()
    return z_scores


RATING_COUNT = 2000
systems = generator.integers(2, size=RATING_COUNT)  # [N], 0 or 1
quality = np.where(systems == 0, 0.25, -0.25) + generator.normal(size=RATING_COUNT)
is_strict = generator.random(RATING_COUNT) < np.where(systems == 0, 0.65, 0.35)
ratings = np.where(is_strict, 45 + 15 * quality, 85 + 5 * quality).clip(0, 100)
z_scores = standardize_ratings(ratings, annotators=is_strict)

raw_means = [ratings[systems == index].mean() for index in (0, 1)]
z_means = [z_scores[systems == index].mean() for index in (0, 1)]
for index in (0, 1):
    print(f"system {index}: mean rating {raw_means[index]:.1f}, mean z {z_means[index]:+.2f}")
assert raw_means[0] < raw_means[1] and z_means[0] > z_means[1]

# %% [markdown]
# The raw means put the worse system first, and the z-scores restore the true order. They have a
# price. A z-score is relative to the other translations in the same campaign, so it cannot be
# compared across years or languages. And standardizing cannot tell a strict annotator from one who
# was given bad translations, so it works only if everyone sees a mixture of systems. DA decided the
# official ranking of WMT20.
#
# ## MQM: error annotation by experts
#
# A slider records an impression, and a fluent translation makes a good one. It is easy to miss one
# wrong word in thirty. **MQM**, for Multidimensional Quality Metrics, asks for evidence instead. A
# professional translator reads the whole document, marks the span of each error, and gives it a
# category, such as accuracy, fluency, terminology or style, and a severity. The score of a system
# on $n$ segments is its weighted number of errors per segment:
#
# $$
# \text{MQM} = \frac{1}{n} \sum_{i=1}^{n} \sum_{e \in E_i} w(e)
# $$
#
# where $E_i$ holds the errors of segment $i$, and $w$ is an error's weight. *Lower is better.*
# Freitag et al. (2021) count a major error as 5 and a minor one as 1, except that minor punctuation
# counts 0.1, and a segment too garbled to annotate counts 25. Where several people annotate a
# segment, their scores are averaged. Here is an invented annotation of our two hypotheses, and of a
# third that is right but clumsy.


# %%
def compute_mqm_score(errors):
    """Return the weighted count of one segment's `errors`: (span, category, severity) triples."""
    total = 0.0
    for _, category, severity in errors:
        if category == "non-translation":
            total += 25
        elif severity == "major":
            total += 5
        else:
            total += 0.1 if category == "punctuation" else 1
    return total


ANNOTATIONS = {
    HYPOTHESES["opposite"]: [("not", "accuracy", "major")],
    HYPOTHESES["same"]: [],
    "The minister said at Monday, that she will resign at the end of the year.": [
        ("at", "fluency", "minor"),
        (",", "punctuation", "minor"),
    ],
}
for hypothesis, errors in ANNOTATIONS.items():
    print(f"MQM {compute_mqm_score(errors):.1f}: {hypothesis}")
assert [compute_mqm_score(errors) for errors in ANNOTATIONS.values()] == [5, 0, 1.1]

# %% [markdown]
# Now the order is the one that a reader would choose. MQM is far slower and dearer than DA, and
# says what went wrong as well as how much.
#
# After WMT20, Freitag et al. had seven of the English-German systems annotated in this way,
# together with three translations by people. `Human-A` is the official reference. `Human-B` is a
# second, independent translation. `Human-P` is a paraphrase, by translators who were asked to keep
# the meaning and change as much of the wording as they could.
#
# ## Meta-evaluation: correlation and pairwise accuracy
#
# Testing a metric against human scores is called **meta-evaluation**. Suppose that $n$ systems have
# the metric scores $m_1, \dots, m_n$ and the human scores $h_1, \dots, h_n$, with higher meaning
# better in both, so that we negate MQM. This is the system level. At the segment level one compares
# the scores of single sentences, which is much harder, since no noise is averaged away.
#
# The oldest statistic is the **Pearson correlation**, which measures how nearly the points
# $(m_i, h_i)$ lie on a straight line:
#
# $$
# r = \frac{\sum_i (m_i - \bar{m})(h_i - \bar{h})}
# {\sqrt{\sum_i (m_i - \bar{m})^2} \, \sqrt{\sum_i (h_i - \bar{h})^2}}
# $$
#
# with the means $\bar{m}$ and $\bar{h}$. It is 1 for a rising line, $-1$ for a falling one, and 0
# if there is no linear trend.
#
# Usually, though, we ask a metric something simpler: is this system better than that one? So look
# at each of the $n_0 = n (n - 1) / 2$ pairs of systems. A pair is concordant if the metric and the
# people order it the same way, and discordant if they order it oppositely. With $n_c$ concordant
# and $n_d$ discordant pairs, **Kendall's tau** is
#
# $$
# \tau = \frac{n_c - n_d}{\sqrt{(n_0 - t_m)(n_0 - t_h)}}
# $$
#
# where $t_m$ and $t_h$ count the pairs that the metric and the people tie. This treatment of ties
# is called tau-b. Plainer still is **pairwise accuracy**, the fraction of pairs on which the two
# agree:
#
# $$
# \text{accuracy} = \frac{1}{n_0} \sum_{i < j}
# \mathbb{1}\left[\operatorname{sign}(m_i - m_j) = \operatorname{sign}(h_i - h_j)\right]
# $$
#
# Without ties, $\tau = 2 \cdot \text{accuracy} - 1$, and a coin gets an accuracy of one half. Take
# three systems that people rank 1, 2, 3 and a metric ranks 2, 1, 3. The metric has one pair wrong
# and two right, so its accuracy is $2/3$ and $\tau = 1/3$.


# %%
def compute_pearson(metric_scores, human_scores):
    """Return the Pearson correlation of two sequences of n scores."""
    metric_deviations = np.asarray(metric_scores) - np.mean(metric_scores)
    human_deviations = np.asarray(human_scores) - np.mean(human_scores)
    norms = np.linalg.norm(metric_deviations) * np.linalg.norm(human_deviations)
    return metric_deviations @ human_deviations / norms


def compute_pair_signs(scores):
    """Return the sign of the difference, -1, 0 or +1, for each of the n_0 pairs of `scores`."""
    return np.array([np.sign(first - second) for first, second in combinations(scores, 2)])


def compute_kendall_tau(metric_scores, human_scores):
    """Return Kendall's tau-b of two sequences of n scores."""
    metric_signs, human_signs = compute_pair_signs(metric_scores), compute_pair_signs(human_scores)
    concordant_count = np.sum(metric_signs * human_signs > 0)
    discordant_count = np.sum(metric_signs * human_signs < 0)
    untied_product = np.count_nonzero(metric_signs) * np.count_nonzero(human_signs)
    return (concordant_count - discordant_count) / np.sqrt(untied_product)


def compute_pairwise_accuracy(metric_scores, human_scores):
    """Return the fraction of pairs that the two sequences of n scores order alike."""
    return np.mean(compute_pair_signs(metric_scores) == compute_pair_signs(human_scores))


assert np.isclose(compute_pairwise_accuracy([2, 1, 3], [1, 2, 3]), 2 / 3)
assert np.isclose(compute_kendall_tau([2, 1, 3], [1, 2, 3]), 1 / 3)

# %% [markdown]
# The library has none of these, so we check them against other implementations. Python's
# `statistics` module has Pearson's $r$. For $\tau$ we use a different algorithm: the number of
# discordant pairs is also the number of swaps with which bubble sort turns one ranking into the
# other. For ties, we take the example from the documentation of `scipy.stats.kendalltau`, the
# function that you would use in practice.


# %%
def count_bubble_sort_swaps(values):
    """Return the number of swaps of neighbours that sorting `values` takes."""
    values, swap_count = list(values), 0
    for end in reversed(range(len(values))):
        for index in range(end):
            if values[index] > values[index + 1]:
                values[index], values[index + 1] = values[index + 1], values[index]
                swap_count += 1
    return swap_count


metric_scores = generator.normal(size=20)  # 190 pairs
human_scores = metric_scores + generator.normal(size=20)
expected_pearson = statistics.correlation(metric_scores.tolist(), human_scores.tolist())
expected_accuracy = 1 - count_bubble_sort_swaps(human_scores[metric_scores.argsort()]) / 190

assert np.isclose(compute_pearson(metric_scores, human_scores), expected_pearson)
assert np.isclose(compute_pairwise_accuracy(metric_scores, human_scores), expected_accuracy)
assert np.isclose(compute_kendall_tau(metric_scores, human_scores), 2 * expected_accuracy - 1)
assert np.isclose(compute_kendall_tau([12, 2, 1, 12, 2], [1, 4, 7, 1, 0]), -0.47140452079103173)

# %% [markdown]
# Why have more than one statistic? Because Pearson's $r$ is dominated by whatever lies far from the
# mean. Here are four close systems that a metric ranks exactly backwards, first alone, and then
# with one terrible system that everybody recognizes.

# %%
metric_scores, human_scores = [38, 37, 36, 35, 10], [0.30, 0.32, 0.34, 0.36, -1.0]
for count in (4, 5):
    pearson = compute_pearson(metric_scores[:count], human_scores[:count])
    accuracy = compute_pairwise_accuracy(metric_scores[:count], human_scores[:count])
    print(f"{count} systems: Pearson {pearson:+.2f}, pairwise accuracy {accuracy:.0%}")
assert pearson > 0.95 and accuracy < 0.5

# %% [markdown]
# One outlier takes $r$ from $-1$ to nearly $+1$, while the metric is still wrong about every pair
# that anyone would need a metric for. When you read that a metric "correlates at 0.99 with human
# judgement", ask which systems were in the sample.
#
# ## Reference bias in a simulated competition
#
# Before the real data, here is a competition in which we know the truth. It uses the toy grammar,
# where many sentences have several correct wordings. Its three "human" translations are perfect,
# and differ only in wording. Each of its systems drops words at random, and each dropped word
# counts as one error. `Parrot` drops three times as many as `Careful`, but happens to choose the
# same synonyms as `Human-A`. We score everyone against each reference but their own.


# %% tags=["hide-input"]
def compute_bleu_by_entry(reference, entries, lang):
    """Return the corpus BLEU of each of `entries`, by name, against `reference`."""
    candidates = list(zip(*entries.values(), strict=True))
    counts = extract_bleu_statistics(candidates, reference, lang)  # [segments, entries, 10]
    return dict(zip(entries, compute_bleu(counts.sum(axis=0)).tolist(), strict=True))


def measure_competition(competition):
    """Return each entry's BLEU against every other reference, and its DA and MQM scores."""
    entries = competition.systems | competition.humans
    measures = {}
    for human, reference in competition.humans.items():
        others = {name: lines for name, lines in entries.items() if name != human}
        measures[f"BLEU_on_{human[-1]}"] = compute_bleu_by_entry(
            reference, others, competition.lang
        )
    measures["DA"] = competition.assessment
    measures["MQM"] = {name: np.mean(errors) for name, errors in competition.errors.items()}
    return measures


toy_measures = measure_competition(build_toy_competition())
bleu_on_a, bleu_on_b = toy_measures["BLEU_on_A"], toy_measures["BLEU_on_B"]
table(
    [
        {
            "entry": name,
            "errors per segment": f"{error_rate:.2f}",
            "BLEU against A": f"{bleu_on_a[name]:.1f}" if name in bleu_on_a else "",
            "BLEU against B": f"{bleu_on_b[name]:.1f}" if name in bleu_on_b else "",
        }
        for name, error_rate in toy_measures["MQM"].items()
    ],
    "Computed here on a synthetic competition.",
)
assert max(bleu_on_a, key=bleu_on_a.get) == "Parrot"
assert bleu_on_b["Careful"] > bleu_on_b["Parrot"]

# %% [markdown]
# Against reference A, `Parrot` wins by a distance, and beats two perfect translators. Against B it
# falls behind `Careful`, where it belongs. BLEU measures quality *and* resemblance to one
# translator's choices, and cannot separate the two. This is **reference bias**. We arranged it
# here, of course. Does it happen by itself?
#
# ## Experiment: BLEU against people at WMT20
#
# The recorded run downloads the real submissions into German and Japanese, and scores them again.
#
# **Predict before you read on.** Fourteen German systems and two human translations, B and P, are
# scored by BLEU against reference A. Where among the sixteen will the humans come?


# %% tags=["hide-input"]
def record_scores(competition):
    """Record the scores of all entries of `competition`, in descending order of BLEU."""
    entries = competition.systems | competition.humans
    chapter.record_data(f"entries into {competition.lang}", **entries)
    measures = measure_competition(competition)
    ranking = sorted(measures["BLEU_on_A"], key=measures["BLEU_on_A"].get, reverse=True)
    ranked_entries = {name: entries[name] for name in ranking}
    chapter.evaluate(f"into {competition.lang}", ranked_entries, competition.corpus, **measures)


def record_mqm_analysis(competition):
    """Record each annotated entry's errors and BLEU relative to the system with fewest errors."""
    errors, corpus = competition.errors, competition.corpus
    ranking = sorted(errors, key=lambda name: sum(errors[name]))
    best_system = next(name for name in ranking if name in competition.systems)
    segment_count = len(competition.sources)
    resamples = np.random.default_rng(0).integers(segment_count, size=(1000, segment_count))
    for name in ranking:
        differences = np.subtract(errors[name], errors[best_system])
        interval = compute_confidence_interval(differences[resamples].mean(axis=1))
        columns = {"errors": differences.mean(), "errors_interval": interval}
        chapter.record(name, corpus, "test", experiment="errors", **columns)

    all_entries = competition.systems | competition.humans
    entries = {name: all_entries[name] for name in errors}
    for name, bleu in compute_bleu_by_entry(
        entries[best_system], entries, competition.lang
    ).items():
        words = " ".join(entries[name]).split()[:35_000]  # a longer text would have more types
        columns = {"BLEU_on_the_best_machine": bleu, "different_words": len(set(words))}
        chapter.record(name, corpus, "test", experiment="accent", **columns)


if not is_toy:
    german_competition = wmt20("de")
    record_scores(german_competition)
    record_scores(wmt20("ja"))
    record_mqm_analysis(german_competition)

german, japanese = chapter.recorded_rows("into de"), chapter.recorded_rows("into ja")
chapter.show_recorded_scores("into de", "DA", "MQM")

figure, panels = plots.create_figure(3, height=3.0)
views = (german, "DA", "German"), (german, "MQM", "German"), (japanese, "DA", "Japanese")
for axes, (rows, measure, title) in zip(panels, views, strict=True):
    for name, row in rows.items():
        if measure not in row:
            continue
        point = row["bleu"], row[measure]
        if name.startswith("Human"):
            axes.plot(*point, "s", color=plots.RED)
            axes.annotate(name[-1], point, (6, -4), textcoords="offset points")
        elif name.startswith("Tohoku"):
            axes.plot(*point, "D", color=plots.BLUE, zorder=3)
        else:
            axes.plot(*point, "o", color=plots.GREY)
    axes.set(xlabel="BLEU", ylabel=measure, title=title)
panels[1].invert_yaxis()
chapter.show(
    figure,
    "people",
    "Recorded; up is better. BLEU follows the human scores of systems, but not those of the human "
    "translations (red squares). The blue diamond is Tohoku-AIP-NTT.",
    alt="Three scatter plots of human score against BLEU. The systems rise from left to right. "
    "Human translations B and P lie far above that trend, with low BLEU and good human scores.",
)

# %% [markdown]
# Tenth, and last. Both kinds of human evaluation put translator B first, and BLEU puts nine
# machines above B. The paraphrase gets 16 BLEU, less than the worst system, though the experts find
# fewer errors in it than in any system that they annotated. DA does not see that, and ranks it in
# the middle of the field. So the two human methods disagree as well, and "human evaluation" is not
# one thing.
#
# Among the systems the picture is much tidier, and the points climb from left to right. But look at
# the top. BLEU's first three German systems are within 0.3 of one another, and the paired
# confidence intervals of their differences from the leader include zero. Into Japanese,
# Tohoku-AIP-NTT is 2.6 BLEU behind the leader, and the annotators put the two almost level. Our
# three statistics put numbers on all this.


# %%
def measure_agreement(rows, metric, human_measure):
    """Return the agreement of two columns, over those of `rows` that have both."""
    rows = [row for row in rows if metric in row and human_measure in row]
    sign = -1 if human_measure == "MQM" else 1
    scores = [row[metric] for row in rows], [sign * row[human_measure] for row in rows]
    return {
        "n": len(rows),
        "Pearson": f"{compute_pearson(*scores):+.2f}",
        "Kendall": f"{compute_kendall_tau(*scores):+.2f}",
        "pairwise accuracy": f"{compute_pairwise_accuracy(*scores):.0%}",
    }


# %% tags=["hide-input"]
german_systems = [row for name, row in german.items() if not name.startswith("Human")]
GROUPS = {
    "Japanese systems, DA": (japanese.values(), "DA"),
    "German systems, DA": (german_systems, "DA"),
    "German systems, MQM": (german_systems, "MQM"),
    "German systems and humans, MQM": (german.values(), "MQM"),
}
agreement_rows = [
    {"entries, human score": group, "metric": label} | measure_agreement(rows, metric, measure)
    for group, (rows, measure) in GROUPS.items()
    for label, metric in {"BLEU": "bleu", "chrF": "chrf"}.items()
]
agreement_rows.append(
    {"entries, human score": "German systems and Human-B, MQM", "metric": "BLEU against P"}
    | measure_agreement(german.values(), "BLEU_on_P", "MQM")
)
table(
    agreement_rows, "Computed from the recorded scores. The reference is A, except in the last row."
)

# %% [markdown]
# Over a whole field of systems, BLEU orders about nine pairs in ten as people do, and chrF does no
# worse. That is why BLEU served the field for twenty years. Add the two human translations, and
# both metrics are hardly better than a coin, with a *negative* Pearson correlation. The one
# reference that gives translator B due credit is the paraphrase. It shares little wording with
# anyone, so resembling it takes more than the usual word choices. That row has one entry fewer,
# since P cannot be scored against itself. Do not be impressed by its Pearson correlation: B is an
# outlier among those eight, and the pairwise accuracy is no higher than with reference A on the
# systems alone.
#
# Human scores are samples too, and deserve confidence intervals. We resample the segments, as
# chapter 3 does for BLEU, and compare each entry's MQM score with that of the best system.

# %% tags=["hide-input"]
figure, axes = plots.create_figure(height=2.8, width=6.5)
plots.plot_intervals(axes, chapter.recorded_rows("errors"), "errors")
axes.set(xlabel="MQM score minus the best system's (lower is better)")
chapter.show(
    figure,
    "errors",
    "Recorded, with paired 95% confidence intervals. All three humans beat every system.",
    alt="Ten intervals. The three human translations lie well below zero. Tohoku-AIP-NTT is at "
    "zero, and the other six systems lie above it.",
)

# %% [markdown]
# The experts separate what BLEU could not: Tohoku-AIP-NTT has significantly fewer errors than each
# of the other six systems. They also find more than twice as many in it as in translation A or B. A
# claim that machines have reached **human parity**, meaning that no significant difference from a
# human translation was found, may only show that the evaluation was too coarse to find one.
#
# ## Translationese
#
# Why should machines resemble reference A more than a second professional does? Translated text has
# an accent. It keeps the source's order of ideas, takes the nearest equivalent of each word, and
# avoids turns of phrase that nothing in the source suggests. This is **translationese**. German *Es
# gibt viele Leute, die das nicht mögen* can become "There are many people who do not like that",
# which is correct, where an English writer might have said "Plenty of people dislike it".
#
# Human translators produce some translationese, each in their own way. A model learns from
# thousands of them and then searches for the most probable output, so it should land on the literal
# wording that they have most in common. If that is so, the systems should be far more like one
# another than like any person. We can test it by using the best system's output as the reference.

# %% tags=["hide-input"]
chapter.show_recorded_scores("accent", "BLEU_on_the_best_machine", "different_words")

# %% [markdown]
# They are. Rival teams, with their own code, score 63 to 72 BLEU against the winner, where people
# score under 40. And translator B is closer to the winner (38.8) than to translator A (32.5). The
# systems sit in the middle of the space of translations, near to everyone, and that is the position
# that n-gram overlap rewards.
#
# Translationese is also said to have a smaller vocabulary. Our count of distinct words shows
# nothing of that: it is about 11,000 for everyone. These systems are not short of words. They just
# pick the same ones. Note that we have measured uniformity, which fits the explanation, and not
# literalness itself.
#
# This bears on back-translation. Its targets were written from scratch, so it teaches a model to
# produce *less* translationese. Edunov et al. (2020) report that professional translators prefer
# the result, yet BLEU gives little credit for it where the reference is a translation. BLEU sees
# the gain mainly on test sets that were made the other way round, where the *source* is the
# translation and the reference is original text. That may be why a flood of synthetic German was
# worth only 0.3 BLEU in [chapter 17](17_the_wmt20_system.py)'s published table. So find out which
# side of your test set is the original. Real users translate original text, so the source should
# be.
#
# ## Learned metrics
#
# If overlap is the trouble, compare meanings instead. A **learned metric** is a neural network that
# is trained to predict human scores. The best known is COMET (Rei et al. 2020). It passes the
# source, the hypothesis and the reference separately through a pre-trained multilingual encoder, of
# the kind that [chapter 13](13_pretraining.py) describes, and pools each into one vector:
# $\mathbf{s}$, $\mathbf{h}$ and $\mathbf{r}$.

# %% tags=["hide-input"]
canvas = Canvas(345)
encoder_box = canvas.add_block(
    375, 100, "pre-trained multilingual encoder, then pooling", Role.LAYER, 600
)
feature_box = canvas.add_block(
    375, 175, "concatenate h, r, products and differences", Role.FIXED, 600
)
for x, text, symbol in ((165, "source", "s"), (375, "hypothesis", "h"), (585, "reference", "r")):
    canvas.add_arrow(canvas.add_block(x, 35, text, Role.EMBEDDING, 130), encoder_box)
    start = encoder_box._replace(x=x, width=0)
    canvas.add_arrow(start, feature_box, f"{symbol} [B, D]")
regressor_box = canvas.add_block(375, 245, "feed-forward network", Role.LINEAR, 190)
loss_box = canvas.add_block(375, 315, "mean squared error", Role.LOSS, 190)
canvas.add_arrow(feature_box, regressor_box, "[B, 6·D]")
canvas.add_arrow(regressor_box, loss_box, "predicted score [B]")
canvas.add_arrow(canvas.add_block(130, 315, "human score", Role.FIXED, 130), loss_box, "[B]")
chapter.show(
    canvas.figure,
    "learned_metric",
    "COMET compares sentence vectors and not words, and is trained by regression on human scores.",
    alt="Source, hypothesis and reference pass through one encoder to three vectors. Their "
    "combination feeds a feed-forward network, whose output is compared with a human score.",
)

# %% [markdown]
# A feed-forward network then predicts a score $\hat{z}$ from the vectors, their element-wise
# products and their absolute differences. It is trained, along with the encoder, to minimize the
# squared error from the human score $z$:
#
# $$
# \hat{z} = \text{FFN}\left(\left[\mathbf{h};\ \mathbf{r};\ \mathbf{h} \odot \mathbf{r};\;
# |\mathbf{h} - \mathbf{r}|;\ \mathbf{h} \odot \mathbf{s};\ |\mathbf{h} - \mathbf{s}|\right]\right),
# \qquad \mathcal{L} = (\hat{z} - z)^2
# $$
#
# Since "resign" and "step down" get similar vectors, a paraphrase need not be punished. And since
# the network also sees the source, a variant can do without the reference altogether, which is
# called **quality estimation**.
#
# We have not run a learned metric in this course, for its encoder alone is far larger than any of
# our models. Others have tested them as we just tested BLEU, and the organizers of the WMT22
# metrics task put their result in their title: *Stop Using BLEU*. For work that matters, report a
# learned metric beside BLEU or chrF, with the exact name of its model, since the scores of
# different models are not comparable.
#
# It is still a model, with a model's faults. It can be unreliable on languages and domains unlike
# its training data, and it inherits the blind spots of the annotators whom it imitates. And once
# you optimize against a metric, by reranking or MBR decoding, you select for its mistakes as well,
# so judge the result with a different one.
#
# ## Test suites
#
# No single number says *what* a system gets wrong, and a rare but serious failure hardly moves an
# average. A **test suite**, also called a challenge set, is the unit test of translation. Each item
# is a short sentence that turns on one linguistic phenomenon, with one regular expression for right
# answers and one for wrong ones. Everything else in the translation is ignored, so there is no
# reference bias from the rest of the sentence.
#
# The verdict is "right" if only the first expression matches, and "wrong" if only the second does.
# If both match or neither does, it is "undecided", and a person should look. Here is an item of our
# own about a false friend: German *bekommen* means to get, not to become.

# %%
item = Item("False friends", "Ich bekomme ein Buch.", r"\b(get|getting|receive)\b", r"\bbecom")
translations = "I get a book.", "I become a book.", "I have a book."
verdicts = [judge_translation(item, translation) for translation in translations]
assert verdicts == ["right", "wrong", "undecided"]

bundled_translator = Translator.load("de-en")
(translation,) = bundled_translator.translate([item.source])
print(f"the bundled model: {translation} ({judge_translation(item, translation)})")

# %% [markdown]
# A real suite has thousands of items. The recorded run uses the German-English suite of the
# research centre DFKI (Macketanz et al. 2022). It tests the bundled model, and one that has trained
# for a minute on the same corpus. Items that occur in that corpus are left out. The toy run tests
# only the bundled model, on a few items made from the toy grammar.

# %% tags=["hide-input"]
VERDICTS = ("right", "undecided", "wrong")
translators = {"bundled": bundled_translator}
if is_toy:
    items = toy_suite(items_per_category=8)
else:
    corpus = chapter.corpus(corpus_name, "de", "en")
    training_index = HeldOutIndex(corpus.train)
    items = [
        item for item in dfki_suite() if not training_index.shares_sentence((item.source,) * 2)
    ]
    chapter.record_data("test suite", items=items)
    translators = {"trained here": chapter.train(corpus, **run_settings).translator()} | translators

suite_corpus = Corpus("de", "en", [], [], [])
for label, translator in translators.items():
    translator.warn = lambda message: None
    translations = translator.translate([item.source for item in items])
    verdict_counts = Counter(
        (item.category, judge_translation(item, translation))
        for item, translation in zip(items, translations, strict=True)
    )
    rows = {}
    for category in sorted({item.category for item in items}):
        columns = {verdict: verdict_counts[category, verdict] for verdict in VERDICTS}
        rows[category] = chapter.record(category, suite_corpus, "test", experiment=label, **columns)
table(
    [
        {"category": category} | {verdict: row[verdict] for verdict in VERDICTS}
        for category, row in rows.items()
    ],
    f"Computed here: the bundled model on the {'synthetic' if is_toy else 'DFKI'} test suite.",
)

MODEL_TITLES = {"trained here": "a minute's training", "bundled": "bundled"}
figure, panels = plots.create_figure(2, height=3.9)
for axes, (label, title) in zip(panels, MODEL_TITLES.items(), strict=True):
    rows = chapter.recorded_rows(label)
    counts = np.array([[row[verdict] for verdict in VERDICTS] for row in rows.values()])
    totals = counts.sum(axis=1)
    percentages = 100 * counts / totals[:, None]
    names = [f"{category} ({total})" for category, total in zip(rows, totals, strict=True)]
    for index, color in enumerate((plots.BLUE, "lightgrey", plots.RED)):
        left = percentages[:, :index].sum(axis=1)
        axes.barh(names, percentages[:, index], left=left, color=color, label=VERDICTS[index])
    axes.set(title=title, xlabel="% of items", xlim=(0, 100), ylim=(len(rows) - 0.5, -0.5))
    note(
        f"Recorded, {title}: {counts[:, 0].sum() / totals.sum():.0%} of all items are right. The "
        f"mean over categories is {percentages[:, 0].mean():.0f}% right and "
        f"{percentages[:, 2].mean():.0f}% wrong."
    )
panels[1].tick_params(labelleft=False)
figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
chapter.show(
    figure,
    "suite",
    "Recorded on the DFKI suite: the bundled model has more items right in every category. Item "
    "counts are in brackets. LDD is long-distance dependency, and MWE multi-word expression.",
    alt="Stacked bars of right, undecided and wrong items in fourteen categories, for two models. "
    "Most of the briefly trained model's items are undecided.",
)

# %% [markdown]
# The bundled model does best on agreement and punctuation, where a rule decides. It does worst on
# false friends and named entities, which need words that a small corpus of everyday sentences is
# likely to lack. No BLEU score could have told us that.
#
# The chart holds two traps. The better model also has *more* items wrong. A garbled output matches
# neither expression, so a model must be fairly good before it can be caught out. The suite's
# authors have people settle the undecided items, and we did not. And four fifths of the items are
# about verb tense, aspect and mood, so the fraction of all items that are right mostly measures
# that one category. The mean over categories, the **macro-average**, gives each phenomenon the same
# weight, but most of its terms rest on only a few dozen items.
#
# ## Scaling up
#
# ```bash
# python chapters/18_bleu_and_people.py --scale laptop
# python chapters/18_bleu_and_people.py --scale full --dry-run
# ```
#
# The first command downloads the submissions, the human scores and the suite, and repeats the
# recorded run. At `full` scale the suite tests a model trained on WMT14. We have not run that.
#
# To evaluate a system of your own with people, borrow the design. Sample the segments at random,
# hide the systems' names and shuffle their order. Let the same annotator see every system's
# translation of a segment, with its context, and include a human translation among them. Then
# report a paired confidence interval, as for any other score.
#
# ## Limits
#
# This is one year of one competition, and the MQM comparison rests on seven systems and three human
# translations. The pairs behind an accuracy are not independent, and with seven systems a single
# pair is worth five percentage points, so small differences between metrics mean nothing. We also
# count every pair, even where the human scores do not differ significantly, and there no metric can
# be expected to agree. Our intervals resample segments, and so leave out the variation between
# annotators and the dependence within a document.
#
# The submissions come from public copies by third parties. Their BLEU matches the official figures
# to four decimals.
#
# ## Summary
#
# - Direct assessment collects quick ratings, and standardizes them for each annotator. MQM has
#   experts mark and weight errors, and finds differences that DA misses.
# - A metric is judged by its agreement with people. Pearson correlation is flattered by outliers;
#   Kendall's tau and pairwise accuracy ask only about order.
# - BLEU tells poor systems from good ones. It cannot settle a close race, or compare machines with
#   people.
# - It rewards resemblance to the reference, and references are written in translationese.
# - A learned metric is trained on human scores, and is reported to follow them better. A test suite
#   says what is wrong, which no single number does.
#
# ## Exercises
#
# 1. **Pencil.** One annotator gives three translations 70, 80 and 90, and another gives three
#    others 10, 50 and 90. Compute the z-scores. What does this assume about how the translations
#    were assigned?
# 2. **More references.** Score the simulated competition against A and P together, and then against
#    ten wordings. What happens to `Parrot`'s lead over `Careful`?
# 3. **Your own test suite.** Write items for three false friends, and run the bundled model on
#    them.
# 4. **Close pairs.** In the recorded scores, split the pairs of systems into those that differ by
#    less than 2 BLEU and the rest. What is BLEU's pairwise accuracy against DA in each group?
# 5. **Open.** MBR decoding in chapter 16 picks the translation that is most like the model's
#    others. What would you expect that to do to translationese?
#
# Worked answers are in the [solutions](solutions/18_bleu_and_people.py).
#
# ## Reading
#
# - Mathur, Wei, Freitag, Ma and Bojar (2020), [*Results of the WMT20 Metrics Shared
#   Task*](https://aclanthology.org/2020.wmt-1.77/). The source of the direct assessments, and
#   meta-evaluation at full size.
# - Freitag, Foster, Grangier, Ratnakar, Tan and Macherey (2021), [*Experts, Errors, and
#   Context*](https://arxiv.org/abs/2104.14478). The source of the MQM scores, with the annotators'
#   guidelines.
# - Freitag, Grangier and Caswell (2020), [*BLEU might be Guilty but References are not
#   Innocent*](https://arxiv.org/abs/2004.06063). Reference bias, and paraphrased references.
# - Edunov, Ott, Ranzato and Auli (2020), [*On The Evaluation of Machine Translation Systems Trained
#   With Back-Translation*](https://arxiv.org/abs/1908.05204). Why the original language of a test
#   set matters.
# - Kocmi et al. (2021), [*To Ship or Not to Ship: An Extensive Evaluation of Automatic Metrics for
#   Machine Translation*](https://aclanthology.org/2021.wmt-1.57). Pairwise accuracy, over 4,380
#   systems.
# - Rei et al. (2020), [*COMET: A Neural Framework for MT
#   Evaluation*](https://aclanthology.org/2020.emnlp-main.213/). The learned metric of this chapter.
# - Freitag et al. (2022), [*Results of WMT22 Metrics Shared Task: Stop Using
#   BLEU*](https://aclanthology.org/2022.wmt-1.2/). Learned and overlap metrics, tested against MQM.
# - Macketanz et al. (2022), *A Linguistically Motivated Test Suite to Semi-Automatically Evaluate
#   German-English Machine Translation Output*. The test suite that we used.

# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # The WMT20 system
#
# **Each technique gains a point or so. Do they add up, and are they worth the compute?**
#
# Every year the Conference on Machine Translation, WMT, runs a **shared task**: all teams get the
# same training data and translate the same unseen test set, and people judge the results. In 2020
# the team Tohoku-AIP-NTT came first, counting statistical ties, in all four directions that it
# entered. It did so with no new idea, for the ones that it tried brought no significant gain. It
# combined what chapters 14 to 16 teach, at a scale that few could afford. In this chapter you will
#
# - assemble those techniques into one pipeline, and see why they come in the order that they do;
# - build the cache that lets a run of weeks be interrupted, changed and resumed;
# - read an ablation table, and learn what it cannot tell you;
# - compare the pipeline with the simplest other use of the same compute, and find a confound in our
#   own experiment.
#
# You need chapters 14 and 16. The toy run takes about half a minute, and only checks the mechanism.
# Every comparison comes from the recorded `laptop` run, which took nearly three hours on one core.

# %%
SCALE = "toy"  # or "laptop" or "full"; a script takes --scale

import hashlib
import json
import logging
import re
import shutil
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from sacrebleu import BLEU

from nmt_core import cost, plan_system, system
from nmt_core.costs.totals import sum_costs
from nmt_core.course import Chapter, note, plots, published, show_source, table, tasks
from nmt_core.course.diagrams import Canvas, Role
from nmt_core.data.corpora import Corpus
from nmt_core.data.text_io import read_lines
from nmt_core.pipelines.system.artifact_cache import ArtifactCache
from nmt_core.pipelines.system.pipeline import Pipeline, get_fine_tune_options
from nmt_core.pipelines.system.results import STAGE_TITLES, format_score_delta
from nmt_core.settings.system import SystemSettings

chapter = Chapter("17_the_wmt20_system", SCALE)

# %% tags=["hide-input"]
PAPER = {"preset": "wmt20", "members": 4, "reversed_members": 4, "helper_share": 1.0, "nbest": 100}
DIRECTIONS = {
    f"{src_lang}-{tgt_lang}": {
        "data": f"wmt20-en-{lang}",
        "src_lang": src_lang,
        "tgt_lang": tgt_lang,
    }
    for lang in ("de", "ja")
    for src_lang, tgt_lang in (("en", lang), (lang, "en"))
}


def estimate_paper_costs(pairs, gpu_count):
    """Return the cost of the paper's plan on H100s for each of `pairs`, reading no corpus."""
    return {
        pair: plan_system(gpu="h100", gpus=gpu_count, **DIRECTIONS[pair], **PAPER) for pair in pairs
    }


if chapter.scale == "full":
    print(sum_costs(estimate_paper_costs(DIRECTIONS, max(8, chapter.ranks.world_size))))
    print("32 of these models are the paper's: 4 members and 4 reversed ones in 4 directions.")

TINY = {"steps": 4, "width": 16, "encoder_layers": 1, "decoder_layers": 1, "feed_forward": 32}
TINY |= {"subword_type": "bpe", "members": 2, "nbest": 2, "valid_every": 100}
SMALL = {"width": 96, "feed_forward": 192, "encoder_layers": 2, "decoder_layers": 1}
LARGER = {"width": 128, "feed_forward": 256, "encoder_layers": 3, "decoder_layers": 2}
system_options, control_options = chapter.choose(
    toy=(TINY, None),
    laptop=(
        SMALL | {"steps": 1400, "batch_tokens": 1280, "valid_every": 1400},
        LARGER | {"steps": 3600, "batch_tokens": 3584, "valid_every": 900},
    ),
    full=(PAPER, None),
)
GERMAN = {"encoder_layers": 3, "decoder_layers": 2, "vocab_size": 8000}  # for four times the pairs
GERMAN |= {"steps": 2000, "valid_every": 2000, "back_translation": "greedy"}
GERMAN |= {"fine_tune_share": 1.0, "helper_share": 0.3}
experiments = chapter.choose(
    toy=[], laptop=[(tasks.german_task, GERMAN), (tasks.japanese_task, {})], full=[]
)

# %% [markdown]
# ## The shared task and its data
#
# A shared task hands out three kinds of text. There is a large parallel corpus about anything, a
# much smaller one from the domain of the test set, and a great deal of monolingual text from that
# domain. We make the like from small public corpora, for translation from English into German and
# into Japanese.
#
# | | General-domain pairs | In-domain pairs, and the test set | Monolingual text |
# |---|---|---|---|
# | WMT20 | mostly crawled from the web | news | news |
# | our German | 166,000 of Tatoeba | 29,000 of Multi30k | 142,000 other captions |
# | our Japanese | 30,000 of Wikipedia, from KFTT | 15,000 of Tatoeba | 81,000 everyday sentences |
# | toy | the grammar's everyday sentences | its office sentences | its office sentences |
#
# The obvious system trains one Transformer on all the pairs. We call it the baseline, and it wastes
# a good deal. It never sees the monolingual text. It cares no more about the in-domain pairs than
# about the rest. It has the accidents of one random seed. And its beam search often finds a better
# translation than the one that it ranks first.
#
# You know a remedy for each. But each was measured alone, against a baseline of its own, and gains
# that were measured apart need not add. If two techniques repair the same mistakes, the second will
# find little left to do.
#
# ## The pipeline, stage by stage
#
# A **pipeline** is a sequence of stages, each of which works on the output of earlier ones. This
# one has five, which we letter as the team did.

# %% tags=["hide-input"]
canvas = Canvas(500)
stage_boxes = {}
for letter, y, text, role in (
    ("a", 40, "(a) baseline", Role.LAYER),
    ("b", 195, "(b) train on authentic\nand synthetic pairs", Role.LAYER),
    ("c", 270, "(c) fine-tune", Role.LAYER),
    ("d", 345, "(d) ensemble of M,\nbeam search", Role.ATTENTION),
    ("e", 430, "(e) rerank", Role.OUTPUT),
):
    stage_boxes[letter] = canvas.add_block(350, y, text, role, 190)
authentic_box = canvas.add_block(90, 40, "authentic pairs\ngeneral + in-domain", Role.FIXED, 160)
in_domain_box = canvas.add_block(90, 270, "in-domain pairs", Role.FIXED, 160)
tuning_box = canvas.add_block(90, 430, "tuning set", Role.FIXED, 160)
mono_box = canvas.add_block(630, 40, "monolingual\ntarget text", Role.FIXED, 160)
backward_box = canvas.add_block(630, 120, "backward model\ntarget → source", Role.LINEAR, 160)
scorer_text = "scorers:\nbackward models,\nright-to-left models,\nlanguage models"
scorer_box = canvas.add_block(640, 415, scorer_text, Role.LINEAR, 170)
canvas.add_arrow(authentic_box, stage_boxes["a"])
canvas.add_arrow(authentic_box, backward_box, "train, with the sides swapped", via=[(130, 120)])
canvas.add_arrow(authentic_box, stage_boxes["b"], via=[(70, 195)])
canvas.add_arrow(mono_box, backward_box, "translate")
canvas.add_arrow(backward_box, stage_boxes["b"], "synthetic pairs", via=[(600, 195)])
canvas.add_arrow(backward_box, scorer_box, "reused", via=[(670, 200)], dashed=True)
canvas.add_arrow(in_domain_box, stage_boxes["c"])
canvas.add_arrow(stage_boxes["b"], stage_boxes["c"], "M seeds")
canvas.add_arrow(stage_boxes["c"], stage_boxes["d"], "M members")
canvas.add_arrow(stage_boxes["d"], stage_boxes["e"], "n-best lists [B, K, T]")
canvas.add_arrow(tuning_box, stage_boxes["e"], "weights [F]")
canvas.add_arrow(scorer_box, stage_boxes["e"], "[B, K, F]")
canvas.add_footnote(
    "M counts the members of the ensemble, K the hypotheses of a sentence, and F their features.",
    "The scorers train on the same three corpora; those arrows are left out.",
)
chapter.show(
    canvas.figure,
    "pipeline",
    "Stages (b) to (e) form the system. The baseline is only its point of comparison.",
    alt="A flowchart. Authentic pairs train the baseline and a backward model, which translates "
    "monolingual text into synthetic pairs. Models trained on both are fine-tuned on in-domain "
    "pairs and joined in an ensemble, whose n-best lists are reranked with further scorers.",
)

# %% [markdown]
# **Stage (a), the baseline.** One model trains on all the authentic pairs, in-domain ones included.
# A baseline that had never seen the domain would make every later stage look heroic. The team's was
# the large model of [chapter 10](10_many_gpus_and_the_bill.py).
#
# **Stage (b), back-translation.** A backward model learns the opposite direction, is fine-tuned on
# the in-domain pairs, and translates the monolingual text. Each result becomes a synthetic source
# for an authentic target, as in [chapter 14](14_back_translation.py). A new model then trains from
# scratch on both kinds of pair.
#
# **Stage (c), fine-tuning.** That model trains further, on the in-domain pairs alone and at a lower
# learning rate, as in [chapter 15](15_fine_tuning_and_ensembles.py). Stages (a) to (c) all minimize
# the same cross-entropy of a target $y$ given its source $x$,
#
# $$
# \mathcal{L}(\theta) = - \sum_{(x, y) \in \mathcal{D}} \log p_\theta(y \mid x)
# $$
#
# They differ only in the data $\mathcal{D}$, and in whether the parameters $\theta$ start at
# random.
#
# **Stage (d), the ensemble.** Stages (b) and (c) are repeated with other seeds, until there are
# $M = 4$ members. At each step $t$ of the beam search, their distributions over the next token are
# averaged:
#
# $$
# p(y_t \mid y_{<t}, x) = \frac{1}{M} \sum_{m=1}^{M} p_{\theta_m}(y_t \mid y_{<t}, x)
# $$
#
# **Stage (e), reranking.** The ensemble's search returns an n-best list $\mathcal{Y}(x)$. Further
# models score each complete hypothesis in it, and the system outputs
#
# $$
# \hat{y} = \arg\max_{y \in \mathcal{Y}(x)} \sum_{j=1}^{F} w_j \, f_j(x, y)
# $$
#
# The features $f_j$ are the search's own score, the length, and log-probabilities per token from
# five kinds of scorer: a right-to-left model, a backward model in each token order, a language
# model and a masked language model. MERT chooses the weights $w_j$ to maximize BLEU on held-out
# pairs, as in [chapter 16](16_reranking.py).
#
# The order is not free. Back-translation comes first, because it changes the training data.
# Fine-tuning follows, because a model is most like the data that it saw last, and that should be
# the authentic in-domain text. Ensembling multiplies the cost of everything before it, so it waits
# until the recipe for one model is settled. And only a finished search can be reranked. The
# library's code reads much as we have just said it.

# %%
show_source(Pipeline.run_stages)

# %% [markdown]
# ### Keeping the test set clean
#
# With so many stages, there are many ways for the test set to leak into the system. The held-out
# pairs on which the reranker's weights are fitted are the **tuning set**, here the same as the
# validation set. Stage (e) has been optimized for those very sentences, so its score on them is too
# high, and the final score needs a separate test set.
#
# A less obvious leak goes through the monolingual text. If it holds the reference of a test
# sentence, back-translation supplies a source for it, and the model trains on very nearly the test
# pair. The reranker's language models memorize it too. So `system` refuses a test set that shares a
# sentence with the tuning set, and removes the sentences of both from everything that it trains on.
#
# ## Build it: a content-addressed cache
#
# Look at `run_stages` again. It asks for the first member three times, in stages (b), (c) and (d),
# and it never mentions the backward model that the member needs. With four members there are ten
# models to train and seven to fine-tune. A run of days will be interrupted, and you will want to
# change one hyperparameter without repeating everything else. How does the pipeline know what is
# already done?
#
# Call the stored output of a piece of work, such as a model or a file of translations, an
# **artifact**. The usual way to save time is to skip the work if its file exists. That fails
# silently: change the data, and yesterday's model is still there under the same name. Then you
# report a score for a system that you never built.
#
# A **content-addressed cache** puts the inputs into the name. Each artifact is stored under the key
#
# $$
# \text{key} = \text{hash}\left(\text{settings},\;
# \text{hash}(\text{file}_1), \dots, \text{hash}(\text{file}_n)\right)
# $$
#
# where the files are those that the work reads, and a hash function such as SHA-256 turns any bytes
# into a short string that is, in practice, different for different bytes. If the key exists, the
# work has been done with exactly these inputs. If anything differs, so does the key, and the work
# is done afresh. That is little enough to write in full.


# %%
class MinimalCache:
    """Stores each artifact in a subdirectory of `directory`, named by the hash of its inputs."""

    def __init__(self, directory):
        self.directory = directory

    def get_or_build(self, name, inputs, build_artifact):
        """Return the directory of `name` for `inputs`, calling `build_artifact` on a cache miss."""
        contents = [
            hashlib.sha256(value.read_bytes()).hexdigest() if isinstance(value, Path) else value
            for value in inputs
        ]
        key = hashlib.sha256(json.dumps(contents).encode()).hexdigest()
        artifact_directory = self.directory / f"{name}-{key[:10]}"
        completion_marker = artifact_directory / "done"
        if not completion_marker.exists():
            artifact_directory.mkdir(exist_ok=True)
            build_artifact(artifact_directory)
            completion_marker.touch()  # last, so that an interrupted build is not a cache hit
        return artifact_directory


# %% [markdown]
# To watch it work we need no neural network. Here is a pipeline of two stages that take no time.
# The first drops the sentences that are longer than `max_length` words, and the second lists the
# words that occur at least `min_count` times in what is left.

# %%
SENTENCES = ["a dog runs", "a cat sleeps", "a small dog runs after the cat"]


def run_small_pipeline(cache, max_length, min_count):
    """Filter `SENTENCES` and build a vocabulary. Return the names of the stages that ran."""
    executed_stages = []

    def filter_corpus(directory):
        executed_stages.append("corpus")
        lines = [line for line in SENTENCES if len(line.split()) <= max_length]
        (directory / "text").write_text("\n".join(lines))

    corpus_path = cache.get_or_build("corpus", [SENTENCES, max_length], filter_corpus) / "text"

    def build_vocabulary(directory):
        executed_stages.append("vocabulary")
        words = corpus_path.read_text().split()
        frequent_words = {word for word in words if words.count(word) >= min_count}
        (directory / "text").write_text("\n".join(sorted(frequent_words)))

    cache.get_or_build("vocabulary", [corpus_path, min_count], build_vocabulary)
    return executed_stages


# %% [markdown]
# We call it six times, through our cache and through the library's `ArtifactCache`. Before you look
# at the output, work out which stages each call will run. The fifth is the interesting one.

# %%
CALLS = [(10, 1), (10, 1), (10, 2), (5, 2), (4, 2), (10, 1)]  # max_length, min_count


def compare_caches():
    """Make `CALLS` through both caches, and assert that they run the same stages."""
    with TemporaryDirectory() as first_directory, TemporaryDirectory() as second_directory:
        minimal_cache = MinimalCache(Path(first_directory))
        library_cache = ArtifactCache(Path(second_directory))
        for max_length, min_count in CALLS:
            executed_stages = run_small_pipeline(minimal_cache, max_length, min_count)
            assert executed_stages == run_small_pipeline(library_cache, max_length, min_count)
            print(f"{max_length=:2}, {min_count=}: ran {', '.join(executed_stages) or 'nothing'}")


logging.disable(logging.INFO)  # hides the library's progress messages
if chapter.ranks.world_size == 1:  # under torchrun, ArtifactCache needs a shared directory
    compare_caches()

# %% [markdown]
# The first call runs both stages, and its repetition neither. The third changes a setting of the
# last stage, and reruns only that. The fourth changes the first stage, and the change propagates:
# the corpus has other bytes, so the vocabulary has another key. Nobody wrote down that one depends
# on the other.
#
# In the fifth call, `max_length` goes from 5 to 4. The filter must run again, but it keeps the same
# two sentences, so the vocabulary's key is unchanged and the propagation stops. A tool that
# compares modification times, such as `make`, would have rebuilt it. The sixth call returns to the
# first settings, and finds everything still there.
#
# The library's cache adds three things. It hashes whole models as well as files, it records the
# seconds and FLOPs that each artifact cost, and it keeps the ranks of a distributed run in
# agreement. Both caches share one weakness: they know only the inputs that you declare. Edit the
# body of `filter_corpus`, and the old artifact is still a hit.
#
# ## Running the whole system
#
# Now the real pipeline, on a few dozen toy pairs. Each model is tiny and trains for four updates,
# so none of them can translate. A toy run could not tell us whether the stages help in any case,
# since a single model learns the toy grammar if it is simply left to train. What we can check is
# that the right things are built, in the right order.

# %%
toy_task = tasks.toy_task(in_domain=30, mono=12)
toy_data = toy_task.texts | {"train": toy_task.general.train[:60], "general": None}
toy_data |= {"valid": toy_task.domain.valid[:3], "test": toy_task.domain.test[:3]}
toy_options = TINY | {"seed": chapter.seed}

chapter.runs.mkdir(parents=True, exist_ok=True)
output_directory = Path(chapter.ranks.run_on_main_process(lambda: mkdtemp(dir=chapter.runs)))
toy_system = system(out=output_directory, **toy_data, **toy_options)

artifacts_by_stage = {
    stage: [entry["name"] for entry in toy_system.results["work"] if entry["stage"] == stage]
    for stage in STAGE_TITLES
}
for stage, names in artifacts_by_stage.items():
    print(f"({stage}) {', '.join(names)}")
assert artifacts_by_stage["b"] == ["backward", "backward-tuned", "synthetic", "member-1"]
assert artifacts_by_stage["c"] == ["member-1-tuned"]

# %% [markdown]
# Stage (b) asked only for `member-1`. That needed the synthetic pairs, which needed the fine-tuned
# backward model, so those were built first. Stage (c) asked for the same member again, and paid
# only for its fine-tuning. (This toy ensemble has two members.)
#
# **Predict before you read on.** We call `system` again, with longer n-best lists. What must be
# rebuilt?

# %%
existing_artifacts = set((output_directory / "stages").iterdir())
toy_system = system(out=output_directory, **toy_data, **toy_options | {"nbest": 3})
new_artifacts = set((output_directory / "stages").iterdir()) - existing_artifacts

new_names = sorted(path.name.rpartition("-")[0] for path in new_artifacts)
print(f"reused {len(existing_artifacts) - len(new_artifacts)} artifacts, and built {new_names}")
assert new_names == ["reranker", "test"]

report_sections = re.findall("<h2>(.*?)</h2>", toy_system.report.read_text(encoding="utf-8"))
print("sections of the report:", report_sections)
assert list(toy_system.results["rows"]) == list(STAGE_TITLES)
chapter.ranks.run_on_main_process(lambda: shutil.rmtree(output_directory))
logging.disable(logging.NOTSET)

# %% [markdown]
# No model is trained again. Only the reranker's weights are tuned anew, and the test set is
# translated with them. Each call also writes `report.html`, with the scores, the cost of each
# stage, the reranker's weights and example translations. The rest of this chapter is about how to
# read such a report.
#
# ## Ablation studies
#
# An **ablation study** finds out what a part of a system contributes, by comparing the system with
# and without it. Write $Q(A)$ for the score of the system with the set of techniques $A$, and
# number the techniques 1 to $n$. There are two common designs:
#
# $$
# \Delta_i^\text{add} = Q(\{1, \dots, i\}) - Q(\{1, \dots, i - 1\}),
# \qquad
# \Delta_i^\text{remove} = Q(\text{all}) - Q(\text{all} \setminus \{i\})
# $$
#
# A **cumulative ablation** adds the techniques one at a time. It is nearly free, since the pipeline
# builds those systems anyway, and its steps $\Delta_i^\text{add}$ sum to the total gain. A
# **leave-one-out ablation** removes each technique from the complete system. It needs a new system
# for each, and answers the question that matters before you simplify: what would I lose without
# this?
#
# The two agree only if the techniques do not interact. Suppose, with invented numbers, that a
# baseline scores 30. Back-translation alone brings it to 33, fine-tuning alone to 34, and both to
# 35, since both teach the model about the same domain. A cumulative table in our order credits
# back-translation with 3 and fine-tuning with 2. In the other order it credits them with 1 and 4.
# Leaving one out gives 1 and 2, which do not sum to 5. None of these is wrong. A technique has no
# gain of its own, only a gain *given the rest of the system*.
#
# The team's table is cumulative, and so is ours.
#
# ## Equal-compute controls
#
# A cumulative table nearly always climbs, but each row has also had more computation than the last.
# Four members cost four times as much as one. Would one model, trained four times as long, have
# done as well? Something that changes together with the thing under test, and could explain the
# result by itself, is a **confound**. Compute is the commonest one in machine learning.
#
# The remedy is an **equal-compute control**: a system that gets the same budget, and spends it in
# the plainest way. Ours is a single model on the authentic pairs, with no back-translation,
# ensemble or reranker. It is wider than the members and trains on more tokens, and is then
# fine-tuned on the in-domain pairs, because anyone would do that.
#
# "The same budget" can mean FLOPs or minutes, and one control cannot match both. One large model
# uses a processor more efficiently than ten small ones, and spends no time on decoding monolingual
# text or n-best lists. So we record both. The German control matches the pipeline's training FLOPs,
# and takes less time. The Japanese one roughly matches its time, and gets twice its FLOPs.
#
# ## Experiment: the pipeline against one model
#
# **Predict before you read on.** Which stage will gain most? Will the control beat stage (e)?


# %% tags=["hide-input"]
def build_system(datasets, **overrides):
    """Return a system, its test corpus, and each stage's hypotheses and cumulative artifacts."""
    built = chapter.system(**datasets, **system_options | overrides)
    sources = read_lines(built.directory / "test.source.txt")
    references = read_lines(built.directory / "test.reference.txt")
    test_pairs = list(zip(sources, references, strict=True))
    corpus = Corpus(datasets["src_lang"], datasets["tgt_lang"], [], [], test_pairs)
    entries = [entry for entry in built.results["work"] if entry["stage"] in STAGE_TITLES]
    hypotheses, usage = {}, {}
    for stage in built.results["rows"]:
        hypotheses[f"({stage})"] = built.translations(stage)
        usage[f"({stage})"] = [entry for entry in entries if entry["stage"] <= stage]
    return built, corpus, hypotheses, usage


def sum_usage(usage):
    """Return the minutes and TFLOP of each row of `usage`. Decoding counts only as time."""
    units = {"minutes": ("seconds", 60), "TFLOP": ("flops", 1e12)}
    return {
        column: {
            label: sum(entry.get(key, 0) for entry in entries) / unit
            for label, entries in usage.items()
        }
        for column, (key, unit) in units.items()
    }


def train_control(task):
    """Return the equal-compute control's runs, before and after fine-tuning."""
    base_run = chapter.train(task.authentic_corpus, **control_options)
    in_domain = replace(task.authentic_corpus, train=task.domain.train)
    target_ids = base_run.translator().tokenizer.encode([target for _, target in in_domain.train])
    options = get_fine_tune_options(base_run, sum(map(len, target_ids)), SystemSettings())
    return base_run, chapter.train(in_domain, **options)


def record_reranker(built, task, corpus, hypotheses):
    """Record the reranker's weights, and the length ratios of hypotheses and references."""
    columns = {key: built.results[key] for key in ("nbest", "weights", "tuning_bleu", "general")}
    bleu = BLEU(trg_lang=corpus.tgt_lang)
    test_references = [reference for _, reference in corpus.test]
    columns["lengths"] = {
        label: bleu.corpus_score(hypotheses[label], [test_references]).ratio
        for label in ("(d)", "(e)")
    }
    columns["wordiness"] = []  # reference length over source length: tuning set, then test set
    for pairs in (task.domain.valid, corpus.test):
        sources, references = zip(*pairs, strict=True)
        columns["wordiness"].append(1 / bleu.corpus_score(sources, [references]).ratio)
    chapter.record("reranker", corpus, "valid", experiment=f"{corpus.pair} inside", **columns)


for build_task, overrides in experiments:
    task = chapter.task(build_task)
    built, corpus, hypotheses, usage = build_system(task.texts, **overrides)
    control_usage = []
    for label, run in zip(("control, untuned", "control"), train_control(task), strict=True):
        hypotheses[label] = run.translator().translate([source for source, _ in corpus.test])
        control_usage = [*control_usage, run.record["result"]]
        usage[label] = control_usage
    hypotheses["oracle"] = built.translations("oracle")
    steps = {
        f"({stage})": format_score_delta(row.get("bleu_step"))
        for stage, row in built.results["rows"].items()
    }
    chapter.evaluate(corpus.pair, hypotheses, corpus, step=steps, **sum_usage(usage))
    finalists = {f"{label}, head to head": hypotheses[label] for label in ("control", "(e)")}
    chapter.evaluate(f"{corpus.pair} duel", finalists, corpus)
    record_reranker(built, task, corpus, hypotheses)

if chapter.scale == "full":
    for pair, options in DIRECTIONS.items():
        built, corpus, hypotheses, usage = build_system(tasks.wmt20_texts(*options.values()))
        rows = chapter.evaluate(pair, hypotheses, corpus, **sum_usage(usage))
        chapter.show_scores(rows, "minutes")

recorded = {pair: chapter.recorded_rows(pair) for pair in published.WMT20}
for pair in recorded:
    chapter.show_recorded_scores(pair, "step", "minutes", "TFLOP")
    delta = chapter.recorded_rows(f"{pair} duel")["(e), head to head"]["bleu_gap"]
    note(f"In {pair}, the BLEU of stage (e) minus the control's is {format_score_delta(delta)}.")

# %% [markdown]
# `BLEU gain` is over the baseline, and `step` is $\Delta^\text{add}$, over the row above. Both have
# 95% confidence intervals from the paired bootstrap of chapter 3. `minutes` and `TFLOP` count all
# the work up to that row. The oracle picks from the n-best lists with the references in hand, so it
# is a ceiling for any reranker, and not a system.
#
# Read down the stages first. The pipeline gains 7.6 BLEU in German and 12.4 in Japanese, and seven
# of the eight steps have an interval above zero. A paper could stop here. Now plot the same scores
# against the time that they took, with the control beside them.

# %% tags=["hide-input"]
STAGE_LABELS = [f"({stage})" for stage in STAGE_TITLES]
SERIES = {"pipeline": (STAGE_LABELS, "o-"), "one model": (["control, untuned", "control"], "s--")}
figure, panels = plots.create_figure(2, height=3.0)
for axes, (pair, rows) in zip(panels, recorded.items(), strict=True):
    points = {label: (row.get("minutes"), row["bleu"]) for label, row in rows.items()}
    for name, (labels, style) in SERIES.items():
        axes.plot(*zip(*(points[label] for label in labels), strict=True), style, label=name)
    for label in (*STAGE_LABELS, "control"):
        offset = (5, 3) if label in ("(e)", "control") else (4, -12)
        axes.annotate(label, points[label], offset, textcoords="offset points")
    max_minutes = max(row.get("minutes", 0) for row in rows.values())
    axes.set(title=pair, xlabel="cumulative minutes", ylabel="test BLEU")
    axes.set_xlim(0, 1.25 * max_minutes)
    axes.margins(y=0.15)
panels[0].legend(loc="lower right")
chapter.show(
    figure,
    "compute",
    "Recorded. One fine-tuned model beats the pipeline in German, and loses to it in Japanese.",
    alt="BLEU against minutes for stages a to e and for the control, in two panels. In German "
    "the control is above every stage, and earlier than stage d. In Japanese only stage e is "
    "above it.",
)

# %% [markdown]
# In German, the control accounts for the whole gain. One larger model, fine-tuned, *beats* the
# system by 1.4 BLEU, with the same FLOPs and in two thirds of the time. By chrF the two are level.
# A likely reason is that with 195,000 authentic pairs one model has not run out of things to learn,
# while the pipeline divides its time among ten small models that each stop early.
#
# In Japanese the pipeline wins by 1.4 BLEU, though only with its last stage. There are just 45,000
# pairs here, and two thirds of them are about something else. The control can only repeat them,
# while the pipeline has new text to learn from. That suggests that the pipeline pays where one
# model has exhausted its parallel data, but two tasks with one seed each cannot show it.
#
# The German rows also show how much a gain depends on its starting point. Fine-tuning adds 5.5 BLEU
# to the pipeline's briefly trained member, and only 1.5 to the control.
#
# ### Comparison with the published results
#
# Here are our gains beside the team's, which we took from a talk by the paper's first author. Their
# scores are on news development sets and ours are not, so the levels cannot be compared.

# %% tags=["hide-input"]
figure, panels = plots.create_figure(2, height=3.0)
for axes, (pair, rows) in zip(panels, recorded.items(), strict=True):
    deltas = [
        rows[label]["bleu_gap"] or {"difference": 0, "interval": (0, 0)} for label in STAGE_LABELS
    ]
    gains = [{"bleu": delta["difference"], "bleu_interval": delta["interval"]} for delta in deltas]
    plots.plot_confidence_band(axes, STAGE_LABELS, gains, "recorded")
    published_gains = [bleu - published.WMT20[pair][0] for bleu in published.WMT20[pair]]
    axes.plot(STAGE_LABELS, published_gains, "x-", label="published")
    control_gain = rows["control"]["bleu_gap"]["difference"]
    axes.axhline(control_gain, color=plots.GREY, linestyle=":", label="our control")
    axes.set(title=pair, ylabel="BLEU above (a)")
figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
chapter.show(
    figure,
    "gains",
    "Our gains are over twice the published ones, but so are our control's. Bands are 95% "
    "confidence intervals.",
    alt="Gain over the baseline at stages a to e. The recorded curves reach about 8 BLEU in "
    "German and 12 in Japanese, near the control's level. The published ones reach 3 and 5.",
)
table(
    [
        {"reported by the team": pair} | dict(zip(STAGE_LABELS, scores, strict=True))
        for pair, scores in published.WMT20.items()
    ],
    "Development BLEU after each stage, as reported by the team.",
)

# %% [markdown]
# ### A confound in our own experiment
#
# The curves invite a pleasing conclusion. Fine-tuning gains most in German and back-translation in
# Japanese, for the team and for us, so have we reproduced their finding? We have not, for two
# reasons.
#
# First, our two languages did not get the same recipe. The German models fine-tune for as many
# updates as the baseline trains (`fine_tune_share=1.0`), and the Japanese ones for at most half as
# many. You can see it in the `TFLOP` column: the German stage (c) adds 8.1 to a baseline of 8.3,
# and the Japanese one adds 2.0 to a baseline of 4.1. So German "fine-tuning" doubles the training
# of an unconverged model, and we cannot say how much of its gain is domain adaptation and how much
# is simply more updates. The German models are also deeper, and their synthetic data comes from
# greedy search and not beam search. The language is confounded with all of these, and with the
# corpora.
#
# Second, our baselines are weak. The German one scores 31.6 BLEU. The model of [chapter
# 1](01_first_translator.py), which trains for under five minutes on two cores, on Multi30k alone,
# scores 37.0 on the same test set. Most of the pipeline's 7.6 points only recover what a better
# baseline would have had from the start. That is probably why our gains exceed the team's, whose
# baseline had a day on sixteen GPUs. When a technique gains more for you than it did for its
# authors, suspect your baseline.
#
# The comparison with the control is not affected in the same way, since it sets two finished
# systems side by side, with all of their compute counted.
#
# ## Look inside: forgetting and the reranker's weights
#
# One score for each stage hides what else the stage changed. The record has some of that.

# %% tags=["hide-input"]
rerankers = {pair: chapter.recorded_rows(f"{pair} inside")["reranker"] for pair in recorded}
table(
    [
        {"pair": pair} | {feature: f"{weight:+.2f}" for feature, weight in row["weights"].items()}
        for pair, row in rerankers.items()
    ],
    "The recorded reranking weights, whose absolute values sum to 1. R2L is right-to-left.",
)
for pair, row in rerankers.items():
    general, tuning, lengths = row["general"], row["tuning_bleu"], row["lengths"]
    note(
        f"In {pair}, fine-tuning took general-domain BLEU from {general['before']:.1f} to "
        f"{general['after']:.1f}. Reranking {row['nbest']}-best lists gained "
        f"{tuning['reranked'] - tuning['search']:.1f} BLEU on the tuning set. On the test set it "
        f"took the length from {lengths['(d)']:.0%} of the references' to {lengths['(e)']:.0%}."
    )

# %% [markdown]
# Fine-tuning is the cheapest stage for what it gains: the ensemble takes five to seven times as
# long, and gains less than half as much. But it has another price. The German model loses nearly
# all of its BLEU on general-domain text, the catastrophic forgetting of chapter 15. A shared task
# tests one domain and never notices. Your users might.
#
# In both languages the largest weight after the search's own goes to a backward model. It knows
# something that the ensemble does not, namely whether the source can be recovered from the
# translation. Do not read much into the small weights, or into a negative one: the features are
# correlated and have different scales, and MERT has only about a thousand sentences.
#
# The reranker also learns how *long* the tuning set's references are. In Japanese the ensemble's
# output is far too short, so BLEU's brevity penalty is heavy, and lengthening the output is a good
# part of the gain. In German it backfires. For the same amount of English, the references of
# Multi30k's validation set are 3% longer than those of its test set. The reranked test translations
# are duly 3% too long. A gain of 2.4 BLEU on the tuning set becomes no gain on the test set, while
# chrF, which favours recall, goes up. Had we reported the tuning set's score, we would never have
# known.
#
# ## Scaling up: the cost of the real system
#
# `--scale full` follows the paper's plan. In each of four directions it trains four members and
# four right-to-left models, which makes 32. The team put one model at 16 V100-days, and a machine
# with sixteen V100s at 60 USD an hour.

# %% tags=["hide-input"]
print(cost(gpu="v100", gpu_days=16, models=32, gpus=16, usd_per_gpu_hour=60 / 16))
table(
    [
        {"direction": pair, "H100-hours": f"{total.gpu_hours:,.0f}", "USD": f"{total.usd:,.0f}"}
        for pair, total in estimate_paper_costs(["en-de", "en-ja"], 8).items()
    ],
    "Our estimate for the same plan on H100s, by the method of chapter 10. The two opposite "
    "directions cost as much again. We have not run it.",
)

# %% [markdown]
# Our estimate also counts what theirs leaves out: in each direction a baseline, two backward models
# and two language models, and translating the monolingual text. Neither counts the experiments that
# failed.
#
# On your own files, the whole chapter is one command. It prints its plan and estimated cost first,
# and resumes if you interrupt it. The [manual](../docs/system.md) has the options. Run a control as
# well, with `nmt train` and the same `--minutes`.
#
# ```bash
# nmt system --train general.en general.de --in-domain domain.en domain.de --mono text.de \
#     --valid tune.en tune.de --test test.en test.de --minutes 120 --out my-system
# nmt translate my-system < input.en
# python chapters/17_the_wmt20_system.py --scale full --dry-run
# ```
#
# ## Limits
#
# Each system was built once, so the confidence intervals cover the choice of test sentences and not
# the seeds. We ran no leave-one-out ablation, and there is no control for the single stages, so we
# know the worth of the whole pipeline better than that of any part. A budget several times as large
# may change which system wins.
#
# Ours is also a reduced pipeline. The rerankers have one scorer of each kind, most of them trained
# for at most half a member's updates, and lists of 20. The German monolingual text describes the
# same images as the in-domain training pairs, so it brings less that is new than a web crawl would.
#
# Finally, we matched the cost of training and ignored that of translating. For every sentence the
# control runs one model, and the pipeline runs nine. And all of these gains are in BLEU. [Chapter
# 18](18_bleu_and_people.py) asks whether people agree.
#
# ## Summary
#
# - A competition system is known techniques in a sensible order: back-translation, fine-tuning, an
#   ensemble and reranking.
# - A content-addressed cache names each artifact by a hash of its inputs. Resuming and partial
#   rebuilding follow from that.
# - Keep the tuning set and the test set apart, and both out of all training text, monolingual text
#   included.
# - A step in a cumulative ablation depends on the stages before it, and on the strength of the
#   baseline.
# - Always ask what one model would have done with the same compute. Our single model beat the
#   system in German, and lost to it in Japanese.
#
# ## Exercises
#
# 1. **Pencil.** Into German, the published stage (d) gained 0.6 BLEU with three more models at
#    1,440 USD each. What did a point cost? And in stage (e), which added four more for 0.2?
# 2. **Cache invalidation.** Build a tiny system, change `fine_tune_rate`, and build it again in the
#    same directory. Predict which artifacts are new, and then list them.
# 3. **A leak.** Put one pair of the tuning set into the test set. What happens, and why is the pair
#    not simply dropped?
# 4. **Remove the confound.** Design the cheapest experiment that would tell how much of the German
#    stage (c) is domain adaptation, and how much is longer training.
# 5. **Open.** The system translates many times more slowly than its baseline. How would you deploy
#    it?
#
# Worked answers are in the [solutions](solutions/17_the_wmt20_system.py).
#
# ## Reading
#
# - Kiyono, Ito, Konno, Morishita and Suzuki (2020), *Tohoku-AIP-NTT at WMT 2020 News Translation
#   Task*. The system, and the ideas that did not help. Our figures for it come from the first
#   author's talk, and not from the paper's text.
# - Ng, Yee, Baevski, Ott, Auli and Edunov (2019), [*Facebook FAIR's WMT19 News Translation Task
#   Submission*](https://arxiv.org/abs/1907.06616). Much the same pipeline a year earlier, with data
#   filtering and released models.
# - Barrault et al. (2020), *Findings of the 2020 Conference on Machine Translation*. How the shared
#   task was run and judged.

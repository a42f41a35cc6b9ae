# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Distillation
#
# **Can a model teach better than the data that it learnt from?**
#
# A large model translates well and slowly. We let it teach a small one, first token by token and
# then sentence by sentence, and find that the student hardly needs beam search any more. Then we do
# without the large model, and let a run be taught by its own best checkpoint. By the end you can:
#
# - implement the word-level distillation loss, and explain its temperature and its gradient;
# - implement sequence-level distillation, and say why it suits greedy search;
# - implement online distillation from checkpoints;
# - choose the baseline that a distilled model has to beat.
#
# You need chapters 6 and 8. The toy run takes about ten seconds, and the `laptop` run under an
# hour.

# %%
SCALE = "toy"  # or "laptop" or "full"; a script takes --scale

import copy
import math
from dataclasses import replace
from statistics import mean, stdev

import numpy as np
import torch
from sacrebleu import sentence_bleu
from torch import nn
from torch.testing import assert_close

from nmt_core import Translator, checkpoints
from nmt_core.course import Chapter, diagrams, note, plots, published, table
from nmt_core.course.measures import seen_and_unseen, timed
from nmt_core.data.batching import TranslationBatch, TranslationBatchIterator
from nmt_core.data.indexed_dataset import IndexedDataset
from nmt_core.data.tokenizer import EOS
from nmt_core.losses.cross_entropy import CrossEntropy, run_teacher_forcing
from nmt_core.losses.distillation import DistillationLoss, Teacher
from nmt_core.losses.divergences import Prediction, distillation_loss
from nmt_core.models.averaging import average_models
from nmt_core.models.transformer import Transformer
from nmt_core.settings.models import TransformerSettings
from nmt_core.settings.techniques import TechniqueSettings
from nmt_core.settings.training import TrainingSettings
from nmt_core.tasks.sequence_distillation import generate_teacher_targets
from nmt_core.training.hooks.odc import OnlineDistillationHook
from nmt_core.training.hooks.validation import ValidationHook
from nmt_core.training.trainer import Trainer

chapter = Chapter("09_distillation", SCALE)
corpus_name, teacher_settings = chapter.plan(
    toy=("toy", {}),
    laptop=("multi30k", {"minutes": 8}),
    full=("iwslt14-de-en", {"preset": "iwslt14"}),
    runs=10,
)
corpus = chapter.corpus(corpus_name, "de", "en")

# %% [markdown]
# ## Model size and decoding speed
#
# A model is trained once and may then translate for years, so most of its cost is decoding. There
# are two easy ways to cut that cost: use a smaller model, and replace beam search by greedy search.
# Here is what each does on Multi30k. Toy data cannot separate the methods of this chapter, so its
# comparisons of translation models run only at the `laptop` and `full` scales, and we read their
# records.


# %% tags=["hide-input"]
def evaluate_both_searches(experiment, runs):
    """Time and score each of `runs` with beam and greedy search, against the first."""
    hypotheses, speeds = {}, {}
    for label, run in runs.items():
        for suffix, beam_size in (("", 5), (", greedy", 1)):
            system = label + suffix
            hypotheses[system], speeds[system] = timed(run.translator(), sources, beam=beam_size)
    results = {label: run.record["result"] for label, run in runs.items()}
    return chapter.evaluate(
        experiment,
        hypotheses,
        corpus,
        sentences_a_second=speeds,
        parameters={label: result["parameters"] for label, result in results.items()},
        training_seconds={label: result["seconds"] for label, result in results.items()},
    )


if chapter.scale != "toy":
    student_settings = {"decoder_layers": 1, "dropout": 0.1, "batch_tokens": 1536}
    student_settings |= chapter.choose(
        toy=None,
        laptop={"steps": 3000, "width": 96, "feed_forward": 192, "encoder_layers": 3},
        full={"preset": "iwslt14", "steps": 25_000, "width": 256, "batch_tokens": 4096},
    )
    sources = [source for source, _ in corpus.test]
    baselines = {
        "Teacher": chapter.train(corpus, **teacher_settings),
        "Student alone": chapter.train(corpus, **student_settings),
    }
    chapter.show_scores(evaluate_both_searches("sizes", baselines), "parameters")
chapter.show_recorded_scores("sizes", "parameters", "sentences_a_second", "training_seconds")

# %% [markdown]
# The small model with greedy search is nearly four times as fast as the large one with beam search,
# and 3.7 BLEU worse. Is it too small to *represent* a better translation function, or has training
# only failed to *find* one in this data? If it is the second, the large model can help.
#
# **Knowledge distillation** (KD) trains one model, the **student**, to imitate the output of
# another, the **teacher**. The teacher is frozen: its parameters do not change. Afterwards we
# discard it, so the student decodes exactly as fast as before. The methods differ in which output
# is imitated.
#
# Keep the size of this gap in mind. Our recorded teacher is a weak one. It has only 1.7 times the
# student's parameters, and leads it by only 2.5 BLEU after training for over twice as long. There
# is not much to pass on.
#
# ## Soft targets and temperature
#
# A reference names one next token, and is silent about all the others. That is a **hard target**.
# Take *Das Kind hat ein großes Auto* with the reference *The child has a big car*. After *The child
# has a*, the cross-entropy treats *large* and *banana* alike, as wrong.
#
# A teacher gives every token a probability, and its distribution is a **soft target**. It can say
# that *large* would have been nearly as good, and that *banana* would not. One example then carries
# what the teacher has learnt from many. This differs from the label smoothing of chapter 8, which
# also softens the target, but gives *large* and *banana* the same amount.
#
# A well-trained teacher puts nearly all its probability on a few tokens, so its ranking of the rest
# hardly affects the loss. We can bring that out by dividing the logits by a **temperature** $\tau$.
# With the teacher's logits $z'$ and the student's $z$:
#
# $$
# q_w = \frac{\exp(z'_w / \tau)}{\sum_v \exp(z'_v / \tau)} \qquad
# p_w = \frac{\exp(z_w / \tau)}{\sum_v \exp(z_v / \tau)}
# $$
#
# At $\tau = 1$ these are the ordinary softmax. At $\tau = 2$ every probability is replaced by its
# square root and normalized again, so $(0.9, 0.09, 0.01)$ becomes $(0.70, 0.22, 0.07)$. The order
# stays, and the differences shrink. For our live checks, the teacher is the bundled German-English
# model, and the data are four pairs that we wrote.

# %%
bundled = Translator.load("de-en", device="cpu")
teacher, tokenizer = bundled.model, bundled.tokenizer
PAIRS = [
    ("Das Kind hat ein großes Auto.", "The child has a big car."),
    ("Ich habe Angst vor Hunden.", "Dogs frighten me."),
    ("Er ist sehr klug.", "He is a very clever man."),
    ("Wir müssen jetzt gehen.", "We must go right now."),
]
datasets = [  # the sources, and the targets
    IndexedDataset.from_lists([[*ids, EOS] for ids in tokenizer.encode(lines)])
    for lines in zip(*PAIRS, strict=True)
]
batch = TranslationBatch.collate(*(side.pad_batch(np.arange(len(PAIRS))) for side in datasets))


def compute_logits(model, batch):
    """Return the logits [N, V] at the N target positions, over the tokens that can be output."""
    hidden = run_teacher_forcing(model, batch)  # [N, D]
    return hidden @ model.head.weight[model.head.active_token_ids].T


with torch.no_grad():
    position = len(tokenizer.encode(["The child has a"])[0])
    next_logits = compute_logits(teacher, batch)[position]  # [V]
soft_targets = {temperature: (next_logits / temperature).softmax(0) for temperature in (1, 1.5)}

# %% tags=["hide-input"]
top_indices = next_logits.topk(7).indices
tokens = tokenizer.convert_ids_to_tokens(teacher.head.active_token_ids[top_indices].tolist())
figure, panels = plots.create_figure(2, height=2.6)
for axes, (temperature, q) in zip(panels, soft_targets.items(), strict=True):
    axes.barh([token.lstrip("▁") for token in tokens], q[top_indices])
    axes.invert_yaxis()
    axes.set(title=f"The child has a …   (τ = {temperature})", xlabel="the teacher's probability")
chapter.show(
    figure,
    "soft",
    "The teacher ranks the alternatives to the reference. A higher temperature moves probability "
    "from the best tokens to the rest. The scales differ.",
    alt="Two bar charts of the seven most probable next tokens, led by big and large.",
)

# %% [markdown]
# ## Word-level knowledge distillation
#
# **Word-level distillation** trains the student on these distributions. Both models get the same
# source and the same reference prefix, and at each target position we measure how far the student's
# prediction is from the teacher's. Despite the name, the units are subword tokens.

# %% tags=["hide-input"]
chapter.show(
    diagrams.draw_word_level_distillation(),
    "word-level",
    "The student learns from the teacher's distribution at each position, and from the label.",
    alt="One batch enters a frozen teacher and a student. A KL loss compares their distributions.",
)

# %% [markdown]
# The measure is the **KL divergence** of chapter 8, with the teacher first:
#
# $$
# \text{KL}(q \| p) = \sum_w q_w \log \frac{q_w}{p_w} = -\sum_w q_w \log p_w + \sum_w q_w \log q_w
# $$
#
# The first sum is a cross-entropy with a soft target. The second does not depend on the student, so
# some papers leave it out; it only makes the loss zero when the two models agree. The order
# matters. Each token is weighted by the *teacher's* probability, so the student pays heavily for
# neglecting any token that the teacher finds plausible. It has to cover all the alternatives.
#
# The teacher makes mistakes, so we keep some of the usual loss on the reference token $y$. With
# $\alpha$ for `teacher_share`, the loss at one position is
#
# $$
# L = (1 - \alpha) \, \text{CE} + \alpha \, \tau^2 \, \text{KL}(q \| p)
# $$
#
# CE is the cross-entropy of the reference, label-smoothed as usual and always at temperature 1. The
# library's defaults are $\alpha = 0.5$ and $\tau = 1$.


# %%
def compute_distillation_loss(student_logits, teacher_logits, temperature):
    """Return τ² KL(q ‖ p) for two sets of logits [..., V], summed over the positions."""
    log_p = (student_logits / temperature).log_softmax(-1)
    log_q = (teacher_logits / temperature).log_softmax(-1)
    return temperature**2 * (log_q.exp() * (log_q - log_p)).sum()


def compute_word_level_loss(student, teacher, batch, alpha, temperature):
    student_logits = compute_logits(student, batch)  # [N, V]
    with torch.no_grad():  # the teacher is frozen, and in evaluation mode
        teacher_logits = compute_logits(teacher, batch)  # [N, V]
    labels = student.head.token_id_to_index[batch.labels]  # [N], as indices into V
    cross_entropy = nn.functional.cross_entropy(
        student_logits, labels, reduction="sum", label_smoothing=0.1
    )
    divergence = compute_distillation_loss(student_logits, teacher_logits, temperature)
    return (1 - alpha) * cross_entropy + alpha * divergence


def build_student():
    """Return a tiny untrained Transformer with the teacher's vocabulary."""
    torch.manual_seed(chapter.seed)
    shape = {"width": 16, "feed_forward": 32, "heads": 2, "encoder_layers": 1, "decoder_layers": 1}
    student = Transformer(TransformerSettings(**shape, dropout=0.0), len(tokenizer))
    student.head.restrict_vocabulary(teacher.head.bias == 0)
    return student


student = build_student()
library_criterion = DistillationLoss(
    CrossEntropy(0.1), nll_weight=0.3, teachers=[Teacher(teacher, weight=0.7, temperature=2.0)]
)
loss = compute_word_level_loss(student, teacher, batch, alpha=0.7, temperature=2.0)
assert_close(loss, library_criterion(student, batch), rtol=1e-4, atol=0)

# %% [markdown]
# The two models have different widths and depths, and that is no obstacle: only their outputs are
# compared. But they must mean the same token by each $w$, so a student takes over its teacher's
# tokenizer. The library adds several teachers at once, and computes the logits a part of the batch
# at a time to save memory.
#
# PyTorch has this divergence as `nn.functional.kl_div`, with two traps. It takes the *student's*
# log-probabilities first, the reverse of the formula. And its default reduction also divides by the
# size of the vocabulary, so ask for the sum.
#
# ### The gradient of the distillation loss
#
# The gradient with respect to the student's logits is simple:
#
# $$
# \frac{\partial}{\partial z_w} \, \tau^2 \, \text{KL}(q \| p) = \tau \, (p_w - q_w)
# $$
#
# At $\tau = 1$, each logit is pushed down by the amount that the student overrates its token. A
# student that is uniform over three tokens, with the teacher $(0.6, 0.3, 0.1)$, gets the gradient
# $(-0.27, 0.03, 0.23)$. As $\tau$ rises, $p$ and $q$ both flatten, and their difference shrinks
# like $1 / \tau$. So the factor $\tau^2$ keeps the gradient at about the same size, and $\alpha$
# need not be tuned again for each temperature.
#
# The ordinary cross-entropy has the same gradient, with a $q$ that is 1 on the reference. A
# reference is just a teacher who is always certain. Suppose that translators really choose among
# the three tokens with the probabilities $(0.6, 0.3, 0.1)$. Then the gradients from many references
# average to the teacher's, but each one is far from it.

# %%
q = torch.tensor([0.6, 0.3, 0.1])
logits = torch.zeros(3, requires_grad=True)
loss = compute_distillation_loss(logits, q.log(), temperature=1)
assert_close(loss, nn.functional.kl_div(logits.log_softmax(0), q, reduction="sum"))
assert_close(
    loss, distillation_loss(Prediction.from_logits(logits), Prediction.from_logits(q.log()))
)
loss.backward()
assert_close(logits.grad, 1 / 3 - q)

torch.manual_seed(chapter.seed)
labels = torch.multinomial(q, 10_000, replacement=True)
hard_gradients = 1 / 3 - nn.functional.one_hot(labels, 3)  # [10000, 3], one for each reference
assert_close(hard_gradients.mean(0), logits.grad, atol=0.02, rtol=0)
print(f"gradient from the soft target: {logits.grad}")
print(f"standard deviation of a hard target's gradient: {hard_gradients.std(0)}")

# %% [markdown]
# The noise of a hard target is larger than its signal. A perfect teacher gives at once what the
# references would give on average, so the student gets more from each update. A real teacher adds
# its own errors in exchange. It also has to run a forward pass on every batch, which makes each
# update more expensive.
#
# ## Sequence-level knowledge distillation
#
# Word-level distillation matches one prediction at a time, always after a reference prefix. What we
# really want is the teacher's distribution over whole translations $y$ of the source $x$:
#
# $$
# L = -\sum_y q(y \mid x) \log p(y \mid x)
# $$
#
# That sum runs over every possible sentence, so it cannot be computed.
# **Sequence-level distillation** approximates it boldly: it gives all the probability to the
# teacher's most probable translation, the **mode** of its distribution, as far as beam search can
# find it.
#
# $$
# \hat y \approx \arg\max_y \, q(y \mid x) \qquad L \approx -\log p(\hat y \mid x)
# $$
#
# This is the ordinary cross-entropy, with $\hat y$ in place of the reference. So the method needs
# no new loss. The teacher translates the training sources once, and the student trains on the
# result as on any other corpus.

# %% tags=["hide-input"]
chapter.show(
    diagrams.draw_sequence_level_distillation(),
    "sequence-level",
    "Sequence-level distillation replaces the training targets, and changes nothing else.",
    alt="A teacher translates the sources by beam search. Then a student trains on the pairs.",
)

# %% [markdown]
# Throwing the references away may seem too much. **Sequence-level interpolation** is a compromise.
# From the teacher's $K$ best hypotheses $\mathcal{T}_K$, it takes the one that is most like the
# reference $y^*$:
#
# $$
# \tilde y = \arg\max_{y \in \mathcal{T}_K} \, \text{BLEU}(y, y^*)
# $$
#
# Such a target is one that a model can produce, and is still close to what the translator wrote. It
# is normally used to fine-tune a student that has already been trained.


# %%
def generate_sequence_targets(translator, pairs, beam_size):
    return translator.translate([source for source, _ in pairs], beam=beam_size)


def generate_interpolation_targets(translator, pairs, beam_size):
    targets = []
    for source, reference in pairs:
        (hypotheses,) = translator.nbest([source], beam_size, beam=beam_size)
        scores = [sentence_bleu(hypothesis.text, [reference]).score for hypothesis in hypotheses]
        targets.append(hypotheses[np.argmax(scores)].text)
    return targets


new_targets = {
    "sequence": generate_sequence_targets(bundled, PAIRS, beam_size=10),
    "interpolation": generate_interpolation_targets(bundled, PAIRS, beam_size=10),
}
for method, targets in new_targets.items():
    library_settings = TechniqueSettings(distil=method, teacher_beam=10)
    assert targets == generate_teacher_targets(bundled, PAIRS, library_settings)

# %% tags=["hide-input"]
table(
    [
        {"reference": reference} | {method: lines[index] for method, lines in new_targets.items()}
        for index, (_, reference) in enumerate(PAIRS)
    ],
    "Computed here: our references, and the targets with which the bundled model replaces them.",
)

# %% [markdown]
# Where we translated freely, the teacher gives the common, literal wording. Interpolation moves
# back towards our words, as far as the beam allows. It rewards overlap and not grammar, so it can
# also select a broken sentence. The library uses a beam of 5 for the first method and 35 for the
# second, and translates a large corpus in shards so that it can resume. Only the training targets
# are replaced: validation and test sets keep their references. In a toolkit with no option for it,
# you do the same by translating the training file and training on the output.
#
# ## Experiment: why greedy search becomes enough
#
# Why should a corpus with less variety make a better student? Here is a translation task small
# enough to see whole. There is one source, *sehr klug*, and its translations have two tokens.
# Translators choose among four:
#
# | translation | probability |
# |---|---|
# | *really smart* | 0.4 |
# | *very smart* | 0.3 |
# | *very clever* | 0.2 |
# | *very bright* | 0.1 |
#
# The mode is *really smart*. But greedy search chooses the first token alone, and *very* has 0.6 in
# total. It then continues with *smart*, and ends with the second-best translation. A model that has
# learnt this distribution *perfectly* needs beam search.
#
# Our model is a table of logits, for $p(y_1)$ and for $p(y_2 \mid y_1)$. We train a teacher on
# 2,000 references drawn from the distribution. Then we train two students, one on its soft targets
# and one on its best translation. Nobody gets more data than anyone else.
#
# **Predict before you read on.** Which student's greedy search finds the mode?

# %%
FIRST_TOKENS, SECOND_TOKENS = ["really", "very"], ["smart", "clever", "bright"]


class TabularDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first_logits = nn.Parameter(torch.zeros(2))
        self.second_logits = nn.Parameter(torch.zeros(2, 3))  # one row for each first token

    def forward(self):
        """Return log p(y1) + log p(y2 | y1) for every translation: [2, 3]."""
        return self.first_logits.log_softmax(0)[:, None] + self.second_logits.log_softmax(1)

    def search_greedy(self):
        first = self.first_logits.argmax().item()
        return first, self.second_logits[first].argmax().item()

    def search_exact(self):
        """Return the mode, which a beam of two would find."""
        return divmod(self().argmax().item(), 3)


def train_decoder(compute_loss):
    decoder = TabularDecoder()
    optimizer = torch.optim.Adam(decoder.parameters(), lr=0.1)
    for _ in range(200):
        optimizer.zero_grad()
        compute_loss(decoder).backward()
        optimizer.step()
    return decoder.requires_grad_(False)


torch.manual_seed(chapter.seed)
true_probs = torch.tensor([[0.4, 0.0, 0.0], [0.3, 0.2, 0.1]])
samples = torch.multinomial(true_probs.flatten(), 2000, replacement=True)
y1, y2 = samples // 3, samples % 3  # the references, [2000] each
tabular_teacher = train_decoder(lambda decoder: -decoder()[y1, y2].mean())


def compute_tabular_word_level_loss(decoder):
    """Return the KL divergence at both positions, as a mean over the reference prefixes."""
    first = compute_distillation_loss(decoder.first_logits, tabular_teacher.first_logits, 1)
    second = compute_distillation_loss(
        decoder.second_logits[y1], tabular_teacher.second_logits[y1], 1
    )
    return first + second / len(y1)


mode = tabular_teacher.search_exact()
decoders = {
    "teacher": tabular_teacher,
    "word-level student": train_decoder(compute_tabular_word_level_loss),
    "sequence-level student": train_decoder(lambda decoder: -decoder()[mode]),
}
assert tabular_teacher.search_greedy() == decoders["word-level student"].search_greedy() != mode
assert decoders["sequence-level student"].search_greedy() == mode


# %% tags=["hide-input"]
def format_translation(indices):
    return f"{FIRST_TOKENS[indices[0]]} {SECOND_TOKENS[indices[1]]}"


table(
    [
        {
            "model": label,
            "exact search": format_translation(decoder.search_exact()),
            "greedy search": format_translation(decoder.search_greedy()),
            "probability of the mode": f"{decoder().max().exp():.2f}",
        }
        for label, decoder in decoders.items()
    ],
    "Computed here.",
)

# %% [markdown]
# The word-level student is a faithful copy, and so it inherits the teacher's need for a beam. The
# sequence-level student is a *bad* model of what translators write: it gives three good
# translations almost no probability. But it has learnt the result of the teacher's search, and
# greedy search finds that at once. The work of searching has moved from test time to training time.
#
# A real student also has limited capacity. One that need not model every wording of a phrase has
# more capacity left for the wording that it will use.
#
# ## Scale up: five students
#
# Now for real text. All the students have the same shape and the same vocabulary, and the teacher
# was trained on the same pairs as they are. The word-level and sequence-level students get as many
# updates as *Student alone* did, and interpolation fine-tunes the sequence-level one briefly.
#
# Distillation takes time too, so equal updates are not a fair comparison. The baseline here,
# *Student alone, for as long*, has no teacher and twice the updates. The last student also gets
# twice the updates, on the teacher's translations. It has half the dropout as well, since those
# targets hold less noise, so it differs from the baseline in two ways.
#
# **Predict before you read on.** The teacher's translations have mistakes that the references do
# not. Can a student gain by throwing the references away?

# %% tags=["hide-input"]
if chapter.scale != "toy":
    teacher_path = baselines["Teacher"].directory
    longer_settings = student_settings | {"steps": 2 * student_settings["steps"]}
    students = {
        "Student alone, for as long": chapter.train(corpus, **longer_settings),
        "Word-level KD": chapter.train(
            corpus, teacher=teacher_path, distil="word", **student_settings
        ),
        "Sequence-level KD": chapter.train(corpus, teacher=teacher_path, **student_settings),
    }
    pair_count, steps = chapter.choose(toy=None, laptop=(2000, 60), full=(80_000, 1000))
    students["+ interpolation"] = chapter.train(
        replace(corpus, train=corpus.train[:pair_count]),
        init=students["Sequence-level KD"].directory,
        learning_rate=students["Sequence-level KD"].record["settings"]["learning_rate"] / 10,
        teacher=teacher_path,
        distil="interpolation",
        steps=steps,
        valid_every=steps,
        warmup=steps // 5,
    )
    students["Longer sequence-level KD"] = chapter.train(
        corpus,
        teacher=teacher_path,
        **longer_settings | {"dropout": student_settings["dropout"] / 2},
    )
    chapter.show_scores(evaluate_both_searches("students", students))

recorded = chapter.recorded_rows("sizes") | chapter.recorded_rows("students")
figure, axes = plots.create_figure(height=3.6)
for label in [system for system in recorded if not system.endswith(", greedy")]:
    rows = recorded[label], recorded[f"{label}, greedy"]
    speeds, scores = ([row[key] for row in rows] for key in ("sentences_a_second", "bleu"))
    (line,) = axes.plot(speeds, scores, "-", linewidth=1)
    axes.plot(speeds[0], scores[0], "o", color=line.get_color(), label=label)
    axes.plot(speeds[1], scores[1], "o", color=line.get_color(), markerfacecolor="white")
axes.set(xlabel="sentences per second", ylabel="test BLEU", xlim=0)
figure.legend(loc="outside right center")
chapter.show(
    figure,
    "frontier",
    "Recorded. A full dot is beam search, and an empty one greedy search. The two students that "
    "trained only on the teacher's best translations lose least between them.",
    alt="BLEU against speed for seven models, each a line that falls from beam to greedy search.",
)
chapter.show_recorded_scores("students", "sentences_a_second", "training_seconds")

# %% [markdown]
# At equal updates, both kinds of distillation are ahead of the 40.4 of *Student alone*, by under a
# point. Every student is one seed, and seeds alone can make a difference of that size. But the
# student that was simply left to train for longer is as good as any with beam search, and only 1.1
# BLEU behind the teacher. The times are only roughly equal: it took 403 seconds, against 321 for
# the word-level student, and 287 and 492 for the two sequence-level ones. None of these includes
# the 479 seconds of the teacher's own training. Interpolation brought nothing that we can measure.
#
# What sequence-level distillation does buy is the right-hand end of its line. Greedy search costs
# the models that were trained on references a point or more, and the longer sequence-level student
# less than half a point. With greedy search it is level with its teacher's greedy search, and four
# times as fast as its teacher's beam search.
#
# Kim and Rush (2016) report the same pattern, more strongly, for LSTMs on WMT14 English-German.
# Their student alone scores 14.7 with greedy search and 17.6 with a beam. After sequence-level
# distillation it scores 18.9 and 19.0, against the teacher's 17.7 and 19.5. Their teacher has twice
# the student's width and twice its depth, and news is harder than our captions. Our run cannot say
# what a much stronger teacher would give.
#
# ### Look inside: the probability of the mode
#
# If the two-token task has the right explanation, a real sequence-level student should put far more
# probability on one translation, and its two searches should agree more often. We measure the mean
# probability that each model gives its own greedy translation, and the fraction of test sentences
# for which beam search returns the same text.

# %% tags=["hide-input"]
if chapter.scale != "toy":
    rows = {}
    for label, run in (baselines | students).items():
        translator = run.translator()
        greedy, beam = (translator.translate(sources, beam=beam_size) for beam_size in (1, 5))
        log_probs = [likelihood.log_prob for likelihood in translator.score(sources, greedy)]
        columns = {
            "greedy_probability": np.mean(np.exp(log_probs)),
            "same_as_beam": np.mean(np.equal(greedy, beam)),
        }
        rows[label] = chapter.record(label, corpus, "test", experiment="peaks", **columns)
    chapter.show_scores(rows, *columns)
chapter.show_recorded_scores("peaks", "greedy_probability", "same_as_beam")

# %% [markdown]
# The sequence-level student gives its own translation about five times the probability that the
# student alone does, and its two searches agree on three sentences in four instead of one in two.
# The word-level student is only as certain as its teacher, which is what we asked of it.
# Interpolation brings some of the references' variety back, and the distribution flattens again.
# The models of [chapter 19](19_non_autoregressive.py), which generate all their tokens at once,
# depend on the reduced variety of a teacher's translations.
#
# ## Online distillation from checkpoints
#
# All of this needs a better model to exist first. On a small corpus there may be none, since a
# larger model would mostly overfit. But every run leaves a trail of checkpoints, and Wei et al.
# (2019) compare ways of using those. Three apply after training:
#
# - **Last-k smoothing** (LKS) averages the parameters of the last $k$ checkpoints, as in chapter 8.
# - **Best-k smoothing** (BKS) averages the $k$ with the best validation scores instead.
# - The **best-k ensemble** (BKE) keeps those $k$ apart and averages their probabilities, which
#   takes $k$ times the work to decode.
#
# Their own proposal changes the training itself. When validation BLEU falls below its best, the
# model has lost something that its best checkpoint still knows. So that checkpoint becomes the
# teacher, until the model catches up. This is **online distillation from checkpoints** (ODC). It is
# a form of **self-distillation**, in which teacher and student have the same architecture. With $q$
# from the best checkpoint so far:
#
# $$
# L = \begin{cases}
# \text{CE} + \text{KL}(q \| p) & \text{if the last validation was below the best} \\
# \text{CE} & \text{otherwise}
# \end{cases}
# $$

# %% tags=["hide-input"]
chapter.show(
    diagrams.draw_odc(),
    "odc-diagram",
    "A new best score replaces the teacher and turns it off. A lower score turns it on.",
    alt="Six validations. At each best score the student is copied; after the others it is taught.",
)

# %% [markdown]
# Take another run, with the scores 10, 12, 11, 11.5, 12, 9. The first two are new bests, and
# training is ordinary. After 11, checkpoint 2 starts to teach. The 11.5 is an improvement but still
# below 12, so it goes on teaching. The second 12 ties with the best, which counts: checkpoint 5
# replaces it, and distillation stops. After the 9, checkpoint 5 teaches. The student's parameters
# are never rolled back.
#
# Our version validates after every update, and takes its scores from that list, so that we know
# what should happen. The library's trainer gets the same scores, and must arrive at the same fifth
# checkpoint, which comes after two updates with a teacher.

# %%
SCORES = [10, 12, 11, 11.5, 12, 9]


def train_with_odc(model, batch, validation_scores, lr):
    """Return the last teacher, and whether it was active after each validation."""
    optimizer = torch.optim.SGD(model.parameters(), lr)
    best_model, best_score, is_distilling, history = None, -math.inf, False, []
    for score in validation_scores:
        loss = CrossEntropy(0.1)(model, batch)
        if is_distilling:
            teacher_logits = compute_logits(best_model, batch)
            loss = loss + compute_distillation_loss(compute_logits(model, batch), teacher_logits, 1)
        optimizer.zero_grad()
        (loss / batch.tokens).backward()
        optimizer.step()

        is_distilling = score < best_score
        if not is_distilling:  # without a copy, the teacher would change with the student
            best_model, best_score = copy.deepcopy(model).eval().requires_grad_(False), score
        history.append(is_distilling)
    return best_model, history


student = build_student()
best_model, history = train_with_odc(student, batch, SCORES, lr=0.5)
assert history == [False, False, True, True, False, True]

library_student, odc_teacher = build_student(), Teacher(build_student(), weight=1.0)
score_iterator = iter(SCORES)
plain_sgd = {
    "optimiser": "sgd",
    "schedule": "constant",
    "warmup": 0,
    "weight_decay": 0.0,
    "clip": 0,
}
trainer = Trainer(
    library_student,
    DistillationLoss(CrossEntropy(0.1), teachers=[odc_teacher]),
    TranslationBatchIterator(*datasets, 256, 256, chapter.seed),
    TrainingSettings(steps=6, valid_every=1, learning_rate=0.5, **plain_sgd),
    {
        "validation": ValidationHook(lambda: {"bleu": next(score_iterator)}, "bleu"),
        "odc": OnlineDistillationHook(
            odc_teacher, library_student.state_dict, patience=1, warmup_epochs=0
        ),
    },
)
trainer.train()  # ends by restoring the best checkpoint, the fifth
assert_close(best_model.state_dict(), library_student.state_dict(), atol=1e-4, rtol=0)
assert_close(best_model.state_dict(), odc_teacher.model.state_dict(), atol=1e-4, rtol=0)

# %% [markdown]
# The library can wait for several low scores before it starts (`odc_patience`), and ignores those
# of the first epoch (`odc_warmup`).
#
# A single checkpoint is a noisy teacher. In **ODC-EMA**, what we copy at a new best is not the
# parameters $\theta$ but their exponential moving average $\theta'$, which chapter 8 built:
#
# $$
# \theta' \leftarrow d \, \theta' + (1 - d) \, \theta
# $$
#
# With the decay $d$, `ema_decay`, that is a mean over roughly the last $1 / (1 - d)$ updates. It
# has less noise than $\theta$, and is usually the better model, so the student gets a teacher that
# is a little better than it has ever been itself. The scores that turn the teacher on and off are
# still those of $\theta$.
#
# ## Scale up: ODC against checkpoint averaging
#
# ODC does nothing for a run whose score keeps rising. So the recorded run takes a corpus small
# enough to overfit, 3,000 pairs of Multi30k, and the inverse square root schedule, which never
# decays to zero. Each run validates twenty times, and ends with its best checkpoint. $k$ is 5.
#
# **Predict before you read on.** ODC pulls the model towards where it has already been. How can
# that take it further?


# %% tags=["hide-input"]
def build_checkpoint_systems(prefix, run):
    """Return the three combinations of the checkpoints of `run`, by `prefix` and method."""
    last, best = checkpoints(run.directory, last=5), checkpoints(run.directory, best=5)
    return {
        f"{prefix}LKS": Translator.from_bundle(average_models(last)),
        f"{prefix}BKS": Translator.from_bundle(average_models(best)),
        f"{prefix}BKE": Translator.load(best),
    }


def get_odc_fractions(runs):
    return {label: run.record["result"]["odc_share"] for label, run in runs.items()}


if chapter.scale != "toy":
    pair_count, budget = chapter.choose(
        toy=None,
        laptop=(3000, {"encoder_layers": 2, "decoder_layers": 1, "steps": 1500, "width": 96}),
        full=(None, {"preset": "iwslt14", "steps": 50_000}),
    )
    small_corpus = replace(corpus, train=corpus.train[:pair_count])
    odc_settings = budget | {"schedule": "inverse-sqrt", "warmup": budget["steps"] // 15}
    odc_settings |= {"keep": 5, "dropout": 0.1, "weight_decay": 0.01}
    runs = {
        label: chapter.train(small_corpus, odc=odc, **odc_settings)
        for label, odc in {"Baseline": "off", "ODC": "plain", "ODC-EMA": "ema"}.items()
    }
    for label, run in runs.items():
        chapter.record_curve(label, run)

    runs["Default recipe"] = chapter.train(small_corpus, **budget)
    systems = {"Baseline": runs["Baseline"], **build_checkpoint_systems("", runs["Baseline"])}
    systems |= {"ODC": runs["ODC"], **build_checkpoint_systems("ODC + ", runs["ODC"])} | runs
    fractions = get_odc_fractions(runs)
    fractions |= {label: fractions["ODC"] for label in systems if label.startswith("ODC + ")}
    losses = seen_and_unseen(runs, small_corpus)
    rows = chapter.evaluate("odc", systems, small_corpus, distilled=fractions, **losses)
    chapter.show_scores(rows, "distilled")

    for seed in (1, 2, 3):
        runs = {
            label: chapter.train(small_corpus, odc=odc, seed=seed, **odc_settings)
            for label, odc in {"Baseline": "off", "ODC-EMA": "ema"}.items()
        }
        chapter.evaluate(f"seed {seed}", runs, small_corpus, distilled=get_odc_fractions(runs))

curves = chapter.recorded()["curves"]
figure, panels = plots.create_figure(2, height=2.8)
for axes, label in zip(panels, ("ODC", "ODC-EMA"), strict=True):
    steps = [entry["step"] for entry in curves[label]]
    for system, color in (("Baseline", plots.GREY), (label, plots.BLUE)):
        scores = [entry["valid"]["bleu"] for entry in curves[system]]
        axes.plot(steps, scores, color=color, label=system)
    for entry, next_step in zip(curves[label], steps[1:], strict=False):
        if entry["distilling"]:
            axes.axvspan(entry["step"], next_step, color=plots.ORANGE, alpha=0.25, linewidth=0)
    axes.set(xlabel="updates", ylabel="validation BLEU", xlim=0, ylim=(16, 22))
    axes.legend(loc="lower right")
chapter.show(
    figure,
    "odc",
    "Recorded. Shading marks an active teacher. ODC is mostly a little above the baseline.",
    alt="Two panels of validation BLEU, level at about 20, with shaded intervals after each dip.",
)

# %% [markdown]
# The two curves of a panel are one run until the first fall. After that the ODC runs are mostly a
# little above the baseline. The teacher does not pull the *parameters* back. It pulls the
# *predictions* towards soft targets, and our reading is that these act as a regularizer. Like label
# smoothing they hold off memorizing, but they know what else would have been right. The losses in
# the next table agree: with ODC the training loss is higher, and the validation loss lower.
#
# The crosses in the next figure are the gains that the paper reports on NIST Chinese-English, which
# is another task with a far larger corpus. We took them from a talk by one of its authors. The
# column `distilled` is the fraction of updates in which the teacher was active.

# %% tags=["hide-input"]
figure, axes = plots.create_figure(height=3.3)
rows = chapter.recorded_rows("odc")
plots.plot_bleu_deltas(axes, rows)
labels = list(rows)[1:]  # the first row is the baseline
positions = [labels.index(label) for label in published.ODC_GAINS]
axes.plot(list(published.ODC_GAINS.values()), positions, "x", color=plots.RED)
axes.set(xlabel="test BLEU above the baseline")
chapter.show(
    figure,
    "gains",
    "Recorded gains with their 95% confidence intervals, and published ones (×). The library's "
    "default recipe, with no teacher, gains most.",
    alt="Gains of 0.4 to 1.5 BLEU for averaging and ODC, and of 2.8 for the default recipe.",
)
chapter.show_recorded_scores("odc", "distilled", "train_loss", "valid_loss", "seconds")

# %% [markdown]
# Every row is above the baseline. Averaging and ODC are each worth around half a point, and the two
# kinds of gain roughly add up, as they do in the paper. Our gains from ODC are about half of the
# published ones, and the confidence interval of plain ODC includes zero.
#
# The last row is not in the paper. It is the library's default for this budget, which decays the
# learning rate to zero and has more dropout and weight decay. It takes the least time, and beats
# all the others. Probably the decay removes the noise that averaging would average out, and dropout
# holds off the overfitting that ODC would correct, but we did not test these changes separately.
# The default recipe uses neither averaging nor ODC, and we did not try ODC on top of it.
#
# Those intervals allow for the choice of test sentences, but not for the seed. So the recorded run
# repeats the main comparison with two more.

# %% tags=["hide-input"]
T_CRITICAL = 4.303  # Student's t at 95%, with two degrees of freedom
rows_by_seed = {seed: chapter.recorded_rows(f"seed {seed}") for seed in (1, 2, 3)}
gains = {seed: rows["ODC-EMA"]["bleu_gap"]["difference"] for seed, rows in rows_by_seed.items()}
table(
    [
        {"seed": seed}
        | {label: f"{row['bleu']:.2f}" for label, row in rows.items()}
        | {
            "gain": f"{gains[seed]:+.2f}",
            "updates distilled": f"{rows['ODC-EMA']['distilled']:.0%}",
        }
        for seed, rows in rows_by_seed.items()
    ]
)
margin = T_CRITICAL * stdev(gains.values()) / math.sqrt(len(gains))
note(
    f"Recorded test BLEU. The mean gain is {mean(gains.values()):+.2f} ± {margin:.2f} (95%, by "
    f"Student's t over three seeds). The paper reports {published.ODC_GAINS['ODC-EMA']:+.2f}."
)

# %% [markdown]
# ODC-EMA is ahead with each seed, but the seed of the previous table happened to be its best. The
# confidence interval of the mean includes zero, so three seeds are too few to show any gain at all.
# We have not reproduced the published effect.
#
# ```bash
# python chapters/09_distillation.py --scale laptop
# python chapters/09_distillation.py --scale full --dry-run
# nmt train --data multi30k --teacher my-model --width 96 --minutes 5 --out my-student
# nmt train --data multi30k --odc ema --schedule inverse-sqrt --minutes 15 --out my-odc
# ```
#
# The second line prints the plan and the cost for a GPU, which we have not run. The third uses
# sequence-level distillation, and `--distil word` selects the word-level loss.
#
# ## Limits
#
# Our teacher is barely stronger than a well-trained student, and image captions are short and
# plain. Every student is one seed, and $\alpha$ and $\tau$ were not tuned. So these runs show how
# distillation changes a model's distribution, and say little about how much BLEU it can gain.
#
# A student inherits its teacher's mistakes and biases. After sequence-level distillation it also
# loses every word that the teacher never generates, and its probabilities no longer describe what
# people write, which matters if you sample from it or score with it. ODC makes its decisions from a
# small, noisy validation set, so many of the dips that start it mean nothing.
#
# ## Summary
#
# - Knowledge distillation trains a student on a frozen teacher's output.
# - The word-level loss is a KL divergence from soft targets. Its gradient is $p - q$, without the
#   noise of a single reference.
# - Sequence-level distillation trains on the teacher's translations. It concentrates the student's
#   probability on one output, so greedy search loses little.
# - ODC makes a run's best checkpoint its teacher whenever validation falls. Our gain from it is
#   small and uncertain.
# - Compare at equal time, and with the best plain recipe that you have.
#
# ## Exercises
#
# 1. **Pencil.** With the scores 10, 12, 11, 11.5, 12, 9 and an `odc_patience` of 2, when is the
#    teacher active? With $d = 0.9999$, how much of the moving average is still the untrained model
#    after 2,000 updates?
# 2. **Temperature.** Measure the norm of the gradient of $\text{KL}(q \| p)$ at several
#    temperatures, with and without the factor $\tau^2$. What does the gradient become as $\tau$
#    grows?
# 3. **No references at all.** Give a student only 150 real pairs. Then add a teacher's translations
#    of sources for which nobody wrote a reference. Where does the gain come from?
# 4. **Open.** The student never sees its own mistakes, since it is always given a prefix that
#    someone else wrote. How would you let the teacher correct what the student itself generates?
#
# Worked answers are in the [solutions](solutions/09_distillation.py).
#
# ## Reading
#
# - Hinton, Vinyals and Dean (2015), [*Distilling the Knowledge in a Neural
#   Network*](https://arxiv.org/abs/1503.02531). Soft targets and the temperature.
# - Kim and Rush (2016), [*Sequence-Level Knowledge
#   Distillation*](https://arxiv.org/abs/1606.07947). Word-level and sequence-level distillation,
#   and interpolation, for translation.
# - Wei, Huang, Wang, Dai and Chen (2019), [*Online Distilling from Checkpoints for Neural Machine
#   Translation*](https://www.aclweb.org/anthology/N19-1192/). ODC, and the three ways of combining
#   checkpoints.
# - Zhou, Neubig and Gu (2020), [*Understanding Knowledge Distillation in Non-autoregressive Machine
#   Translation*](https://arxiv.org/abs/1911.02727). Measures how much simpler a distilled corpus
#   is.

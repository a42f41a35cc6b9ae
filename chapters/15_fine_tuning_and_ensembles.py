# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Fine-tuning and ensembles
#
# **You have a trained model, and a test next week. What can you still do?**
#
# Two things, and both are common in winning systems. You can train a little more on text that is
# like the test, which costs some of what the model knew. And you can train the model again with
# other seeds, and decode with all the copies at once. By the end you will be able to:
#
# - adapt a model to a new domain, and measure and limit what it forgets;
# - build an ensemble's decoding step, and prove that its loss is never above its members' average;
# - say why predictions can be averaged across runs, and parameters cannot;
# - score a sentence with a right-to-left model, and explain why that model cannot join an ensemble.
#
# You need chapters 6 and 8. The toy run takes under a minute, and the `laptop` run a little over
# twenty.

# %%
SCALE = "toy"  # or "laptop" or "full"; a script takes --scale

import copy
import math
from dataclasses import replace
from itertools import combinations

import numpy as np
import torch
from sacrebleu import corpus_bleu
from torch import nn

from nmt_core import Translator
from nmt_core.course import Chapter, diagrams, note, plots, table, tasks
from nmt_core.course.measures import timed
from nmt_core.data.tokenizer import BOS, EOS
from nmt_core.inference.ensemble import Ensemble

chapter = Chapter("15_fine_tuning_and_ensembles", SCALE)
corpus_name, settings = chapter.plan(
    toy=("toy", {"steps": 200, "width": 48, "valid_every": 200, "dropout": 0.0}),
    laptop=("multi30k", {"steps": 1200, "width": 64, "valid_every": 600}),
    full=("iwslt14-de-en", {"preset": "iwslt14", "steps": 25_000}),
    runs=14,
)
is_toy = chapter.scale == "toy"
tokenizer_settings = {"subword_type": "bpe"} if is_toy else {}
build_task, in_domain_size, fine_tuning_steps = chapter.choose(
    toy=(tasks.toy_task, 200, 60),
    laptop=(tasks.german_task, 1000, 120),
    full=(tasks.ted_task, 5000, 500),
)

# %% [markdown]
# ## Domain shift and domain adaptation
#
# A **domain** is a kind of text: its topics, its vocabulary and its style. Parliamentary debates,
# patents and film subtitles are three domains. Training minimises the loss on the distribution that
# the training data came from, and promises nothing about any other. When the test data comes from
# another, we speak of **domain shift**. It has three typical symptoms. Words occur that the model
# has never seen. Familiar words have other meanings, as *table* does in a kitchen and in a report.
# And sentences have another length or structure.
#
# The usual situation is to have many *general-domain* pairs, and a few **in-domain** pairs from the
# kind of text that we care about. Making the best use of both is **domain adaptation**. In the toy
# corpus, the two are sentences about the home and about the office. In the recorded run they are
# Tatoeba's short remarks and 1,000 of Multi30k's image captions. We train a *base model* on the
# general domain, and give it a sentence of each kind.

# %%
task = chapter.task(build_task)
general = task.general
in_domain = replace(task.domain, train=task.domain.train[:in_domain_size])
base_run = chapter.train(general, **settings, **tokenizer_settings)

# %% tags=["hide-input"]
EXAMPLE_PAIRS = {
    "de": [
        ("Die alte Frau kauft ein rotes Auto.", "The old woman buys a red car."),
        ("Der Chef prüft den neuen Vertrag.", "The boss checks the new contract."),
    ],
    "en": [
        ("Where is my book?", "Wo ist mein Buch?"),
        ("A man in a striped shirt is climbing.", "Ein Mann in einem gestreiften Hemd klettert."),
    ],
}[general.src_lang]
base_translator = base_run.translator()
table(
    [
        {"source": source, "reference": reference, "base model": base_translator(source)}
        for source, reference in EXAMPLE_PAIRS
    ],
    "Computed here, on sentences that we wrote.",
)

# %% [markdown]
# The first sentence is the model's kind of text, and the second is not. Notice how it fails. It
# does not leave a gap or stop: it generates words from its own domain, in a sentence that has
# little to do with the source. A reader who does not know the source language may not see that
# anything is wrong.
#
# We could train a new model on the in-domain pairs, but they are too few to learn a language from.
# And the base model already has most of the language: the articles, the word order, the common
# words. Only a little needs to change.
#
# ## Fine-tuning
#
# **Fine-tuning** continues training from the base model's parameters $\theta_0$, on the in-domain
# pairs $\mathcal{D}_\text{in}$ alone. The loss is the cross-entropy that we have always used, for a
# source $x$ and a target $y$:
#
# $$
# \mathcal{L}_\text{in}(\theta) = -\sum_{(x, y) \in \mathcal{D}_\text{in}} \log p_\theta(y \mid x),
# \qquad \text{starting from } \theta = \theta_0
# $$
#
# It is also called continued training, and it is the simplest form of transfer learning. In the
# library it is one setting, `init`. Three things deserve attention.
#
# *The tokenizer must stay the same.* Row 417 of the embedding matrix means whatever token 417 was
# in the first run. A new tokenizer would give that id to another subword, and every embedding would
# be wrong. So new words are spelt with the old subwords, often many of them.
#
# *The optimizer starts afresh.* Only the parameters are loaded. The momentum and the learning-rate
# schedule are new, so there is a short warm-up again. That is the difference between fine-tuning a
# model and resuming a run.
#
# *The learning rate is usually lower*, and the run is short. The next section explains why.
#
# In PyTorch, all this is `load_state_dict` followed by a new optimizer. In transformers it is
# `from_pretrained` followed by training, and in fairseq the flag is `--finetune-from-model`.
#
# ### Catastrophic forgetting
#
# Nothing in $\mathcal{L}_\text{in}$ mentions the general domain, so nothing protects it. Consider
# the word *king*, which never occurs in the office. At every position of every in-domain sentence
# it is a wrong answer, so every update lowers its logit, and none raises it. The layers below also
# drift to suit the new data, and the old words' embeddings no longer fit them. A network that
# learns a new task can lose the old one almost entirely, and quickly. This is **catastrophic
# forgetting**.
#
# The only thing that preserves the old behaviour is that $\theta$ stays near $\theta_0$. Update $i$
# adds $-\eta_i u_i$ to the parameters, where $\eta_i$ is the learning rate and $u_i$ the
# optimizer's direction. Adam and Muon normalise that direction, so its norm has a bound $c$ that
# hardly depends on the size of the gradient. After $n$ updates at a peak learning rate $\eta$, the
# triangle inequality gives
#
# $$
# \|\theta_n - \theta_0\| \le \sum_{i=1}^{n} \eta_i \|u_i\| \le n\,\eta\,c
# $$
#
# So the product of `steps` and `learning_rate` limits how far the model can move. If it is too
# small the model learns nothing, and if it is too large the model forgets. A low learning rate and
# early stopping are both ways to keep it small.
#
# ### Mixed fine-tuning
#
# The other remedy is to put the general domain back into the loss. **Mixed fine-tuning** (Chu et
# al. 2017) continues training on the in-domain pairs together with general-domain ones. In
# continual learning the same idea is called replay. We use a subset $\mathcal{S}$ of the general
# pairs, about as large as $\mathcal{D}_\text{in}$:
#
# $$
# \mathcal{L}_\text{mixed}(\theta) = \mathcal{L}_\text{in}(\theta)
# - \sum_{(x, y) \in \mathcal{S}} \log p_\theta(y \mid x)
# $$
#
# Now some updates raise the logit of *king* again. The price is that only about half of each batch
# is in-domain, and that you must still have the old data. With a downloaded model, you often do
# not.
#
# ## Experiment: the learning rate of fine-tuning
#
# We fine-tune at three learning rates, given as multiples of the base model's. A fourth run has the
# highest rate and the mixed data. The setting `general` makes the library translate held-out
# general-domain pairs before and after, so each run has two scores.
#
# **Predict before you read on.** Sketch in-domain BLEU against general-domain BLEU as the learning
# rate grows. Where will the mixed run lie?

# %%
base_lr = base_run.record["settings"]["learning_rate"]
fine_tuning_settings = {
    "init": base_run.directory,
    "steps": fine_tuning_steps,
    "valid_every": fine_tuning_steps,
    "warmup": fine_tuning_steps // 20,
    "general": general.valid,
}
fine_tuned_runs = {}
for lr_scale in (0.03, 0.2, 1):
    fine_tuned_runs[f"Rate x {lr_scale}"] = chapter.train(
        in_domain, learning_rate=lr_scale * base_lr, **fine_tuning_settings
    )

general_subset = general.train[:: len(general.train) // in_domain_size]
mixed_corpus = replace(in_domain, train=in_domain.train + general_subset)
fine_tuned_runs["Rate x 1, mixed"] = chapter.train(
    mixed_corpus, learning_rate=base_lr, **fine_tuning_settings
)

# %% tags=["hide-input"]
general_bleu = {
    label: run.record["result"]["general"]["after"] for label, run in fine_tuned_runs.items()
}
general_bleu["General model"] = fine_tuned_runs["Rate x 1"].record["result"]["general"]["before"]
systems = {"General model": base_run, **fine_tuned_runs}
rows = chapter.evaluate("leash", systems, in_domain, general_bleu=general_bleu)
chapter.show_scores(rows, "general_bleu")
assert rows["Rate x 1"]["bleu"] > rows["General model"]["bleu"]
assert general_bleu["Rate x 1"] < min(
    general_bleu["General model"], general_bleu["Rate x 1, mixed"]
)

figure, panels = plots.create_figure(2, height=3.2)
rows_by_title = {"computed here": rows, "recorded": chapter.recorded_rows("leash")}
for axes, (title, panel_rows) in zip(panels, rows_by_title.items(), strict=True):
    points = [(row["general_bleu"], row["bleu"]) for row in panel_rows.values()]
    axes.plot(*zip(*points[:4], strict=True), color=plots.GREY, linewidth=1)
    for label, point, marker in zip(panel_rows, points, "sooo*", strict=True):
        axes.plot(*point, marker, markersize=8, label=label)
    axes.set(xlabel="general-domain BLEU", ylabel="in-domain BLEU", title=title)
figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
chapter.show(
    figure,
    "trade_off",
    "Fine-tuning trades one domain for the other. Mixing makes a high learning rate safer.",
    alt="Two plots of in-domain against general-domain BLEU. As the learning rate grows, the "
    "points move up and to the left. The mixed run lies to the right of the unmixed one.",
)
chapter.show_recorded_scores("leash", "general_bleu", "seconds")

# %% [markdown]
# Follow the grey line from the base model, which the tables call the general model. It goes up, as
# the model learns the domain, and left, as it forgets. The mixed run lies far to the right of the
# unmixed run with the same learning rate. On the toy data it can be higher too, since the general
# pairs keep exercising the grammar that both domains share. (The library chooses dropout from the
# number of epochs, so the mixed run also has a little less of it.)
#
# In the recorded run, ten seconds on a thousand pairs nearly double the in-domain score. They can
# also destroy the rest. At the full learning rate, the model can no longer translate the text that
# it was first trained on, and is no better in the domain than with a fifth of that rate. Mixing
# keeps most of the in-domain gain at the same high rate, and half of the general-domain score. But
# its point lies on the grey line, so here a lower learning rate does about as well. No point is
# best on both axes, so the choice depends on what your users will send. If you measure only the
# in-domain score, you will not know that you made one.
#
# ### Look inside: distance from the base model
#
# Does the bound describe what happened? We measure how far each run moved, relative to the norm of
# $\theta_0$.


# %%
def flatten_parameters(run):
    """Return all parameters of the run's model as one vector."""
    return nn.utils.parameters_to_vector(run.translator().model.parameters()).detach()


base_parameters = flatten_parameters(base_run)
distances = {
    label: float((flatten_parameters(run) - base_parameters).norm() / base_parameters.norm())
    for label, run in fine_tuned_runs.items()
}
assert distances["Rate x 0.03"] < distances["Rate x 0.2"] < distances["Rate x 1"]

# %% tags=["hide-input"]
table(
    [
        {
            "run": label,
            "relative distance": f"{distances[label]:.3f}",
            "general-domain source": run.translator()(EXAMPLE_PAIRS[0][0]),
            "in-domain source": run.translator()(EXAMPLE_PAIRS[1][0]),
        }
        for label, run in fine_tuned_runs.items()
    ],
    "Computed here, with the translations of our two example sentences.",
)

# %% [markdown]
# The distance grows with the learning rate, and at the highest rate the general-domain sentence is
# the one that comes out in the wrong domain's words. But the mixed run has moved about as far, and
# has forgotten much less. Staying close is sufficient to keep the old behaviour, and it is not
# necessary: there are distant parameters that suit both domains, and training finds them only if
# the loss asks for both.
#
# ## Ensembles
#
# Now for the second technique. The seed decides a model's initial parameters and the order of its
# batches. Train twice with different seeds and you get two models that are about equally good, and
# that make different errors. Where the data is clear they agree. Where it is not, each has settled
# on its own arbitrary answer, and is often confident of it.
#
# An **ensemble** combines the predictions of several models, its *members*. In translation we
# cannot just let them vote on whole sentences, since they seldom generate the same one. So we
# combine them inside the search. At each step, all $M$ members are given the same prefix $y_{<t}$,
# and the search uses the mean of their distributions over the next token:
#
# $$
# p(y_t \mid y_{<t}, x) = \frac{1}{M} \sum_{m=1}^{M} p_m(y_t \mid y_{<t}, x)
# $$

# %% tags=["hide-input"]
chapter.show(
    diagrams.draw_ensemble(),
    "ensemble",
    "An ensemble runs one search. Each step costs one decoder pass for each member.",
    alt="The last tokens go to three models. Their three distributions over the vocabulary are "
    "averaged, and a beam search step selects the next tokens from the mean.",
)

# %% [markdown]
# ### Why an ensemble helps: Jensen's inequality
#
# Say that two models give the correct token the probabilities 0.9 and 0.1. Their losses are
# $-\log 0.9 = 0.11$ and $-\log 0.1 = 2.30$, which is 1.20 on average. Their mean probability is
# 0.5, which costs only 0.69. Cross-entropy punishes a confident error very hard, and an ensemble
# makes one only if all its members do.
#
# This always holds. The logarithm is concave, so by **Jensen's inequality** the log of a mean is at
# least the mean of the logs. Writing $p_m$ for the probability that member $m$ gives the correct
# token,
#
# $$
# \underbrace{-\log \frac{1}{M} \sum_m p_m}_{\text{ensemble's loss}}
# \;=\; \underbrace{-\frac{1}{M} \sum_m \log p_m}_{\text{members' mean loss}}
# \;-\; \underbrace{\log \frac{\frac{1}{M} \sum_m p_m}{\left(\prod_m p_m\right)^{1/M}}}_{\ge\, 0}
# $$
#
# The last term compares the arithmetic mean with the geometric mean. It is zero when the members
# agree, and grows as they disagree. In the example it is $\log(0.5 / 0.3) = 0.51$. So an ensemble
# gains exactly as much as its members differ. Krogh and Vedelsby (1995) give the same decomposition
# for squared error.
#
# Read the guarantee carefully. It compares the ensemble with its *average* member, and not with its
# best. And it is about cross-entropy on the reference's prefixes, and not about BLEU. Both cautions
# will matter in the recorded run.
#
# ### Build it: an ensemble's decoding step
#
# Models return log-probabilities $\ell_m = \log p_m$, and the search adds up log-probabilities.
# Exponentiating could underflow, so we compute the mean with `torch.logsumexp`, which first
# subtracts the largest term:
#
# $$
# \log p = \log \sum_{m=1}^{M} \exp \ell_m \;-\; \log M
# $$
#
# Chapter 6's search uses a model through three methods. `start` encodes the source, `step` consumes
# one token for each of K hypotheses, and `reorder` keeps the hypotheses that survive. An object
# that has those three is a model, as far as the search can tell. Its state is simply the list of
# its members' states, each with its own KV cache.


# %%
class MeanEnsemble(nn.Module):
    """Decodes with the mean of the probabilities of M `members`."""

    def __init__(self, members):
        super().__init__()
        self.members = nn.ModuleList(members)

    def start(self, source):  # source: [B, S]
        return [member.start(source) for member in self.members]

    def step(self, states, tokens):  # tokens: [B, K]
        member_log_probs, new_states = [], []
        for member, state in zip(self.members, states, strict=True):
            log_probs, new_state = member.step(state, tokens)  # [B, K, V]
            member_log_probs.append(log_probs)
            new_states.append(new_state)
        stacked = torch.stack(member_log_probs)  # [M, B, K, V]
        return stacked.logsumexp(dim=0) - math.log(len(self.members)), new_states

    def reorder(self, states, batch_indices, beam_indices):
        return [
            member.reorder(state, batch_indices, beam_indices)
            for member, state in zip(self.members, states, strict=True)
        ]


# %% [markdown]
# Our members are the base model and a second run that differs only in its seed. The members'
# architectures could differ too. Their vocabularies cannot, since index $v$ must mean the same
# token in every distribution that we add.
#
# To test all three methods, we run a few steps of a simplified search, which keeps three
# hypotheses, with our class and with the library's. The log-probabilities must agree at every step.

# %%
second_run = chapter.train(general, seed=chapter.seed + 100, **settings, **tokenizer_settings)
members = [Translator.load(run.directory, device="cpu").model for run in (base_run, second_run)]
tokenizer = base_translator.tokenizer
assert tokenizer.digest == second_run.translator().tokenizer.digest


@torch.no_grad()
def trace_beam_search(decoder, source_ids, step_count=4, beam_size=3):
    """Return the log-probabilities [1, K, V] of each step of a beam search that ignores EOS."""
    state = decoder.start(torch.tensor([[*source_ids, EOS]]))
    tokens, scores = torch.tensor([[BOS]]), torch.zeros(1, 1)  # [1, K], with K = 1 at first
    trace = []
    for _ in range(step_count):
        log_probs, state = decoder.step(state, tokens)
        trace.append(log_probs)
        vocab_size = log_probs.size(-1)
        scores, flat_indices = (scores[..., None] + log_probs).flatten(1).topk(beam_size)
        tokens = flat_indices % vocab_size
        state = decoder.reorder(state, torch.tensor([0]), flat_indices // vocab_size)
    return trace


source_ids, target_ids = tokenizer.encode(EXAMPLE_PAIRS[0])
trace = trace_beam_search(MeanEnsemble(members), source_ids)
torch.testing.assert_close(trace, trace_beam_search(Ensemble(members), source_ids))
torch.testing.assert_close(trace[-1].exp().sum(dim=-1), torch.ones(1, 3))

# %% [markdown]
# The two agree, and the result is still a distribution. The library's
# [`Ensemble`](../nmt_core/inference/ensemble.py) has the same three methods. `Translator.load`
# builds one when it is given a list of directories, after checking that their vocabularies,
# languages and directions match. fairseq computes the same `logsumexp` in its sequence generator.
#
# ### Look inside: where the members disagree
#
# Next we check the inequality on held-out pairs. With teacher forcing, one forward pass gives a
# member's log-probability of every token of a reference.


# %%
@torch.no_grad()
def score_tokens(model, source_ids, target_ids):
    """Return the log-probability [T] of each of `target_ids`, and of the EOS after them."""
    source = torch.tensor([[*source_ids, EOS]])  # [1, S]
    decoder_input_ids = torch.tensor([[BOS, *target_ids]])  # [1, T]
    log_probs = model.head(model(source, decoder_input_ids))[0]  # [T, V]
    labels = torch.tensor([*target_ids, EOS])
    return log_probs.gather(1, labels[:, None])[:, 0]


def score_corpus(model, pairs):
    """Return the log-probability [N] of every target token of `pairs`."""
    return torch.cat([score_tokens(model, *tokenizer.encode(pair)) for pair in pairs])


held_out_pairs = general.valid[:50]
member_log_probs = torch.stack([score_corpus(model, held_out_pairs) for model in members])  # [M, N]
ensemble_log_probs = member_log_probs.logsumexp(dim=0) - math.log(len(members))  # [N]
gains = ensemble_log_probs - member_log_probs.mean(dim=0)  # [N], the last term of the equation
assert gains.min() > -1e-5 and gains.mean() > 0

# %% tags=["hide-input"]
figure, axes = plots.create_figure(height=3.6, width=4.8)
points = axes.scatter(*member_log_probs.exp(), c=gains, s=12, cmap="viridis")
axes.plot([0, 1], [0, 1], ":", color=plots.GREY)
axes.set(xlabel="probability under the first seed", ylabel="probability under the second seed")
figure.colorbar(points, label="the ensemble's gain (nats)")
chapter.show(
    figure,
    "disagreement",
    "Computed here; each point is a reference token. The gain is zero on the diagonal, and "
    "largest where one member gives the token almost no probability.",
    alt="A scatter plot of the probabilities that two models give each reference token. Most "
    "points are near the top right. The points with a large gain lie along the two axes.",
)

# %% [markdown]
# Most tokens are easy for both members, and gain nothing. The gain comes from the few on which one
# member is badly wrong and the other is not.
#
# ### Averaging predictions, and averaging parameters
#
# This is not the checkpoint averaging of chapter 8. That takes the mean of *parameters*, and gives
# one model that costs no more to run. An ensemble takes the mean of *predictions*, and multiplies
# the cost of decoding by $M$. Could we have the cheap version here?

# %%
averaged_model = copy.deepcopy(members[0])
first_state, second_state = (model.state_dict() for model in members)
averaged_state = dict(first_state)
for name, _ in averaged_model.named_parameters(remove_duplicate=False):
    averaged_state[name] = (first_state[name] + second_state[name]) / 2
averaged_model.load_state_dict(averaged_state)

losses = {
    "first seed": -member_log_probs[0].mean(),
    "second seed": -member_log_probs[1].mean(),
    "mean of predictions": -ensemble_log_probs.mean(),
    "mean of parameters": -score_corpus(averaged_model, held_out_pairs).mean(),
}
assert max(losses, key=losses.get) == "mean of parameters"
table(
    [{"model": label, "cross-entropy": f"{loss:.3f}"} for label, loss in losses.items()],
    "Computed here on held-out pairs, in nats per token.",
)

# %% [markdown]
# No: the mean of the parameters is useless. You can permute a layer's hidden units, with their
# weights, and the network computes the same function. Two seeds have no reason to put the same
# feature in the same unit, so the mean adds up unrelated numbers. Checkpoints of one run do share
# their units, and so do a base model and its fine-tuned copy, which exercise 2 puts to use.
# Predictions can always be averaged, because the vocabulary fixes their order.
#
# ## Scale up: four models, or one trained four times as long?
#
# That is the equal-compute control for an ensemble. Toy test sets are too small to settle it, so
# this comparison is recorded, on the 4,000 German-English pairs of chapter 14. We also swap one
# member for a recurrent model from chapter 4, which should make errors of its own.
#
# **Predict before you read on.** Will the second member or the fourth add more? Will four seeds
# beat the control? Will the recurrent model help or harm?

# %% tags=["hide-input"]
if not is_toy:
    full_corpus = chapter.corpus(corpus_name, "de", "en")
    pair_count, rnn_width = chapter.choose(toy=None, laptop=(4000, 96), full=(40_000, 512))
    corpus = replace(full_corpus, train=full_corpus.train[:pair_count])
    seed_runs = [chapter.train(corpus, seed=seed, **settings) for seed in chapter.list_seeds(4)]
    longer_settings = settings | {
        "steps": 4 * settings["steps"],
        "valid_every": 2 * settings["steps"],
        "batch_tokens": seed_runs[0].record["settings"]["batch_tokens"],
    }
    rnn_settings = {key: settings[key] for key in ("steps", "valid_every") if key in settings}
    rnn_run = chapter.train(
        corpus, subwords=seed_runs[0].directory, preset="luong", width=rnn_width, **rnn_settings
    )
    ensembles = {
        "One model": seed_runs[:1],
        "One, 4x the updates": [chapter.train(corpus, **longer_settings)],
        "Two seeds": seed_runs[:2],
        "Three seeds": seed_runs[:3],
        "Four seeds": seed_runs,
        "The RNN": [rnn_run],
        "Three seeds and the RNN": [*seed_runs[:3], rnn_run],
    }
    test_sources = [source for source, _ in corpus.test]
    hypotheses, speeds = {}, {}
    for label, runs in ensembles.items():
        translator = Translator.load([run.directory for run in runs], quiet=True)
        hypotheses[label], speeds[label] = timed(translator, test_sources)
    chapter.show_scores(chapter.evaluate("teams", hypotheses, corpus, sentences_a_second=speeds))

recorded = chapter.recorded_rows("teams")
figure, axes = plots.create_figure(height=2.6, width=6.5)
plots.plot_bleu_deltas(axes, recorded)
chapter.show(
    figure,
    "ensembles",
    "Recorded, with 95% confidence intervals. Four seeds beat one, but longer training and a "
    "single RNN both gain more.",
    alt="BLEU gains over one Transformer. Ensembles of two, three and four seeds gain a little "
    "more each. Longer training gains twice as much as four seeds, and the RNN gains most.",
)
chapter.show_recorded_scores("teams", "sentences_a_second")
slowdown = (
    recorded["One model"]["sentences_a_second"] / recorded["Four seeds"]["sentences_a_second"]
)
note(f"Four models take {slowdown:.1f} times as long to translate as one.")

# %% [markdown]
# Each member adds less than the one before. And the control gains more than any of them: these
# models are far from converged, so four times the updates beat four seeds, and cost nothing at test
# time. Ensembles are for when one model has stopped improving.
#
# Do not read the small steps too closely. We have not measured the standard deviation between seeds
# in this setting, and chapter 3 advises us to assume at least 0.5 BLEU, which is as much as the
# second member adds. The confidence intervals resample test sentences, and do not include it. Nor
# is the seed all that varies. "One model" scores 25.35 here and 24.76 in chapter 14, with the same
# settings and seed but different versions of the library and of PyTorch.
#
# The recurrent model is the surprise. It is wider, 96 against 64, so this is no fair comparison of
# architectures. But on so few pairs and updates it beats every Transformer here, and also the
# back-translation of chapter 14 and the reranking of chapter 16, on the same pairs. The baseline of
# all three chapters is weak, and choosing a better one would have gained more than any of their
# techniques. The RNN lifts the ensemble more than a fourth seed does, but the ensemble drags *it*
# down. That is the gap between the average member and the best one: equal weights suit members that
# are about equally good.
#
# ### Ensemble diversity
#
# How much members differ is called **ensemble diversity**. To measure it on translations, we score
# each model's output with another's as the reference. Identical models would get 100 BLEU.

# %% tags=["hide-input"]
if not is_toy:
    outputs = [run.translator().translate(test_sources) for run in seed_runs]
    output_pairs = {
        "two seeds": list(combinations(outputs, 2)),
        "a seed and the RNN": [(output, hypotheses["The RNN"]) for output in outputs],
    }
    for label, pairs in output_pairs.items():
        bleu_scores = [corpus_bleu(first, [second]).score for first, second in pairs]
        match_rates = [np.mean(np.equal(first, second)) for first, second in pairs]
        chapter.record(
            label,
            corpus,
            "test",
            experiment="alike",
            bleu_between=float(np.mean(bleu_scores)),
            same_sentence=float(np.mean(match_rates)),
        )
chapter.show_recorded_scores("alike", "bleu_between", "same_sentence")

# %% [markdown]
# Two models that differ in nothing but their seed generate the same sentence one time in ten.
# Another architecture halves even that. This is why competition systems vary their members' depth,
# width and training data as well as their seeds.
#
# ## Right-to-left models
#
# There is one more way to get a different model from the same data. Ours factor the probability of
# a sentence from the left, but the chain rule holds in any order. A **right-to-left model**, or R2L
# model, generates the last token first:
#
# $$
# p_\text{L2R}(y \mid x) = \prod_{t=1}^{T} p(y_t \mid y_{<t}, x)
# \qquad
# p_\text{R2L}(y \mid x) = \prod_{t=1}^{T} p(y_t \mid y_{>t}, x)
# $$
#
# For the true distribution the two products are equal. For trained models they are not, because
# they ask different questions. From the left, the model must choose between *a* and *an* before it
# has generated the word that decides the matter. From the right, that word is already there. Errors
# in decoding also accumulate in opposite directions: a wrong token spoils what is generated after
# it, which is the end of the sentence for one model and the beginning for the other.
#
# No new architecture is needed. We reverse the token ids, and train as usual. BOS and EOS keep
# their roles, as the first input and the last label. The library reverses the source too, so that
# the two sides still run in the same direction. We check that by scoring a pair by hand.

# %%
r2l_run = chapter.train(general, right_to_left=True, **settings, **tokenizer_settings)
r2l_translator = Translator.load(r2l_run.directory, device="cpu")
r2l_log_probs = score_tokens(r2l_translator.model, source_ids[::-1], target_ids[::-1])  # [T]

source, target = EXAMPLE_PAIRS[0]
(likelihood,) = r2l_translator.score([source], [target])
torch.testing.assert_close(r2l_log_probs.sum().item(), likelihood.log_prob, atol=1e-4, rtol=0)

# %% tags=["hide-input"]
l2r_log_probs = score_tokens(members[0], source_ids, target_ids)
tokens = tokenizer.convert_ids_to_tokens(target_ids)
l2r_probs, r2l_probs = l2r_log_probs[:-1].exp(), r2l_log_probs[:-1].flip(0).exp()
table(
    [
        {"token": token, "given its left": f"{left:.2f}", "given its right": f"{right:.2f}"}
        for token, left, right in zip(tokens, l2r_probs, r2l_probs, strict=True)
    ],
    "Computed here: the probability of each token in the two directions.",
)

# %% [markdown]
# In the toy grammar the source decides nearly everything, so both models do well. But the two
# columns are answers to different questions, and that is why an R2L model cannot join our ensemble.
# At the first step, one member's distribution is over the first token of the sentence and the
# other's is over the last. Their mean has no meaning, and the library refuses to load the two
# together. Only the totals, for a finished sentence, are comparable. So we let one model search,
# and have the other score its results. That is the subject of [chapter 16](16_reranking.py), where
# the R2L model is among the most useful scorers.
#
# ## Fine-tuning and ensembling your own models
#
# ```bash
# nmt train --init general --train few.en few.de --general old.en old.de --steps 200 --out tuned
# nmt translate seed-1 seed-2 seed-3 seed-4 --input test.de
# nmt train --train pairs.de pairs.en --right-to-left --minutes 5 --out r2l
# python chapters/15_fine_tuning_and_ensembles.py --scale full --dry-run
# ```
#
# With `--init` and no `--learning-rate`, the library lowers the learning rate for you. To make sure
# that separate runs can form an ensemble, give the later ones the first one's tokenizer with
# `--subwords`. The last line prints the plan and the cost of this chapter on a GPU, which we have
# not run.
#
# The WMT20 system fine-tuned on news, the domain of its test set. In a talk by its first author,
# that gains 2.2 BLEU into German, more than all its other steps together. Its ensembles of four
# gain from 0.5 to 1.0.
#
# ## Limits
#
# Our two domains are far apart, so fine-tuning has much to gain. It can also lose: in the same
# talk, the WMT20 system falls by 0.2 from German into English. A small in-domain set is soon
# memorised, so keep part of it for validation. And each domain needs its own copy of the model.
#
# An ensemble's cost is paid on every sentence for ever, in time and in memory. It removes the
# errors that come from the seed, and none that all members have learnt from the same data. The
# knowledge distillation of [chapter 9](09_distillation.py) can move some of its gain into a single
# model.
#
# ## Summary
#
# - Fine-tuning on a little in-domain data moves a model a long way, and causes catastrophic
#   forgetting. Always score both domains.
# - The number of updates times the learning rate bounds the change. Mixed fine-tuning protects the
#   old domain directly.
# - An ensemble averages its members' probabilities at each step of one search. Its cross-entropy is
#   never above their average, and falls with their diversity.
# - Compare an ensemble with one model that was given all of its compute.
# - A right-to-left model is trained on reversed tokens. It can score another model's translations,
#   but cannot share its search.
#
# ## Exercises
#
# 1. **Pencil.** Two models give three tokens the probabilities (0.98, 0.01, 0.01) and (0.0001, 0.5,
#    0.4999). Which token wins under the mean of probabilities, and which under the mean of
#    log-probabilities?
# 2. **Weight interpolation.** Take the mean of the *parameters* before and after fine-tuning at the
#    highest learning rate. What is its cross-entropy in each domain? Why does this not fail as the
#    mean of two seeds did?
# 3. **Identical members.** Make an ensemble of one model with itself. Predict its translations from
#    the decomposition of the loss, and check.
# 4. **Open.** Could one model serve both domains with no loss, if it were told which one each
#    sentence is from? Chapter 14 has a way to tell it.
#
# Worked answers are in the [solutions](solutions/15_fine_tuning_and_ensembles.py).
#
# ## Reading
#
# - Luong and Manning (2015), [*Stanford Neural Machine Translation Systems for Spoken Language
#   Domains*](https://aclanthology.org/2015.iwslt-evaluation.11/). An early use of fine-tuning to
#   adapt a neural translation model.
# - Chu, Dabre and Kurohashi (2017), [*An Empirical Comparison of Domain Adaptation Methods for
#   Neural Machine Translation*](https://aclanthology.org/P17-2061/). Introduces mixed fine-tuning,
#   and compares it with the alternatives.
# - Krogh and Vedelsby (1995), *Neural Network Ensembles, Cross Validation, and Active Learning*.
#   Why an ensemble's gain is its members' disagreement.

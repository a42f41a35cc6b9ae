# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Solutions 9: distillation
#
# These are the answers to the exercises of [chapter 9](../09_distillation.py). All numbers on this
# page are computed here, on synthetic data.

# %%
from dataclasses import replace

import torch
from torch.testing import assert_close

from nmt_core.course import Chapter, table
from nmt_core.data.toy import corpus as toy
from nmt_core.losses.divergences import Prediction, distillation_loss

chapter = Chapter("09_distillation")
corpus = chapter.corpus("toy", "de", "en")
corpus = replace(corpus, valid=corpus.valid[:50])

# %% [markdown]
# ## 1. Pencil
#
# Only after the fourth validation. The third is the first score below the best, and the fourth is
# the second. The fifth ties with the best and so counts as a new one, and the sixth is a first low
# score again.
#
# The average is still $0.9999^{2000} \approx 82\%$ untrained. So the library chooses $d$ to fit the
# run: $1 / (1 - d)$ is about the number of updates between two validations.
#
# ## 2. Temperature

# %%
torch.manual_seed(chapter.seed)
student_logits = torch.randn(50, dtype=torch.float64, requires_grad=True)
teacher_logits = torch.randn(50, dtype=torch.float64)
gradients = {}
for temperature in (1, 2, 4, 8, 1000):
    student, teacher = map(Prediction.from_logits, (student_logits, teacher_logits))
    loss = distillation_loss(student, teacher, temperature)  # includes the factor τ²
    (gradients[temperature],) = torch.autograd.grad(loss, student_logits)
table(
    [
        {"τ": tau, "without τ²": f"{grad.norm() / tau**2:.1e}", "with τ²": f"{grad.norm():.2f}"}
        for tau, grad in gradients.items()
    ]
)
difference = (student_logits - teacher_logits).detach()
assert_close(gradients[1000], (difference - difference.mean()) / 50, atol=1e-3, rtol=0)

# %% [markdown]
# Without the factor, the gradient falls like $1 / \tau^2$. One $1 / \tau$ comes from the chain
# rule, and the other from $p - q$ itself, since both distributions flatten.
#
# For a large $\tau$, $\exp(z_w / \tau) \approx 1 + z_w / \tau$. So $\tau \, (p_w - q_w)$ tends to
# $(z_w - z'_w) / V$, once each model's logits are shifted to a mean of zero. That is the gradient
# of a squared error between the logits. At a high temperature the student must match the teacher's
# logit for every token equally, however improbable the token is.
#
# ## 3. No references at all

# %%
settings = {"width": 48, "subword_type": "bpe", "dropout": 0.0}
teacher = chapter.train(corpus, steps=160, valid_every=160, **settings).translator()
authentic_pairs, sources = corpus.train[:150], toy.monolingual(1500, "de")
distilled_pairs = list(zip(sources, teacher.translate(sources, beam=1), strict=True))
training_sets = {
    "150 real pairs": authentic_pairs,
    "+ 1,500 by the teacher": authentic_pairs + distilled_pairs,
}
runs = {
    label: chapter.train(replace(corpus, train=pairs), steps=120, valid_every=120, **settings)
    for label, pairs in training_sets.items()
}
rows = chapter.evaluate("no references", runs, corpus, "valid")
chapter.show_scores(rows)
assert rows["+ 1,500 by the teacher"]["bleu_gap"]["interval"][0] > 0

# %% [markdown]
# Sequence-level distillation needs only sources, so a teacher can label any amount of text. The
# gain is not evidence for distillation as such, though. This teacher was trained on 6,000 pairs,
# forty times the student's, and the student gets a part of that data at second hand. The chapter's
# recorded teacher had no such advantage.
#
# ## 4. Open
#
# Sample a translation from the student, give that to both models as the prefix, and apply the
# word-level loss at each of its positions. This is called *on-policy* distillation. It costs a
# search in every update. A cheaper form refreshes the samples once an epoch: translate the sources
# with the student, and train on those pairs with `distil="word"` and `teacher_share=1.0`.

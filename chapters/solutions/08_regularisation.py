# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Solutions 8: regularisation
#
# These are the answers to the exercises of [chapter 8](../08_regularisation.py). All numbers on
# this page are computed here, on the synthetic toy corpus.

# %%
import copy
import math
from dataclasses import replace

import torch

from nmt_core import Translator, checkpoints
from nmt_core.course import Chapter, table
from nmt_core.course.measures import mean_loss
from nmt_core.models.averaging import average_state_dicts
from nmt_core.models.serialization import ModelBundle

chapter = Chapter("08_regularisation")
corpus = chapter.corpus("toy", "de", "en")
corpus = replace(corpus, train=corpus.train[:250], valid=corpus.valid[:40])

# The chapter's overfitted run, which is loaded from the cache if the chapter has been run.
settings = {"encoder_layers": 2, "decoder_layers": 1, "steps": 200, "width": 48}
settings |= {"batch_tokens": 448, "subword_type": "bpe", "tie_embeddings": False}
settings |= {"weight_decay": 0.0, "label_smoothing": 0.0, "dropout": 0.0}
run = chapter.train(corpus, **settings, keep=10, valid_every=20)
original = ModelBundle.load(checkpoints(run.directory, last=1)[0])

# %% [markdown]
# ## 1. Pencil
#
# The loss is least at $p = q$, where it equals the entropy of $q$. The reference has 0.9001, and
# each of the other 999 tokens has 0.0001. So the loss cannot fall below 1.01, and the reference's
# logit leads by $\log 9001 \approx 9.1$.

# %%
logits = torch.zeros(1, 1000)
logits[0, 0] = math.log(9001)
logits.requires_grad_()
loss = torch.nn.functional.cross_entropy(logits, torch.tensor([0]), label_smoothing=0.1)
assert abs(loss - 1.01) < 0.01
assert torch.autograd.grad(loss, logits)[0].abs().max() < 1e-5

# %% [markdown]
# ## 2. Temperature scaling
#
# The logits are linear in the decoder's last hidden state. So it is enough to divide the gain and
# the bias of the decoder's last layer normalization.


# %%
def build_scaled_translator(temperature):
    model = copy.deepcopy(original.model)
    for parameter in model.decoder_norm.parameters():
        parameter.data /= temperature
    return Translator.from_bundle(replace(original, model=model), quiet=True)


translators = {value: build_scaled_translator(value) for value in (1.0, 1.25, 1.5, 2.0, 3.0)}
losses = {value: mean_loss(translator, corpus.valid) for value, translator in translators.items()}
table([{"temperature": value, "validation loss": f"{loss:.2f}"} for value, loss in losses.items()])
assert min(losses.values()) < losses[1.0]
sources = [source for source, _ in corpus.valid]
assert translators[2.0].translate(sources, beam=1) == translators[1.0].translate(sources, beam=1)

# %% [markdown]
# A temperature a little above 1 lowers the loss. Greedy search generates just what it did, as the
# order of the tokens has not changed. So a part of the validation loss is only overconfidence,
# which BLEU does not see.
#
# ## 3. The same function
#
# Permute the rows of the first matrix and its bias, and the columns of the second matrix in the
# same way.

# %%
permuted, midpoint = copy.deepcopy(original), copy.deepcopy(original)
torch.manual_seed(chapter.seed)
for layer in (*permuted.model.encoder, *permuted.model.decoder):
    fc1, fc2 = layer.feed_forward.fc1, layer.feed_forward.fc2
    permutation = torch.randperm(fc1.out_features)
    fc1.weight.data, fc1.bias.data = fc1.weight[permutation], fc1.bias[permutation]
    fc2.weight.data = fc2.weight[:, permutation]
midpoint.model.load_state_dict(
    average_state_dicts(bundle.model.state_dict() for bundle in (original, permuted))
)

bundles = {"original": original, "permuted": permuted, "half-way": midpoint}
losses = {
    label: mean_loss(Translator.from_bundle(bundle), corpus.train)
    for label, bundle in bundles.items()
}
table([{"model": label, "training loss": f"{loss:.3f}"} for label, loss in losses.items()])
assert abs(losses["permuted"] - losses["original"]) < 1e-4
assert losses["half-way"] > 2 * losses["original"]

# %% [markdown]
# Both ends are the same function, and the middle has lost part of what they had learnt. We measure
# that on the training pairs, where the original is nearly perfect. Two seeds differ by such a
# permutation in every layer at once, and in the meaning of each embedding dimension too.
#
# ## 4. Open
#
# Match each unit of one model with the most similar unit of the other, and reorder before taking
# the mean. Here that recovers the permutation exactly. Separate runs do not learn exactly the same
# units, so between those the match is only rough. Ainsworth et al. study how far it goes.

# %%
expected, actual = (
    bundle.model.encoder[0].feed_forward.fc1.weight for bundle in (original, permuted)
)
assert actual[torch.cdist(expected, actual).argmin(dim=1)].equal(expected)

# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Solutions 1: a first translator
#
# These answer the exercises of [chapter 1](../01_first_translator.py). All scores on this page are
# computed here, on the synthetic toy corpus.

# %%
import math
from dataclasses import replace
from itertools import batched

import torch
from torch.nn.functional import nll_loss
from torch.nn.utils.rnn import pad_sequence

from nmt_core import score
from nmt_core.course import Chapter, table
from nmt_core.data.tokenizer import BOS, EOS, PAD
from nmt_core.data.toy import corpus as toy
from nmt_core.models.transformer import Transformer
from nmt_core.settings.models import TransformerSettings

chapter = Chapter("01_first_translator")
corpus = chapter.corpus("toy", "en", "de")
corpus = replace(corpus, valid=corpus.valid[:50], test=corpus.test[:200])
settings = {"steps": 240, "width": 64, "subword_type": "bpe", "valid_every": 48}
translator = chapter.train(corpus, **settings).translator()  # the chapter's cached run
sources, references = zip(*corpus.test, strict=True)

# %% [markdown]
# ## 1. Pencil
#
# The probability is $0.5 \times 0.5 \times 0.25 \times 1 = 1/16$. The loss is
# $\frac{1}{4} \log 16 = \log 2$, so the perplexity is 2: on average the model is as uncertain as a
# coin toss. Each further token multiplies the probability by a number below 1, so a short sentence
# has an advantage that has nothing to do with its quality. The library's search therefore ranks by
# log-probability *per token*.

# %%
loss = -sum(math.log(p) for p in [0.5, 0.5, 0.25, 1]) / 4
assert math.isclose(math.exp(loss), 2)

# %% [markdown]
# ## 2. The ceiling

# %%
wordings = [[german for _, german in toy.pairs(200, "test", wording=index)] for index in range(6)]
hypotheses = translator.translate(sources)
results = {
    "a perfect translator, one reference": score(wordings[5], references, "de"),
    "the model, one reference": score(hypotheses, references, "de"),
    "the model, five references": score(hypotheses, wordings[:5], "de"),
}
table([{"system": system} | result.format_columns() for system, result in results.items()])
perfect, one_reference, five_references = results.values()
assert perfect.bleu < 95 and five_references.bleu > one_reference.bleu

# %% [markdown]
# Faultless German loses points for choosing differently from the reference. A model could even beat
# this "perfect" translator, by always taking the more frequent wording. More references give the
# model credit for more of its valid choices. The hypotheses are the same in the last two rows, so
# scores with different numbers of references must never be compared.
#
# ## 3. Misaligned pairs

# %%
english, german = zip(*corpus.train, strict=True)
misaligned = replace(corpus, train=list(zip(english, german[1:] + german[:1], strict=True)))
short_run_settings = settings | {"steps": 100, "valid_every": 100}
hypotheses = chapter.train(misaligned, **short_run_settings).translator().translate(sources)
table([{"English": sources[index], "model": hypotheses[index]} for index in range(3)])
result = score(hypotheses, references, "de")
print(result)
assert result.bleu < 10

# %% [markdown]
# The source now says nothing about the target, so the model ignores it and becomes a *language
# model* of German. It generates the same common phrases for any source. A corpus whose two files
# have slipped by one line does exactly this, which is why the library refuses files of unequal
# length.
#
# ## 4. Length generalization

# %%
short_corpus = replace(corpus, train=[pair for pair in corpus.train if len(pair[0].split()) <= 8])
translators = {
    "all lengths": translator,
    "short only": chapter.train(short_corpus, **settings | {"valid_every": 240}).translator(),
}
rows, bleu = [], {}
for label, lengths in (("up to 8 words", range(9)), ("16 or more", range(16, 99))):
    pairs = [pair for pair in corpus.test if len(pair[0].split()) in lengths]
    english, german = zip(*pairs, strict=True)
    for trained_on, system in translators.items():
        result = score(system.translate(english), german, "de")
        rows.append({"test sentences": label, "trained on": trained_on} | result.format_columns())
        bleu[label, trained_on] = result.bleu
table(rows)
assert bleu["16 or more", "short only"] < bleu["16 or more", "all lengths"] / 2

# %% [markdown]
# The model trained on short sentences fails on long ones. It has learnt that EOS comes early, and
# its training set has almost no subordinate clauses. For the same reason `Translator` splits a line
# into sentences before it searches.
#
# ## 5. Forget the shift
#
# This is the chapter's loop in brief, with `labels` as the decoder's input.

# %%
tokenizer = translator.tokenizer


def encode_batch(lines):
    rows = [torch.tensor([*ids, EOS]) for ids in tokenizer.encode(lines)]
    return pad_sequence(rows, batch_first=True, padding_value=PAD)


def compute_unshifted_loss(model, pairs):
    source, labels = (encode_batch(lines) for lines in zip(*pairs, strict=True))
    log_probs = model.head(model(source, labels))  # [B, T, V]; the bug is this input
    return nll_loss(log_probs.flatten(0, 1), labels.flatten(), ignore_index=PAD)


torch.manual_seed(chapter.seed)
hyperparameters = TransformerSettings(width=32, feed_forward=64, encoder_layers=1, decoder_layers=1)
model = Transformer(hyperparameters, len(tokenizer))
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
for pairs in batched(corpus.train[:1280], 16):
    optimizer.zero_grad()
    loss = compute_unshifted_loss(model, pairs)
    loss.backward()
    optimizer.step()

model.eval()
with torch.no_grad():
    valid_loss = compute_unshifted_loss(model, corpus.valid).item()
    source, output_ids = encode_batch(["The man buys a car."]), [BOS]
    for _ in range(8):
        output_ids.append(
            int(model.head(model(source, torch.tensor([output_ids])))[0, -1].argmax())
        )
print(f"training loss {loss.item():.2f}, validation loss {valid_loss:.2f}")
print(*tokenizer.convert_ids_to_tokens(output_ids))
assert valid_loss < 0.5

# %% [markdown]
# Both losses fall almost to zero within a fraction of an epoch, because each position is given the
# very token that it must predict, and learns to copy it. The validation loss has the same bug, so
# it gives no warning. In the search there is no label to copy, so the model generates some token
# and then copies that for ever. A loss that looks too good usually means that the labels have
# leaked into the input, and only generating translations will show it.
#
# ## 6. Open
#
# A start: compare the search's scores, which are log-probabilities per token, in the two domains.


# %%
def compute_confidences(lines):
    return sorted(entries[0].score for entries in translator.nbest(lines, 1))


in_domain = compute_confidences(sources)
out_of_domain = compute_confidences(line for line, _ in toy.pairs(100, "test", domain="office"))
threshold = in_domain[len(in_domain) // 20]  # a false positive for one sentence in twenty
flagged_count = sum(confidence < threshold for confidence in out_of_domain)
print(f"flagged: {flagged_count} of {len(out_of_domain)} office sentences")

# %% [markdown]
# Unknown words lower the model's confidence, but no threshold catches a *known* word with a new
# meaning. In an office a table is a *Tabelle*, and the model is sure that it is a *Tisch*.

# %%
print(translator.nbest(["The man finds the table."], 1)[0][0])

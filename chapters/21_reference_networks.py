# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Reference networks and document context
#
# **A human translator looks things up, and remembers the last sentence. Can ours?**
#
# So far each sentence has been translated alone, from whatever the parameters happen to hold. In
# this last chapter a recurrent decoder gets two kinds of external memory: a compact summary of the
# training data, and the preceding sentences of its document. One of them is necessary, in a way
# that we can prove. By the end you will be able to:
#
# - implement local coordinate coding, and the two reference networks that are built on it;
# - design the controls for a method that adds parameters and training to a finished model;
# - implement a hierarchical document encoder and a continuous cache;
# - evaluate document-level translation with a targeted test, where BLEU would not do.
#
# You need chapter 4. The toy run takes under a minute, and the `laptop` run about five minutes.

# %%
SCALE = "toy"  # or "laptop" or "full"; a script takes --scale

from dataclasses import replace

import numpy as np
import torch
from torch import nn

from nmt_core import Translator, by_length
from nmt_core.course import Chapter, diagrams, note, plots, table
from nmt_core.course.measures import timed
from nmt_core.data.corpora import Corpus
from nmt_core.data.documents import DOCUMENT_BOUNDARY
from nmt_core.data.indexed_dataset import IndexedDataset
from nmt_core.data.tokenizer import BOS, EOS
from nmt_core.data.toy import corpus as toy
from nmt_core.layers import document_context, refnet
from nmt_core.models.refnet import ANCHOR_BUDGET_FRACTION
from nmt_core.settings import models as model_settings
from nmt_core.settings.training import FINE_TUNE_LR_SCALE

chapter = Chapter("21_reference_networks", SCALE)
torch.manual_seed(chapter.seed)
VALIDATE_ONCE = {"valid_every": 10**6}
TINY = {"width": 32, "steps": 200, "batch_tokens": 512, "dropout": 0.0}
base_family = "deeplau" if chapter.scale == "full" else "bahdanau"
corpus_name, base_settings = chapter.plan(
    toy=("toy", TINY),
    laptop=("multi30k", {"width": 128, "steps": 1200, "batch_tokens": 1024}),
    full=(
        "wmt14-en-de",
        {"width": 512, "encoder_layers": 4, "decoder_layers": 4, "steps": 100_000},
    ),
    runs=3,
    preset=base_family,
)

# %% [markdown]
# ## What a sentence-level model cannot know
#
# *It is very old.* In German that begins with *Er*, *Sie* or *Es*, according to the grammatical
# gender of whatever *it* refers to. A table is masculine, a guitar feminine and a book neuter. Here
# is the bundled model on three short documents:

# %%
bundled = Translator.load("en-de")
documents = [f"A man is buying a {noun}. It is very old." for noun in ("table", "guitar", "book")]
translations = bundled.translate(documents)
table(
    [{"English": en, "German": de} for en, de in zip(documents, translations, strict=True)],
    "Computed here. The second sentences should start with Er, Sie and Es.",
)
assert len({translation.split(". ")[-1] for translation in translations}) == 1

# %% [markdown]
# The second sentence comes out the same every time, because the model translates each sentence
# separately. At most one of the three can be right, and no amount of training data could change
# that: the information is not in the input.
#
# There is a second, milder limitation. The training data holds thousands of sentences like the one
# being translated, but at inference the model cannot consult them. It has only what gradient
# descent has stored in its parameters, and a word that occurred five times has left little trace.
# We start with this limitation, and return to the pronouns afterwards.
#
# ## Adding a context vector to the decoder
#
# All four models of this chapter extend chapter 4's attention RNN. Recall one step of its decoder.
# It takes the embedding $e_{t-1}$ of the previous token, its own previous hidden state $s_{t-1}$,
# and the context vector $c_t$ that attention computes from the source. In the code and the diagrams
# these are `y`, `s` and `c`, each of width $D$. Three of the models compute a further context
# vector $g_t$ from them, and add it to the input of the recurrent cell:
#
# $$
# s_t = \operatorname{GRU}\big([e_{t-1}; c_t] + P g_t, \; s_{t-1}\big)
# $$
#
# The brackets denote concatenation. The matrix $P$, `adapter_proj`, starts at zero. So we can add
# the new module to a trained model, which we call the base, and at first nothing changes. Training
# then lets in as much of $g_t$ as lowers the loss. The library calls such a module an adapter. The
# models differ in what $g_t$ is.
#
# ## Local coordinate coding
#
# Searching the training data at every step would be slow. A **reference network**, or RefNet (Fu et
# al. 2019), compresses it into a few dozen vectors called **anchors**, which the decoder consults
# as a translator would a small reference book.
#
# **A caution.** We could obtain the paper's abstract and a presentation of it, but neither its full
# text nor its code. The RefNet equations below are *our reading* of it, and are unverified. They
# describe exactly what the library does, which may differ from what the authors did.
#
# The tool is **local coordinate coding**. It describes a point by nearby anchors, much as a village
# is described by the nearest towns. For a point $u$ and anchors $v_1, \dots, v_C$, we find weights
# $\gamma_j$ that are positive and sum to 1, and reconstruct the point as their weighted mean:
#
# $$
# \hat u = \sum_{j=1}^{C} \gamma_j v_j
# $$
#
# The weights are the point's local coordinates. We want the reconstruction to be close to the
# point, and the anchors in use to be close to the reconstruction, so the loss has two terms:
#
# $$
# \mathcal{L}_{\text{LCC}}(u) = \| u - \hat u \| + \beta \sum_j \gamma_j \| v_j - \hat u \|^2
# $$
#
# The hyperparameter $\beta$ is `locality_weight`, 0.01. To see why the second term is needed, take
# anchors at 0, 4, 6 and 10 on a line, and $u = 5$. Half each of 4 and 6 reconstructs it exactly,
# and so does half each of 0 and 10. The sum in the second term is 1 for the near pair and 25 for
# the far pair, so the near pair wins.
#
# Locality matters because it lets anchors approximate *functions*. Any smooth function is nearly
# linear over a short distance, so $f(u) \approx \sum_j \gamma_j f(v_j)$ if the anchors are near.
# For $f(u) = u^2$, the near pair gives $(16 + 36)/2 = 26$, close to the true 25. The far pair gives
# 50. A few values stored at anchors can thus stand in for a function over the whole data set.
#
# Solving for the best weights of each point would be slow, so a small network predicts them. It is
# chapter 4's additive attention, with one more term for the elementwise product $\odot$:
#
# $$
# \gamma_j = \operatorname{softmax}_j \; w^\top \tanh\big(W v_j + U u + V (v_j \odot u)\big)
# $$
#
# The vector $w$, the three matrices (each with a bias) and the anchors are all parameters.


# %%
class LocalCoding(nn.Module):
    def __init__(self, anchor_count, width):
        super().__init__()
        self.anchors = nn.Parameter(torch.randn(anchor_count, width))  # v [C, D]
        self.anchor_proj = nn.Linear(width, width)  # W
        self.query_proj = nn.Linear(width, width)  # U
        self.interaction_proj = nn.Linear(width, width)  # V
        self.w = nn.Parameter(torch.randn(width))

    def forward(self, points):
        """Return the local coordinates [N, C] of `points` [N, D]."""
        u, v = points[:, None, :], self.anchors[None, :, :]  # [N, 1, D] and [1, C, D]
        hidden = self.anchor_proj(v) + self.query_proj(u) + self.interaction_proj(v * u)
        return (hidden.tanh() @ self.w).softmax(dim=1)  # [N, C, D] -> [N, C]

    def compute_loss(self, points, locality_weight=0.01):
        """Return the loss [N] of each of `points` [N, D]."""
        gamma = self(points)
        reconstruction = gamma @ self.anchors  # [N, D]
        squared_distances = (self.anchors - reconstruction[:, None]).square().sum(dim=2)  # [N, C]
        locality = (gamma * squared_distances).sum(dim=1)
        return (points - reconstruction).norm(dim=1) + locality_weight * locality


angles = 1.5 * torch.pi * torch.rand(200)
points = torch.stack([angles.cos(), angles.sin()], dim=1)  # three quarters of a circle

library_coding = refnet.LocalCoordinateCoding(anchor_count=12, width=2)
library_coding.init_anchors(points[:12])
coding = LocalCoding(anchor_count=12, width=2)
coding.load_state_dict(library_coding.state_dict())
torch.testing.assert_close(coding(points), library_coding(points))
torch.testing.assert_close(coding.compute_loss(points), library_coding.loss(points))

# %% [markdown]
# The library adds the initialization that we have just borrowed. `init_anchors` puts each anchor on
# a randomly chosen data point, and sets the matrices so that a point prefers the anchors on its own
# side of the data. Now we fit the anchors to 200 points on an arc, where we can see the result.

# %%
snapshots = {}
optimizer = torch.optim.Adam(coding.parameters(), lr=0.02)
for step in range(301):
    loss = coding.compute_loss(points).mean()
    if step in (0, 300):
        reconstruction = (coding(points) @ coding.anchors).detach()
        snapshots[step] = coding.anchors.detach().clone(), reconstruction, loss.item()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
assert snapshots[300][2] < 0.5 * snapshots[0][2]

# %% tags=["hide-input"]
figure, panels = plots.create_figure(2, height=3.6)
for axes, (step, (anchors, reconstruction, loss)) in zip(panels, snapshots.items(), strict=True):
    axes.plot(*points.T, "o", color=plots.GREY, alpha=0.2, label="points")
    axes.plot(*reconstruction.T, ".", color=plots.BLUE, markersize=3, label="reconstructions")
    axes.plot(*anchors.T, "^", color=plots.ORANGE, label="anchors")
    axes.set(title=f"after {step} updates: loss {loss:.3f}", aspect="equal", xlabel="u[0]")
    axes.set(ylabel="u[1]")
figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
chapter.show(
    figure,
    "coding",
    "Computed here. Fitting moves the reconstructions onto the data, but the anchors are spread "
    "over it from the start.",
    alt="Two plots of points on an arc with twelve anchors. Before fitting, the reconstructions "
    "lie inside the arc. After fitting, they lie on it.",
)

# %% [markdown]
# Twelve anchors and a small network now describe the whole arc. A weighted mean always lies between
# its anchors, so to reach a curve the anchors tend to move outside it. Remember the left panel,
# too. Anchors that were *sampled* from the data already look like a good summary of it, before a
# single update. It is the reconstructions and the loss that show whether fitting has worked.
#
# ## M-RefNet: attention over anchors
#
# **M-RefNet**, the monolingual reference network, fits anchors to the source sentences of the
# training data. Each sentence becomes one point, the mean of its $S$ encoder hidden states $h_i$:
#
# $$
# u = \frac{1}{S} \sum_{i=1}^{S} h_i
# $$
#
# The decoder then has a second additive attention, whose keys and values are the anchors:
#
# $$
# a_{tj} = \operatorname{softmax}_j \; w_G^\top \tanh\big(W_G [s_{t-1}; c_t] + U_G v_j\big),
# \qquad g_t = \sum_j a_{tj} v_j
# $$
#
# The first attention asks which part of *this* sentence matters now. The second asks which *kind*
# of training sentence does. The weights $\gamma$ serve only to fit the anchors, and are not used in
# translation.

# %% tags=["hide-input"]
chapter.show(
    diagrams.draw_m_refnet(),
    "m_refnet",
    "M-RefNet's decoder attends to the same fixed anchors for every sentence.",
    alt="Training sources are encoded and summarized as anchors. An additive attention over the "
    "anchors is projected and added to the input of the decoder's recurrent cell.",
)


# %%
def attend_to_anchors(adapter, s, c):
    """Return g [N, D] for hidden states `s` and context vectors `c`, each [N, D]."""
    anchors, attention = adapter.local_coding.anchors, adapter.attend
    query = attention.query(torch.cat([s, c], dim=1))[:, None]  # W_G [s; c]
    scores = (query + attention.key(anchors)).tanh() @ attention.v  # [N, C]
    return scores.softmax(dim=1) @ anchors


y, s, c = torch.randn(3, 5, 16)  # five decoder steps of width 16
m_adapter = refnet.MonolingualReferenceAdapter(model_settings.MRefNetSettings(width=16))
expected, _ = m_adapter.compute_context(y, s, c, adapter_state=None)
torch.testing.assert_close(attend_to_anchors(m_adapter, s, c), expected)

# %% [markdown]
# Training has three stages. First the base is trained. Then the anchors are fitted, with everything
# else frozen. Finally the decoder and the new attention are fine-tuned. The encoder stays frozen,
# because the anchors are points in its space, and would mean nothing if that space moved.
#
# ## B-RefNet: local linear regression
#
# **B-RefNet**, the bilingual reference network, is more like a dictionary: given the situation, it
# suggests a target word. It maps the decoder's three inputs to a short vector $u_t$, and predicts
# from it the embedding of the *next* token. No single linear map could do that everywhere, but
# locally one may suffice. So each anchor has its own matrix $A_j$ and bias $b_j$, and the local
# coordinates mix their predictions. This is **local linear regression**:
#
# $$
# u_t = \tanh\big(W_u [e_{t-1}; s_{t-1}; c_t] + b_u\big),
# \qquad g_t = \sum_j \gamma_j(u_t) \, (A_j u_t + b_j)
# $$
#
# The base is frozen. The new parameters are trained on the usual cross-entropy, plus the mean
# squared error between the prediction and the reference token's embedding $e_t$:
#
# $$
# \mathcal{L} = \sum_t \Big( -\log p(y_t \mid y_{<t}, x) + \frac{\lambda}{D} \| g_t - e_t \|^2 \Big)
# $$
#
# The weight $\lambda$ is `guess_weight`, 1. Note that $e_t$ is only a regression target. Using it
# as an input at step $t$ would reveal the label. Here the anchors are trained by this loss, and not
# by $\mathcal{L}_{\text{LCC}}$.

# %% tags=["hide-input"]
chapter.show(
    diagrams.draw_b_refnet(),
    "b_refnet",
    "B-RefNet predicts the next token's embedding, f in the diagram, and uses it as g.",
    alt="The decoder's inputs are projected to a point u. Its local coordinates mix one linear "
    "regressor for each anchor. The result enters the decoder's cell, and a squared error loss.",
)


# %%
def predict_embedding(adapter, y, s, c):
    """Return g [N, D], the anchors' linear predictions mixed by the local coordinates."""
    u = adapter.query_proj(torch.cat([y, s, c], dim=1)).tanh()  # [N, U]
    gamma = adapter.local_coding(u)  # [N, C]
    regressors = adapter.anchor_regressors.weight.split(u.size(1) + 1, dim=1)  # C of [D, U + 1]
    prediction = torch.zeros_like(y)
    for j, regressor in enumerate(regressors):
        matrix, bias = regressor[:, :-1], regressor[:, -1]  # A_j and b_j
        prediction = prediction + gamma[:, j, None] * (u @ matrix.T + bias)
    return prediction


b_adapter = refnet.BilingualReferenceAdapter(model_settings.BRefNetSettings(width=16))
expected, _ = b_adapter.compute_context(y, s, c, adapter_state=None)
torch.testing.assert_close(predict_embedding(b_adapter, y, s, c), expected)

# %% [markdown]
# The library computes the same sum without the loop, as one matrix product.
#
# ## Experiment: does a reference network help?
#
# Suppose that a RefNet beats its base. Its anchors might deserve the credit, but it has also had
# more updates, and has more parameters. So we need two controls. One is the base, trained for the
# same number of further updates. The other is an M-RefNet whose anchors stay random vectors, which
# has all the new parameters and no summary of the data.
#
# The differences are too small for toy data, so we use the recorded run, on Multi30k from German
# into English. The base trains for 1,200 updates and every other system for 400 more, after 100
# that fit M-RefNet's anchors. The collapsed cells hold the experiment, which runs only at `laptop`
# or `full` scale.
#
# **Predict before you read on.** The paper reports that both RefNets beat their base. How much of a
# gain will the controls explain?

# %% tags=["hide-input"]
if chapter.scale != "toy":
    extra_steps = chapter.choose(toy=0, laptop=400, full=30_000)
    corpus = chapter.corpus(
        corpus_name, *(("en", "de") if chapter.scale == "full" else ("de", "en"))
    )
    base = chapter.train(corpus, preset=base_family, **base_settings | VALIDATE_ONCE)
    inherited_keys = "batch_tokens", "dropout", "weight_decay", "learning_rate"
    shared_settings = {key: base.record["settings"][key] for key in inherited_keys}
    shared_settings |= VALIDATE_ONCE | {"steps": extra_steps, "init": base.directory}
    VARIANTS = {
        "control": {"learning_rate": FINE_TUNE_LR_SCALE * shared_settings["learning_rate"]},
        "random anchors": {"preset": "m-refnet", "fit_anchors": False},
        "M-RefNet": {
            "preset": "m-refnet",
            "steps": round(extra_steps / (1 - ANCHOR_BUDGET_FRACTION)),
        },
        "B-RefNet": {"preset": "b-refnet"},
    }
    runs = {"base": base}
    for name, overrides in VARIANTS.items():
        runs[name] = chapter.train(corpus, **shared_settings | overrides)

    sources, references = zip(*corpus.test, strict=True)
    translators, outputs, decoding_speeds, training_speeds = {}, {}, {}, {}
    for name, run in runs.items():
        translators[name] = Translator.load(run.directory, quiet=True)
        outputs[name], decoding_speeds[name] = timed(translators[name], sources)
        *_, start, end, _ = [{"tokens": 0, "seconds": 0}, *run.log()]  # the last entry validates
        elapsed_seconds = end["seconds"] - start["seconds"]
        training_speeds[name] = (end["tokens"] - start["tokens"]) / elapsed_seconds
    measures = {
        "parameters": {name: run.record["result"]["parameters"] for name, run in runs.items()},
        "tokens_a_second": training_speeds,
        "decoding_speed": {name: decoding_speeds[name] / decoding_speeds["base"] for name in runs},
    }
    chapter.evaluate("books", outputs, corpus, **measures)
    chapter.evaluate("controlled", {f"{k}, head to head": outputs[k] for k in VARIANTS}, corpus)

    edges = chapter.choose(toy=(), laptop=(8, 11, 15), full=(10, 20, 30, 40, 50))
    for name in ("base", "control", "M-RefNet", "B-RefNet"):
        scores = by_length(sources, outputs[name], references, corpus.tgt_lang, edges=edges)
        bleus = {words: score.bleu for words, (_, score) in scores.items()}
        chapter.record(name, corpus, "test", experiment="length", bleus=bleus)

figure, (left, right) = plots.create_figure(2, height=2.9, width=8.5)
plots.plot_bleu_deltas(left, chapter.recorded_rows("books"))
for name, row in chapter.recorded_rows("length").items():
    right.plot(list(row["bleus"]), list(row["bleus"].values()), "o-", label=name)
right.set(xlabel="source words", ylabel="BLEU")
right.legend()
chapter.show(
    figure,
    "books",
    "Recorded. Neither reference network beats the base, or the control.",
    alt="Left: BLEU differences from the base with confidence intervals, near zero for the two "
    "controls and about minus a half for the RefNets. Right: similar curves of BLEU by length.",
)
chapter.show_recorded_scores("books", "parameters", "tokens_a_second", "decoding_speed")
chapter.show_recorded_scores("controlled")

# %% [markdown]
# There is no gain to explain. Both RefNets end about half a BLEU point below their base, and
# B-RefNet's confidence interval is entirely below zero. The second table compares them with the
# base that simply continued training, and every confidence interval includes zero. Fitted anchors
# do no better than random ones. The cost is small, at least: about a tenth more parameters, and
# decoding that is 12 to 17% slower. (`tokens a second` is the training speed over only 20 updates,
# so it is rough.)
#
# This does not refute the paper. We have one seed, 400 updates, a small corpus of one narrow
# domain, and equations that we could not check. It says that our implementation, at this scale,
# does not help.
#
# ## Look inside: what the anchors hold
#
# Before we accept a null result, we should check that the mechanism ran at all. A softmax over
# anchors can collapse in two ways: one anchor gets all the weight of every point, or all anchors
# get equal weight. Either way $\gamma$ says nothing about the point. Two statistics detect this.
# `favourites` counts the anchors that have the largest weight for at least one point. `sharing` is
# the effective number of anchors per point, the perplexity of $\gamma$ over $N$ points $u_n$:
#
# $$
# \exp\Big( -\frac{1}{N} \sum_n \sum_j \gamma_j(u_n) \log \gamma_j(u_n) \Big)
# $$
#
# It is 1 if each point uses a single anchor, and $C$ if the weights are uniform. We also plot
# M-RefNet's anchors among the test sentences, with four pairs of sentences of our own.

# %% tags=["hide-input"]
EXAMPLES = [
    *["Ein Hund rennt über eine Wiese.", "Zwei Hunde spielen im Schnee."],
    *["Ein Mann spielt auf einer Bühne Gitarre.", "Eine Frau singt in ein Mikrofon."],
    *["Viele Leute warten an einer Straße.", "Eine Gruppe von Menschen steht vor einem Haus."],
    *["Ein Kind springt in einen See.", "Ein kleiner Junge schwimmt im Wasser."],
]
if chapter.scale != "toy":
    m_refnet, b_refnet = translators["M-RefNet"], translators["B-RefNet"]

    def encode_batch(lines, prefix=(), suffix=(EOS,)):
        """Return the padded ids [B, T] of `lines`, each between `prefix` and `suffix`."""
        id_lists = [[*prefix, *ids, *suffix] for ids in m_refnet.tokenizer.encode(lines)]
        padded = IndexedDataset.from_lists(id_lists).pad_batch(np.arange(len(id_lists)))
        return torch.from_numpy(padded).to(m_refnet.device)

    def record_anchor_usage(name, gamma):
        """Record the two statistics of collapse for the local coordinates `gamma` [N, C]."""
        usage = {
            "anchors": gamma.size(1),
            "favourites": len(gamma.argmax(dim=1).unique()),
            "sharing": torch.special.entr(gamma).sum(dim=1).mean().exp().item(),
        }
        chapter.record(name, corpus, "test", experiment="use", **usage)

    with torch.no_grad():
        m_coding = m_refnet.model.decoder.adapter.local_coding
        test_vectors = m_refnet.model.embed_sentences(encode_batch(sources[:400]))
        example_vectors = m_refnet.model.embed_sentences(encode_batch(EXAMPLES))
        record_anchor_usage("M-RefNet", m_coding(test_vectors).cpu())

        gammas = []
        hook = b_refnet.model.decoder.adapter.local_coding.register_forward_hook(
            lambda module, inputs, gamma: gammas.append(gamma)
        )
        b_refnet.translate(sources[:100], beam=1)
        hook.remove()
        record_anchor_usage("B-RefNet", torch.cat(gammas).cpu())

        # On the CPU, because MPS has no float64.
        vectors = {"test": test_vectors, "anchors": m_coding.anchors, "ours": example_vectors}
        vectors = {key: value.cpu() for key, value in vectors.items()}
        centered = vectors["test"] - vectors["test"].mean(dim=0)
        components = torch.linalg.svd(centered, full_matrices=False).Vh[:2].T  # [D, 2]
        projections = {
            key: (value @ components).double().round(decimals=3).T.tolist()
            for key, value in vectors.items()
        }
        nearest = torch.cdist(vectors["ours"], vectors["anchors"]).argmin(dim=1).tolist()
    chapter.record("map", corpus, "test", experiment="map", nearest=nearest, **projections)

chapter.show_recorded_scores("use", "anchors", "favourites", "sharing")
row = chapter.recorded_rows("map")["map"]
figure, axes = plots.create_figure(height=3.8)
axes.plot(*row["test"], ".", color=plots.GREY, alpha=0.35, label="test sentences")
axes.plot(*row["anchors"], "^", color=plots.ORANGE, label="anchors")
axes.plot(*row["ours"], "o", color=plots.BLUE, label="our sentences")
for number, point in enumerate(zip(*row["ours"], strict=True), start=1):
    axes.annotate(number, point, (5, 3), textcoords="offset points")
axes.set(xlabel="first principal component", ylabel="second principal component")
figure.legend(loc="outside upper center", ncols=3)
chapter.show(
    figure,
    "anchors",
    "Recorded. The anchors have not collapsed, but they would look spread out without fitting too.",
    alt="A scatter plot of 400 sentence vectors in two dimensions, with 100 anchors among them "
    "and eight numbered sentences.",
)
table(
    [
        {"number": index + 1, "sentence": EXAMPLES[index], "nearest anchor": anchor}
        for index, anchor in enumerate(row["nearest"])
    ],
    "Recorded. Consecutive sentences form pairs with a common topic.",
)

# %% [markdown]
# Neither has collapsed. Nearly every one of M-RefNet's anchors has the largest weight for some
# sentence, and B-RefNet uses half of its anchors, about two at a time.
#
# That is all that the picture shows. It is *not* evidence that fitting worked. The anchors are
# initialized to the vectors of random training sentences, so they would look spread out with no
# fitting at all, as on our arc. We did not record these statistics before fitting. Nor are the
# anchors topics: of our four pairs, only the one about children in water shares its nearest anchor.
#
# B-RefNet is easier to inspect. Its prediction is a vector in the embedding space, so we can list
# the tokens whose embeddings are most similar to it. Here are its suggestions at each step of a
# sentence with two rare words: *accordion* and *tunnel* each occur about 40 times in the 29,000
# training pairs.

# %% tags=["hide-input"]
SOURCE = "Ein Mann spielt Akkordeon in einem Tunnel."
TARGET = "A man plays the accordion in a tunnel."
if chapter.scale != "toy":
    model, to_tokens = b_refnet.model, b_refnet.tokenizer.convert_ids_to_tokens
    with torch.no_grad():
        decoder_input_ids = encode_batch([TARGET], prefix=[BOS], suffix=[])[:, :-1]
        steps = model.unroll_decoder(model.start(encode_batch([SOURCE])), decoder_input_ids)
        token_ids = model.head.active_token_ids
        embeddings = nn.functional.normalize(model.target_embedding.embed_scaled(token_ids))
    samples = []
    for token, step in zip(to_tokens(*b_refnet.tokenizer.encode([TARGET])), steps, strict=True):
        similarities = embeddings @ step.hidden_states[-1][0]
        suggestions = to_tokens(token_ids[similarities.topk(4).indices].tolist())
        samples.append({"next token": token, "suggestions": " ".join(suggestions)})
    chapter.record_samples(samples)

table(chapter.recorded()["samples"], f"Recorded, for '{SOURCE}'")

# %% [markdown]
# For common words it works as a dictionary should: *man*, with *guy* and *male* behind it. For
# *accordion* and *tunnel*, where a dictionary would be of use, its suggestions are nonsense. So the
# mechanism runs, and this one sentence suggests why it gains nothing. The prediction is computed
# from just what the decoder already has, and was learnt from the same pairs. It is a second opinion
# with no new evidence.
#
# ## Document-level translation
#
# The preceding sentences *are* new evidence. **Document-level translation** conditions the
# translation $y^{(k)}$ of sentence $k$ on the earlier source sentences, the earlier translations,
# or both:
#
# $$
# p\big(y^{(k)} \mid x^{(k)}, x^{(<k)}, y^{(<k)}\big)
# $$
#
# Two phenomena need it most. One is **anaphora**: a word such as *it* refers to something that was
# mentioned earlier, its antecedent. The other is **lexical cohesion**: a term that has several
# correct translations should get the same one throughout a document. RefNet's paper compares
# against a model for each of these two sources of context, and we build both.
#
# ### CS-NMT: a hierarchical encoder
#
# **CS-NMT**, for cross-sentence context (Wang et al. 2017), summarizes the preceding *source*
# sentences with a **hierarchical encoder**. One GRU runs over the tokens of each sentence $i$, and
# its last hidden state $r_i$ represents that sentence. A second GRU runs over those
# representations, and its last hidden state $d$ represents the document so far:
#
# $$
# d_i = \operatorname{GRU}(r_i, d_{i-1}), \qquad d_0 = 0
# $$
#
# Most target tokens do not need the document. So a **context gate**, a vector of values between 0
# and 1 from the sigmoid $\sigma$, decides at each step how much of each component to let through:
#
# $$
# z_t = \sigma\big(W_z [e_{t-1}; s_{t-1}; c_t] + b_z\big), \qquad g_t = z_t \odot d
# $$
#
# The paper's best variant also initializes the encoder and the decoder from $d$. Ours does not.

# %% tags=["hide-input"]
chapter.show(
    diagrams.draw_cs_nmt(),
    "cs_nmt",
    "CS-NMT compresses the preceding source sentences into one vector, and gates it at each step.",
    alt="Two preceding sentences each pass through a sentence RNN, and then a document RNN. The "
    "document state is multiplied by a gate and added to the input of the decoder's cell.",
)


# %%
def compute_document_context(adapter, sentences, y, s, c):
    """Return g [N, D], given the embeddings [S, D] of each of the preceding `sentences`."""
    document_state = torch.zeros(y.size(1))
    for embeddings in sentences:
        hidden_states, _ = adapter.sentence_rnn(embeddings)  # [S, D]
        document_state = adapter.document_rnn(hidden_states[-1], document_state)  # [D]
    gate = adapter.gate(torch.cat([y, s, c], dim=1)).sigmoid()  # [N, D]
    return gate * document_state


cs_adapter = document_context.CrossSentenceAdapter(model_settings.CrossSentenceSettings(width=16))
sentences = [torch.randn(7, 16), torch.randn(4, 16)]
state = torch.zeros(1, 16)
for embeddings in sentences:
    src_mask = torch.ones(1, len(embeddings), dtype=torch.bool)
    state = cs_adapter.update_document_state(state, embeddings[None], src_mask)
expected, _ = cs_adapter.compute_context(y, s, c, state)
torch.testing.assert_close(compute_document_context(cs_adapter, sentences, y, s, c), expected)

# %% [markdown]
# ### CC-NMT: a continuous cache
#
# **CC-NMT** (Tu et al. 2018) remembers the preceding *translations*, in a **continuous cache**. It
# is a relative of chapter 12's neural cache for language models: a small key-value store that is
# searched by similarity. Each of its 25 slots belongs to one recently generated token. The key
# $k_i$ is the context vector at the step that generated the token, which says what was being
# translated. The value $o_i$ is the decoder's hidden state at that step, which says how.
#
# At each step, the current context vector is the query of a dot-product attention over the slots:
#
# $$
# m_t = \sum_i \operatorname{softmax}_i(c_t^\top k_i) \; o_i
# $$
#
# For example, let *Bank* be cached with the key $(2, 0)$ and *Fluss* with $(0, 2)$. When *bank*
# comes up again with $c_t = (2, 0)$, the scores are 4 and 0, and the weights 0.98 and 0.02. So
# $m_t$ is almost exactly the hidden state that generated *Bank* last time. A gate then interpolates
# between the decoder's own state and the retrieved one:
#
# $$
# z_t = \sigma\big(W_z [s_t; c_t; m_t] + b_z\big),
# \qquad \tilde s_t = (1 - z_t) \odot s_t + z_t \odot m_t
# $$
#
# The output layer uses $\tilde s_t$ in place of $s_t$, which raises the probability of *Bank* over
# its synonyms. The next step still receives $s_t$. The base is frozen and only the gate is trained,
# from a bias of $-3$, so that it starts nearly closed. We have not checked the exact form of the
# score and the gate against the paper.

# %% tags=["hide-input"]
chapter.show(
    diagrams.draw_cc_nmt(),
    "cc_nmt",
    "CC-NMT retrieves the hidden states of earlier steps that had a similar context vector. The "
    "gate, z in the text, is λ here.",
    alt="A cache of four tokens, each with a key and a value, is queried by the context vector. A "
    "gate mixes the retrieved value with the decoder's hidden state before the softmax.",
)

# %% [markdown]
# The cache is updated after each sentence. A token that already has a slot averages its new key and
# value with the old ones. Any other token takes a free slot or, if there is none, evicts the least
# recently used one. A Python dictionary keeps its insertion order, which is all that we need.


# %%
def update_cache(cache, token, key, value, slot_count):
    """Store `key` and `value`, each [D], in the dictionary `cache` under `token`."""
    if token in cache:
        old_key, old_value = cache.pop(token)
        key, value = (old_key + key) / 2, (old_value + value) / 2
    elif len(cache) == slot_count:
        del cache[next(iter(cache))]  # the least recently used
    cache[token] = key, value


def look_up_cache(cache, gate_layer, s, c):
    """Return the hidden states `s` [N, D], mixed with the values that `c` [N, D] retrieves."""
    if not cache:
        return s
    keys = torch.stack([key for key, _ in cache.values()])  # [slots, D]
    values = torch.stack([value for _, value in cache.values()])
    retrieved = (c @ keys.T).softmax(dim=1) @ values  # [N, D]
    gate = gate_layer(torch.cat([s, c, retrieved], dim=1)).sigmoid()
    return (1 - gate) * s + gate * retrieved


tokens = torch.tensor([20, 21, 20, 22, 23, 22])
keys, values = torch.randn(2, len(tokens), 16)
cache = {}
for token, key, value in zip(tokens.tolist(), keys, values, strict=True):
    update_cache(cache, token, key, value, slot_count=3)
assert list(cache) == [20, 23, 22]  # 21 was evicted

cache_settings = model_settings.ContinuousCacheSettings(width=16)
cc_adapter = document_context.ContinuousCacheAdapter(cache_settings)
entries = torch.cat([keys, values], dim=1)
slots = document_context.fill_cache_slots(tokens[None], entries[None], slot_count=3)
expected = cc_adapter.transform_output(s, c, slots.expand(len(s), -1, -1))
torch.testing.assert_close(look_up_cache(cache, cc_adapter.gate, s, c), expected)

# %% [markdown]
# The library keeps the slots in a tensor, one cache for each sentence of a batch, and rebuilds them
# from the last `history` sentence pairs. In training those hold the references, and at inference
# the model's own translations. So CC-NMT must translate a document in order: the library translates
# the first sentences of all documents together, then all the second ones, and so on. CS-NMT needs
# only the sources, and has no such constraint. In files, a blank line ends a document.
#
# ## Experiment: translating pronouns
#
# BLEU is a poor instrument here. If one token in a hundred depends on another sentence, getting all
# of those right hardly moves it. So we use a **targeted evaluation**: a test set in which a known
# token needs the context, scored by accuracy on that token alone. Our toy grammar generates
# documents in which every second sentence starts with a pronoun, with the three genders equally
# likely.

# %%
table([{"English": en, "German": de} for en, de in toy.documents(1, "test")[0]])

# %% [markdown]
# We train a sentence-level base for 120 updates, and extend it in both ways, with one sentence of
# history. The comparison is not an equal one. CS-NMT gets 200 further updates of all its
# parameters, and CC-NMT only 60, of its gate alone.
#
# **Predict before you read on.** What accuracy can the base reach? Which of the two extensions will
# find the gender?


# %%
def build_documents(document_count, split):
    """Return the pairs of toy documents, with a boundary after each document."""
    documents = toy.documents(document_count, split)
    return [pair for document in documents for pair in (*document, DOCUMENT_BOUNDARY)]


def measure_pronoun_accuracy(run, pairs):
    """Return the fraction of sentences starting with "It" whose first German word is correct."""
    hypotheses = run.translator().translate([english for english, _ in pairs], beam=1)
    is_correct = [
        hypothesis.split()[0] == german.split()[0]
        for hypothesis, (english, german) in zip(hypotheses, pairs, strict=True)
        if english.startswith("It ")
    ]
    return np.mean(is_correct)


document_corpus = Corpus(
    "en",
    "de",
    train=build_documents(500, "train"),
    valid=build_documents(5, "valid"),
    test=build_documents(100, "test"),
)
sentence_pairs = [pair for pair in document_corpus.train if pair != DOCUMENT_BOUNDARY]
sentence_corpus = replace(document_corpus, train=sentence_pairs)
settings = TINY | VALIDATE_ONCE | {"steps": 120}
sentence_run = chapter.train(sentence_corpus, preset="bahdanau", subword_type="bpe", **settings)

settings |= {"init": sentence_run.directory, "history": 1, "learning_rate": 0.03}
document_runs = {
    "sentence-level base": sentence_run,
    "CS-NMT": chapter.train(document_corpus, preset="cs-nmt", **settings | {"steps": 200}),
    "CC-NMT": chapter.train(document_corpus, preset="cc-nmt", **settings | {"steps": 60}),
}
accuracies = {
    name: measure_pronoun_accuracy(run, document_corpus.test) for name, run in document_runs.items()
}
assert accuracies["sentence-level base"] < 0.45 and accuracies["CS-NMT"] > 0.8

# %% tags=["hide-input"]
figure, axes = plots.create_figure(height=1.9)
bars = axes.barh(list(accuracies), list(accuracies.values()), color=plots.SKY)
axes.bar_label(bars, fmt="{:.0%}", label_type="center")
axes.axvline(1 / 3, color=plots.GREY, linestyle=":")
axes.set(xlabel="accuracy on 200 pronouns", xlim=(0, 1.1))
axes.invert_yaxis()
chapter.show(
    figure,
    "pronouns",
    "Computed here, on synthetic documents. Only CS-NMT is clearly above chance, the dotted line.",
    alt="Three bars of pronoun accuracy. The sentence-level base and CC-NMT are near one third, "
    "and CS-NMT is near one.",
)
note("Accuracy: " + ", ".join(f"{name} {value:.0%}" for name, value in accuracies.items()) + ".")

# %% [markdown]
# The base is at chance, as it must be however long it trains. That is why CS-NMT's gain needs no
# control for its extra updates: it can only have come from the preceding sentence.
#
# CC-NMT has not solved the task, but do not conclude that it is the worse model. It had 60 updates
# against 200, and we have tested it only on a task that it is not built for. The cache *repeats* a
# word when its source comes up again, which is lexical cohesion. A pronoun is a different word from
# its antecedent, and nothing in the frozen base is trained to turn the state that generated *Tisch*
# into *Er*. A fair test of the cache would use terms with several translations, each used
# consistently within a document. We have not run one.
#
# ## Scale up
#
# `--scale full` trains both RefNets on WMT14 English-German, with the deep recurrent model DeepLAU
# as their base, as the paper does. We have not run it. On your own files, one command goes through
# all the stages, and resumes in any of them.
#
# ```bash
# nmt train --train pairs.de pairs.en --preset b-refnet --out refnet
# nmt train --train talks.en talks.de --valid dev.en dev.de --preset cs-nmt --out in-context
# nmt translate in-context < documents.en
# ```
#
# ## Limits
#
# Each recorded system is one seed of a small model, and we may have misread the RefNet paper.
# Captions are short and much alike, which leaves a summary of them little to add. Our documents are
# synthetic: half of their sentences need context, and the antecedent is always in the sentence
# before. In real text such cases are rarer and the antecedent may be far away, so the training
# signal is much weaker. We have no result on real documents.
#
# ## Retrieval and long context
#
# Both ideas of this chapter live on, in other forms. The reference stopped being compressed.
# **Nearest-neighbour machine translation** (kNN-MT; Khandelwal et al. 2021) stores the decoder's
# hidden state for every target token of the training data, with that token as its value. At each
# step it retrieves the closest states, and interpolates the distribution of their tokens with the
# model's own. Unlike an anchor, such a store still holds every occurrence of *accordion*, and
# replacing it adapts the model to a new domain without training. Large language models go further,
# and take similar sentences and glossary entries as part of their input, which is called
# **retrieval-augmented generation**.
#
# The document memory stopped being a special module. A Transformer can take several sentences, or a
# whole document, as one sequence, and its ordinary attention finds the antecedent.
#
# So the course ends where it began, with a model that predicts the next token from all that it has
# been given. What you have learnt is how to choose its input, how to train it and decode from it,
# and above all how to find out whether a change has helped.
#
# ## Summary
#
# - Local coordinate coding represents a point as a weighted mean of nearby anchors. M-RefNet
#   attends to anchors, and B-RefNet uses them to predict the next token's embedding.
# - A later training stage is also more training and more parameters. Give the controls the same.
# - Check that a mechanism runs before you judge it, and ask what the check would show without it.
# - Anaphora and lexical cohesion need the document. CS-NMT encodes earlier sources, and CC-NMT
#   caches earlier translations.
# - An effect on a few tokens needs a targeted evaluation, on the task that the model is built for.
#
# ## Exercises
#
# 1. **Pencil.** A cache with two slots is given the tokens A, B, A and C. What does it hold?
# 2. **One anchor.** Show that with a single anchor, B-RefNet's prediction is a linear regression.
# 3. **The majority baseline.** What fraction of our test pronouns would a model get right if it
#    always generated the commonest one of the training documents?
# 4. **No fitting.** Initialize 100 anchors to random points of a Gaussian cloud in 128 dimensions.
#    Without training, how many have the largest weight for at least one of 400 other points?
# 5. **Open.** What would CC-NMT need in order to find the gender?
#
# Worked answers are in the [solutions](solutions/21_reference_networks.py).
#
# ## Reading
#
# - Fu, Liu and Sun (2019),
#   [*Reference Network for Neural Machine Translation*](https://aclanthology.org/P19-1287/). Read
#   it against our equations, which we could not check.
# - Wang, Tu, Way and Liu (2017), [*Exploiting Cross-Sentence Context for Neural Machine
#   Translation*](https://aclanthology.org/D17-1301). The hierarchical encoder, and several ways to
#   use its state.
# - Tu, Liu, Shi and Zhang (2018), [*Learning to Remember Translation History with a Continuous
#   Cache*](https://arxiv.org/abs/1711.09367). The cache, evaluated on real documents.
# - Khandelwal, Fan, Jurafsky, Zettlemoyer and Lewis (2021),
#   [*Nearest Neighbor Machine Translation*](https://arxiv.org/abs/2010.00710). Retrieval from the
#   uncompressed training data.

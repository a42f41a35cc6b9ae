# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Solutions 10: data parallelism and the cost of training
#
# These answer the exercises of [chapter 10](../10_many_gpus_and_the_bill.py). Costs on this page
# are estimates, and none was measured on a GPU. Scores are computed here, on the synthetic toy
# corpus.

# %%
import torch

from nmt_core import cost
from nmt_core.course import Chapter, table
from nmt_core.models.transformer import count_transformer_flops
from nmt_core.settings.models import TransformerSettings
from nmt_core.settings.paper_presets import PAPER_PRESETS

chapter = Chapter("10_many_gpus_and_the_bill")

# %% [markdown]
# ## 1. Pencil
#
# With $D = 2$ and $F = 4$, the chapter's formulas become
# $\text{attn}(n_q, n_k) = 16 n_q + 16 n_k + 8 n_q n_k$ and $\text{ffn}(n) = 32 n$.
#
# | Part | FLOPs |
# |---|---|
# | encoder self-attention, attn(3, 3) | 168 |
# | encoder feed-forward, ffn(3) | 96 |
# | decoder self-attention, attn(2, 2) | 96 |
# | cross-attention, attn(2, 3) | 128 |
# | decoder feed-forward, ffn(2) | 64 |
# | output layer, $2 T D V$ | 80 |
#
# That makes 632, and training on the pair would take three times as many.

# %%
settings = TransformerSettings(2, 1, 1, feed_forward=4, heads=1)
assert count_transformer_flops(settings, 10, 3, 2) == 168 + 96 + 96 + 128 + 64 + 80 == 632

# %% [markdown]
# ## 2. Communication time
#
# The all-reduce takes $2 \frac{R - 1}{R} \cdot b P / \beta$ seconds, with $R = 16$, $b = 4$ and
# $\beta = 10^{10}$. The time to compute an update is the run's estimated time over its number of
# updates.

# %%
rows, ratios = [], {}
for preset in ("wmt14-big", "wmt20"):
    estimate = cost(preset=preset, gpu="h100", gpus=16)
    compute_seconds = 3600 * estimate.wall_hours / PAPER_PRESETS[preset].settings["steps"]
    all_reduce_seconds = 2 * (15 / 16) * 4 * estimate.parameters / 10e9
    ratios[preset] = all_reduce_seconds / compute_seconds
    rows.append(
        {
            "preset": preset,
            "computation": f"{compute_seconds:.3f} s",
            "all-reduce": f"{all_reduce_seconds:.3f} s",
        }
    )
table(rows, "Estimated, for one update.")
assert ratios["wmt14-big"] > 10 and ratios["wmt20"] < 2

# %% [markdown]
# With 25,000 tokens an update, sixteen such GPUs would do little but wait. Twenty times the batch
# brings the two times near each other. The size of the model hardly matters, since both times are
# proportional to $P$. This is why the GPUs of one machine have much faster links, and why runs
# across machines use very large batches.
#
# ## 3. A budget
#
# A plan is a dictionary of jobs, and the options outside it apply to them all.

# %%
big_usd = cost(preset="wmt14-big", gpu="a100").usd
base_usd = cost(preset="wmt14-base", gpu="a100").usd
base_count = int((500 - big_usd) // base_usd)
plan = {"big": {"preset": "wmt14-big"}, "base": {"preset": "wmt14-base", "models": base_count}}
total = cost(plan, gpu="a100", gpus=8)
print(f"{base_count} base models; {total.usd:.0f} USD in all")
assert 500 - base_usd < total.usd <= 500

# %% [markdown]
# At half the assumed MFU everything costs twice as much, so calibrate before you spend it all.
#
# ## 4. Clip first?
#
# The replicas stay equal, because every rank still receives the same sum. That makes the mistake
# hard to see. But clipping is not linear, so the sum of clipped gradients is not the clipped sum.
# Take $g_0 = (3, 0)$ and $g_1 = (0, 1)$.


# %%
def clip_gradient(gradient, max_norm=1.0):
    """Return `gradient`, scaled down if necessary to the norm `max_norm`."""
    return gradient * min(1.0, max_norm / gradient.norm().item())


gradients = torch.tensor([[3.0, 0.0], [0.0, 1.0]])  # [R, P]
clipped_after = clip_gradient(gradients[0] + gradients[1])
clipped_before = clip_gradient(gradients[0]) + clip_gradient(gradients[1])
print(f"after the all-reduce: {clipped_after}; before it: {clipped_before}")
assert clipped_before.norm() > 1.4

# %% [markdown]
# The result points in another direction, and its norm can reach $R$. A run would change whenever
# its world size did. Whatever is not linear in the gradient, such as clipping or Adam, belongs
# after the all-reduce.
#
# ## 5. Open
#
# We give each width as many updates as the same number of FLOPs will buy.

# %%
FLOP_BUDGET, BATCH_TOKENS = 4e10, 1024
corpus = chapter.corpus("toy", "de", "en")
runs = {}
for width in (16, 48, 144):
    options = {"width": width, "feed_forward": 2 * width, "encoder_layers": 2, "decoder_layers": 1}
    flops_per_token = 3 * count_transformer_flops(TransformerSettings(**options), 400, 15, 15) / 15
    steps = round(FLOP_BUDGET / (BATCH_TOKENS * flops_per_token))
    options |= {"steps": steps, "valid_every": steps, "batch_tokens": BATCH_TOKENS}
    runs[f"width {width}"] = chapter.train(corpus, dropout=0.0, subword_type="bpe", **options)
rows = chapter.evaluate("budget", runs, corpus, "valid")
chapter.show_scores(rows, "parameters", "steps")
assert rows["width 144"]["bleu"] < max(rows["width 16"]["bleu"], rows["width 48"]["bleu"])

# %% [markdown]
# The wider models have hardly begun when so small a budget ends. One budget and one seed cannot say
# more than that. Hoffmann et al. (2022) repeat the experiment for language models at many budgets,
# and report that the best size grows with the budget, about as fast as the number of tokens does.

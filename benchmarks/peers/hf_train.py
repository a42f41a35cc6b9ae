"""Train with transformers in a minimal loop, without its Trainer: JOB DIRECTORY [OUTPUT]."""

import json
import random
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from transformers import get_linear_schedule_with_warmup

from benchmarks.peers.hf_model import EOS, PAD, UNK, build_pegasus_model

job = json.loads(sys.argv[1])
directory = Path(sys.argv[2])
vocabulary = ["", "", "", "", *(directory / "vocab.txt").read_text("utf-8").split("\n")[:-1]]
token_to_id = {token: token_id for token_id, token in enumerate(vocabulary)}


def read_token_ids(name: str) -> list[Tensor]:
    lines = (directory / name).read_text("utf-8").split("\n")[:-1]
    return [
        torch.tensor([*(token_to_id.get(token, UNK) for token in line.split()), EOS])
        for line in lines
    ]


def pad_batch(rows: list[Tensor]) -> Tensor:
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PAD)


def iter_batches() -> Iterator[tuple[Tensor, Tensor]]:
    pairs = list(zip(read_token_ids("train.de"), read_token_ids("train.en"), strict=True))
    while True:
        random.shuffle(pairs)
        pairs.sort(key=lambda pair: (max(map(len, pair)), len(pair[1])), reverse=True)
        offsets = [0]
        while offsets[-1] < len(pairs):
            offsets.append(offsets[-1] + job["batch_tokens"] // max(map(len, pairs[offsets[-1]])))
        for i in random.sample(range(len(offsets) - 1), len(offsets) - 1):
            batch = pairs[offsets[i] : offsets[i + 1]]
            yield (
                pad_batch([source for source, _ in batch]),
                pad_batch([target for _, target in batch]),
            )


random.seed(1)
torch.manual_seed(1)
model = build_pegasus_model(job, len(vocabulary), job["dropout"]).train()
optimizer = torch.optim.AdamW(model.parameters(), job["learning_rate"], (0.9, 0.98), fused=True)
schedule = get_linear_schedule_with_warmup(optimizer, job["warmup"], job["steps"])
progress = []  # the time and token count before each update
token_count = 0
for _, (source, target) in zip(range(job["steps"]), iter_batches(), strict=False):
    progress.append((time.monotonic(), token_count))
    decoder_input_ids = model.prepare_decoder_input_ids_from_labels(target)
    logits = model(source, source != PAD, decoder_input_ids, use_cache=False).logits
    torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), target.flatten(), ignore_index=PAD, label_smoothing=0.1
    ).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
    token_count += int((target != PAD).sum())
end_time = time.monotonic()

if len(sys.argv) > 3:
    sources = read_token_ids("valid.de")
    lines = []
    for start in range(0, len(sources), 64):
        source = pad_batch(sources[start : start + 64])
        rows = model.eval().generate(source, attention_mask=source != PAD, max_new_tokens=80)
        lines += [" ".join(vocabulary[i] for i in row) + "\n" for row in rows.tolist()]
    Path(sys.argv[3]).write_text("".join(lines), "utf-8")
start_time, _ = progress[0]
warm_time, warm_token_count = progress[5]
print((token_count - warm_token_count) / (end_time - warm_time), end_time - start_time)

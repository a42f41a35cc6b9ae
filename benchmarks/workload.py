"""The job that every toolkit is given: Multi30k German-English, tokenized in advance."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from benchmarks.environments import WORK_DIRECTORY
from nmt_core.data.corpora import load_corpus
from nmt_core.data.tokenizer import EOS, SentencePieceTokenizer


@dataclass(frozen=True)
class TrainingJob:
    """A pre-LN Transformer with tied embeddings, AdamW, label smoothing 0.1, and the same dropout
    on residuals, attention and activations. The defaults are the reference model."""

    steps: int
    width: int = 256
    feed_forward: int = 1024
    encoder_layers: int = 3
    decoder_layers: int = 3
    dropout: float = 0.1
    batch_tokens: int = 2200  # with padding
    learning_rate: float = 0.001
    warmup: int = 100
    vocab_size: int = 8000
    subword_type: str = "bpe"
    recurrent: bool = False  # instead: LSTMs with Luong's general attention and input feeding


def prepare_tokenized_corpus(job: TrainingJob) -> Path:
    """Return a directory of space-separated tokens (train.de, valid.en) and `job`'s vocabulary."""
    directory = WORK_DIRECTORY / f"multi30k-{job.subword_type}-{job.vocab_size}"
    if not (directory / "subwords.model").exists():
        directory.mkdir(parents=True, exist_ok=True)
        corpus = load_corpus("multi30k", "de", "en")
        lines = (line.strip() for pair in corpus.train for line in pair)
        tokenizer = SentencePieceTokenizer.train(lines, job.vocab_size, job.subword_type)
        for split, pairs in (("train", corpus.train), ("valid", corpus.valid)):
            for language, side in zip(("de", "en"), zip(*pairs, strict=True), strict=True):
                encoded = tokenizer.encode([" ".join(line.split()) for line in side])
                _write_lines(
                    directory / f"{split}.{language}",
                    [" ".join(tokenizer.convert_ids_to_tokens(ids)) for ids in encoded],
                )
        vocabulary = tokenizer.convert_ids_to_tokens(range(EOS + 1, len(tokenizer)))
        _write_lines(directory / "vocab.txt", vocabulary)
        _write_lines(
            directory / "vocab.counts", [f"{token}\t1" for token in vocabulary if token.strip()]
        )
        (directory / "subwords.model").write_bytes(tokenizer.model)
    return directory


def create_scratch_directory(name: str) -> Path:
    """Return the scratch directory `name`, emptied."""
    directory = WORK_DIRECTORY / "scratch" / name
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    return directory


def _write_lines(path: Path, lines: list[str]) -> None:
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")

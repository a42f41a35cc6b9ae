"""Run the bundled models, then train, score and plot: `python -m nmt_core.course.quickstart`."""

import sys
from pathlib import Path

from nmt_core.course import plots
from nmt_core.course.cache import get_runs_directory, train_cached
from nmt_core.course.display import show_figure, table
from nmt_core.data.corpora import load_corpus
from nmt_core.evaluation.scores import score
from nmt_core.inference.translator import Translator

ATTENTION_SOURCE = "The woman knows that the child bought a red lamp."
EXAMPLE_SOURCES = [
    "Where is the station?",
    "I would like a cup of tea.",
    "We missed the last train.",
]


def show_bundled_translations() -> None:
    german = Translator.load("en-de").translate(EXAMPLE_SOURCES)
    round_trip = Translator.load("de-en").translate(german)
    headings = ("English", "bundled en-de", "and back by de-en")
    rows = zip(EXAMPLE_SOURCES, german, round_trip, strict=True)
    table([dict(zip(headings, row, strict=True)) for row in rows])


def main() -> None:
    show_bundled_translations()
    print("Now a model of your own, trained from scratch on a toy corpus:", flush=True)

    runs_directory = get_runs_directory(Path())
    corpus = load_corpus("toy")
    settings = {"steps": 400, "width": 64, "subword_type": "bpe", "valid_every": 80, "seed": 1}
    run = train_cached(runs_directory / "cache", corpus, **settings)
    translator = run.translator()
    sources, references = zip(*corpus.test, strict=True)
    hypotheses = translator.translate(sources)

    print()
    short_examples = [
        {"English": source, "the model's German": hypothesis}
        for source, hypothesis in zip(sources, hypotheses, strict=True)
        if len(source) < 45
    ]
    table(short_examples[:5])
    result = score(hypotheses, references, "de")
    print(f"On {len(sources)} unseen synthetic sentences: {result}\n{result.bleu_signature}\n")

    attention = translator.attention(ATTENTION_SOURCE)
    weights = attention.weights.mean(axis=(0, 1))
    figure = plots.plot_attention(attention.source, attention.target, weights)
    caption = "Cross-attention weights of each target token, averaged over layers and heads."
    show_figure(figure, runs_directory / "attention.png", caption)
    command = f"{sys.executable} -m nmt_core translate {run.directory}"
    print(f'Try it: echo "{ATTENTION_SOURCE}" | {command}')


if __name__ == "__main__":
    main()

"""Mapping word embeddings into a translation model, for tokens absent from its training pairs."""

from pathlib import Path
from typing import Any

import torch

from nmt_core.data.arguments import parse_path
from nmt_core.data.preprocessing import PreprocessedCorpus
from nmt_core.errors import UserError
from nmt_core.files import PathLike, create_directory_atomically
from nmt_core.models.serialization import ModelBundle
from nmt_core.models.word_bundle import WordFolder
from nmt_core.settings.features import Feature, require_feature
from nmt_core.training.embedding_mapping import EmbeddingPairs, train_embedding_map
from nmt_core.training.run import Run

MIN_TOKEN_COUNT = 5  # occurrences in the source text, for a token to be an anchor of the mapping
MIN_ANCHOR_COUNT = 10


def adopt_words(run: PathLike, vectors: PathLike, out: PathLike, **weights: Any) -> Path:
    """Copy a translation model, giving unseen tokens mapped embeddings; return the new directory.

    Args:
        run: The directory of a translation run, with its preprocessed training data.
        vectors: A word-level model that was trained on text split into that model's subwords.
        out: The output directory, which must be new.
        **weights: Options of the mapping: `fit` weights the squared error, `adversarial` weights
            the critic's loss, and `steps` is the number of updates.
    """
    run = parse_path(run, "run")
    vectors = parse_path(vectors, "vectors")
    output_directory = Path(parse_path(out, "out"))
    bundle = ModelBundle.load(run)
    require_feature(bundle.model.settings, Feature.TRANSLATION, run)
    corpus = PreprocessedCorpus.load(Run(Path(run)).state_directory)
    word_bundle = WordFolder.load(vectors)
    require_feature(word_bundle.model.settings, Feature.WORD_EMBEDDINGS, vectors)

    embeddings = bundle.model.source_embedding.embed_tokens.weight.data
    vocab_size = len(embeddings)
    tokens = bundle.text.tokenizer.convert_ids_to_tokens(range(vocab_size))
    common_ids = [i for i, token in enumerate(tokens) if token in word_bundle.vocabulary.index]
    source_counts = torch.from_numpy(corpus.source.count_tokens(vocab_size))[common_ids]
    target_counts = torch.from_numpy(corpus.target.count_tokens(vocab_size))[common_ids]
    is_anchor = source_counts >= MIN_TOKEN_COUNT
    if is_anchor.sum() < MIN_ANCHOR_COUNT:
        raise UserError(
            f"{vectors} has embeddings for {int(is_anchor.sum())} of the model's frequent source "
            f"tokens, expected at least {MIN_ANCHOR_COUNT}; train it on text split into the "
            f"model's pieces, such as {tokens[-1]!r}"
        )
    word_embeddings = torch.stack([word_bundle.vector(tokens[i]) for i in common_ids])
    pairs = EmbeddingPairs(word_embeddings, embeddings[common_ids], is_anchor)
    mapped_embeddings = train_embedding_map(pairs, **weights)
    # With tied embeddings, a token seen only in targets has a trained row too.
    is_unseen = source_counts + target_counts == 0
    embeddings[torch.tensor(common_ids)[is_unseen]] = mapped_embeddings[is_unseen]
    with create_directory_atomically(output_directory) as temporary_directory:
        bundle.save(temporary_directory)
    return output_directory

"""The directory of a word-level model: its settings, its vocabulary and its tensors."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from torch import Tensor
from torch.nn.functional import normalize

from nmt_core.data.vocabulary import Vocabulary
from nmt_core.errors import UserError, make_unknown_name_error
from nmt_core.files import PathLike, read_json, wrap_load_errors
from nmt_core.models.migrations import migrate_weights
from nmt_core.models.serialization import VOCABULARY_FILE, WEIGHTS_FILE, read_model, save_model
from nmt_core.settings.features import Feature, require_feature

GRAD_MEAN_SQUARE_PREFIX = "mean_square."


@dataclass(frozen=True)
class WordFolder:
    """A word-level language model or word embeddings, with the vocabulary, in memory.

    Args:
        model: The network or the n-gram model, a `WordModel`.
        vocabulary: The words, in the order of their ids.
        grad_mean_squares: Each parameter's mean squared gradient, for dynamic evaluation.
    """

    model: Any
    vocabulary: Vocabulary
    grad_mean_squares: dict[str, Tensor] = field(default_factory=dict)

    def save(self, directory: Path) -> None:
        """Write the model's files.

        Args:
            directory: The model directory, which is created if it does not exist.
        """
        tensors = self.model.export_tensors()
        for name, mean_square in self.grad_mean_squares.items():
            tensors[GRAD_MEAN_SQUARE_PREFIX + name] = mean_square.cpu()
        words_json = json.dumps(self.vocabulary.words, ensure_ascii=False, indent=2) + "\n"
        files = {VOCABULARY_FILE: words_json.encode()}
        save_model(directory, self.model.settings, tensors, {}, files)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Load a word-level model on the CPU, in evaluation mode.

        Args:
            path: A directory that `train_lm` wrote, or its `Run`.
        """
        directory = Path(path)
        if not (directory / VOCABULARY_FILE).is_file():
            raise UserError(
                f"{directory} is not a word-level model directory: it has no {VOCABULARY_FILE}"
            )
        vocabulary = Vocabulary(read_json(directory / VOCABULARY_FILE))
        with wrap_load_errors(directory / VOCABULARY_FILE):
            vocab_size = len(vocabulary)
        model, tensors, version = read_model(directory, vocab_size)
        mean_squares = {
            name.removeprefix(GRAD_MEAN_SQUARE_PREFIX): tensors.pop(name)
            for name in list(tensors)
            if name.startswith(GRAD_MEAN_SQUARE_PREFIX)
        }
        with wrap_load_errors(directory / WEIGHTS_FILE):
            model.import_tensors(tensors, version, directory / WEIGHTS_FILE)
            mean_squares = migrate_weights(mean_squares, model, version)
        return cls(model.eval(), vocabulary, mean_squares)

    def vector(self, word: str) -> Tensor:
        """Return the embedding [D] of a word.

        Args:
            word: A word of the vocabulary.
        """
        require_feature(self.model.settings, Feature.WORD_EMBEDDINGS)
        if word not in self.vocabulary.index:
            raise make_unknown_name_error("word", word, self.vocabulary.words[:20])
        return self.model.embed_tokens.weight[self.vocabulary.index[word]].detach()

    def nearest(self, *words: str, minus: str | None = None, n: int = 5) -> list[str]:
        """Return the other words with the highest cosine similarity to a query, best first.

        An analogy is `nearest("king", "woman", minus="man")`.

        Args:
            *words: The words whose unit-length embeddings are summed to form the query.
            minus: A word whose unit-length embedding is subtracted from the query.
            n: The number of words to return.
        """
        signs = dict.fromkeys(words, 1)
        if minus:
            signs[minus] = -1
        if not signs:
            raise UserError("nearest expected at least one word, but received none")
        query: Any = sum(sign * normalize(self.vector(word), dim=0) for word, sign in signs.items())
        similarities = normalize(self.model.embed_tokens.weight) @ query
        top_ids = similarities.argsort(descending=True)[: n + len(signs)].tolist()
        candidates = [self.vocabulary.words[token_id] for token_id in top_ids]
        return [word for word in candidates if word not in signs][:n]

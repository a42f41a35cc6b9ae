"""The context of document-level models. A blank line separates documents."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from nmt_core.data.tokenizer import EOS
from nmt_core.settings.models import DocumentContextSettings

DOCUMENT_BOUNDARY = ("", "")
MAX_CONTEXT_SENTENCE_TOKENS = 128  # a longer context sentence is truncated on the left


class DocumentContext:
    """The token ids of the last `settings.history` sentences, which are prepended to a source."""

    def __init__(self, settings: DocumentContextSettings) -> None:
        self.with_targets = settings.context_includes_targets
        self.boundary_count = 0
        self._sentences: deque[list[int]] = deque(maxlen=settings.history)

    @property
    def ids(self) -> list[int]:
        """The context sentences, oldest first, each followed by EOS."""
        return [token_id for sentence in self._sentences for token_id in sentence]

    def add_sentence(self, source: Sequence[int], target: Sequence[int]) -> None:
        """Append the ids `source` to the context, and `target` if it includes targets."""
        ids = [*source[-MAX_CONTEXT_SENTENCE_TOKENS:], EOS]
        if self.with_targets:
            ids += [*target[-MAX_CONTEXT_SENTENCE_TOKENS:], EOS]
        self._sentences.append(ids)

    def iter_context_ids(self, pairs: Iterable[tuple[list[int], list[int]]]) -> Iterator[list[int]]:
        """Yield the context ids of each of `pairs`. An empty source is a document boundary."""
        for source, target in pairs:
            if not source:
                self._sentences.clear()
                self.boundary_count += 1
            yield self.ids
            if source:
                self.add_sentence(source, target)

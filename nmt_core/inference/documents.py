"""Translating documents: the sentences of each in order, with several documents in a batch."""

from collections.abc import Sequence
from itertools import zip_longest

from nmt_core.data.documents import DocumentContext
from nmt_core.inference.engines import Engine, SourceSentence
from nmt_core.search.base import HypothesisLists
from nmt_core.settings.models import DocumentContextSettings
from nmt_core.settings.search import SearchSettings

Document = list[tuple[int, DocumentContext]]  # each sentence's index, and their shared context


class DocumentEngine:
    """Passes each sentence to `engine` with the preceding sentences of its document.

    It serves one input, whose sentences arrive in order. A blank line has no sentences, so a gap
    in their line numbers ends a document, unless the lines in the gap are `copied_lines`.
    """

    def __init__(self, engine: Engine, model_settings: DocumentContextSettings) -> None:
        self.engine = engine
        self.model_settings = model_settings
        self.context = DocumentContext(model_settings)
        self.last_line = 0
        self.copied_lines: set[int] = set()

    def translate_batch(
        self, sentences: Sequence[SourceSentence], settings: SearchSettings
    ) -> HypothesisLists:
        """Return the hypotheses of each of the `sentences`, best first."""
        documents = self._split_documents(sentences)
        if self.model_settings.context_includes_targets:
            return self._translate_sequentially(sentences, documents, settings)
        batch = []
        for document in documents:
            for index, context in document:
                batch.append(sentences[index]._replace(context_ids=context.ids))
                context.add_sentence(sentences[index].ids, [])
        return self.engine.translate_batch(batch, settings)

    def _split_documents(self, sentences: Sequence[SourceSentence]) -> list[Document]:
        """Group `sentences` by document. The first group continues that of the previous call."""
        documents: list[Document] = [[]]
        for index, sentence in enumerate(sentences):
            skipped_lines = range(self.last_line + 1, sentence.line)
            if not self.copied_lines.issuperset(skipped_lines):
                self.context = DocumentContext(self.model_settings)
                documents.append([])
            documents[-1].append((index, self.context))
            self.last_line = sentence.line
        self.copied_lines = {number for number in self.copied_lines if number > self.last_line}
        return documents

    def _translate_sequentially(
        self,
        sentences: Sequence[SourceSentence],
        documents: Sequence[Document],
        settings: SearchSettings,
    ) -> HypothesisLists:
        """Translate one sentence of each document at a time: the next needs its translation."""
        results: HypothesisLists = [[] for _ in sentences]
        for padded_entries in zip_longest(*documents):
            entries = [entry for entry in padded_entries if entry is not None]
            batch = [
                sentences[index]._replace(context_ids=context.ids) for index, context in entries
            ]
            hypothesis_lists = self.engine.translate_batch(batch, settings)
            for (index, context), hypotheses in zip(entries, hypothesis_lists, strict=True):
                results[index] = hypotheses
                if hypotheses:
                    context.add_sentence(sentences[index].ids, hypotheses[0].tokens)
        return results

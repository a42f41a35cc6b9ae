"""N-best reranking: a log-linear combination of the search's score and other models' scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from nmt_core.data.languages import get_base_language
from nmt_core.errors import UserError
from nmt_core.inference.engines import Engine, SourceSentence
from nmt_core.inference.nbest import detokenize
from nmt_core.inference.scoring import score_pairs, score_texts
from nmt_core.models.serialization import ModelBundle, TextConfig
from nmt_core.search.base import Hypothesis, HypothesisLists
from nmt_core.settings.features import Feature
from nmt_core.settings.search import SearchSettings

BACKWARD_FEATURE_NAMES = ("backward", "backward R2L")  # log p(source | translation)


class Candidates(NamedTuple):
    """The N distinct translations of one sentence, in the order of the search."""

    hypotheses: list[Hypothesis]
    texts: list[str]
    features: np.ndarray  # [N, F]


def get_feature_name(scorer: ModelBundle, text: TextConfig, scorer_name: str) -> str:
    """Return the name of the feature that `scorer` computes for the language pair of `text`.

    It is "forward", "backward", "LM" or "masked LM", with " R2L" appended for a right-to-left
    model. If the languages do not match, raise a `UserError` that names `scorer_name`.
    """
    src_lang = get_base_language(text.src_lang)
    tgt_lang = get_base_language(text.tgt_lang)
    scorer_src_lang = get_base_language(scorer.text.src_lang)
    scorer_tgt_lang = get_base_language(scorer.text.tgt_lang)
    settings = scorer.model.settings
    is_translator = settings.supports_feature(Feature.TRANSLATION)
    if is_translator and (scorer_src_lang, scorer_tgt_lang) == (src_lang, tgt_lang):
        name = "forward"
    elif is_translator and (scorer_src_lang, scorer_tgt_lang) == (tgt_lang, src_lang):
        name = "backward"
    elif not is_translator and scorer_tgt_lang == tgt_lang:
        name = "masked LM" if settings.is_masked else "LM"
    else:
        raise UserError(
            f"{scorer_name} has languages {scorer_src_lang}-{scorer_tgt_lang} and cannot score "
            f"{src_lang}-{tgt_lang}: expected a translation model of that pair in either "
            f"direction, or a language model of {tgt_lang}"
        )
    return f"{name} R2L" if scorer.text.right_to_left else name


def compute_mean_log_probs(
    scorer: ModelBundle, sources: Sequence[str], targets: Sequence[str]
) -> np.ndarray:
    """Return log p(target | source) per token [N], in the tokens of `scorer`.

    A language model ignores `sources`.
    """
    text = scorer.text
    target_ids = [text.apply_direction(ids) for ids in text.tokenizer.encode(targets)]
    if scorer.model.settings.supports_feature(Feature.TRANSLATION):
        sources = [text.normalize_source(line) for line in sources]
        source_ids = [text.apply_direction(ids) for ids in text.tokenizer.encode(sources)]
        pairs = list(zip(source_ids, target_ids, strict=True))
        likelihoods = score_pairs(scorer.model, pairs, batch_size=64)
    else:
        likelihoods = score_texts(scorer.model, target_ids)
    return np.array([log_prob / token_count for log_prob, token_count in likelihoods])


@dataclass(frozen=True)
class Reranker:
    """An engine that ranks the `nbest` hypotheses of another by Σ weight × feature."""

    engine: Engine
    text: TextConfig
    scorers: Mapping[str, Sequence[ModelBundle]]  # by feature name; those of one are averaged
    nbest: int
    weights: Mapping[str, float] | None = None  # by feature name; None keeps the search's order

    @property
    def feature_names(self) -> list[str]:
        """The names of the F features."""
        return ["search", *self.scorers, "length"]

    def translate_batch(
        self, sentences: Sequence[SourceSentence], settings: SearchSettings
    ) -> HypothesisLists:
        """Return the hypotheses of each of the `sentences`, ordered by their combined scores."""
        if settings.sampling or not self.weights:
            return self.engine.translate_batch(sentences, settings)
        weights = np.array([self.weights[name] for name in self.feature_names])
        ranked_lists = []
        for candidates in self.generate_candidates(sentences, settings):
            scores = (candidates.features @ weights).tolist()
            rescored = [
                hypothesis._replace(score=score)
                for hypothesis, score in zip(candidates.hypotheses, scores, strict=True)
            ]
            ranked_lists.append(sorted(rescored, key=lambda hypothesis: -hypothesis.score))
        return ranked_lists

    def generate_candidates(
        self, sentences: Sequence[SourceSentence], settings: SearchSettings
    ) -> list[Candidates]:
        """Return the candidates of each of the `sentences`, from a beam of at least `nbest`."""
        beam_size = max(self.nbest, settings.beam)
        hypothesis_lists = self.engine.translate_batch(
            sentences, settings.with_beam_size(beam_size)
        )
        nbest_lists = [self._index_by_text(entries, beam_size) for entries in hypothesis_lists]

        sources: list[str] = []
        translations: list[str] = []
        search_scores = []
        length_ratios = []
        for sentence, nbest_list in zip(sentences, nbest_lists, strict=True):
            sources += [self.text.tokenizer.decode(sentence.ids)] * len(nbest_list)
            for translation, hypothesis in nbest_list.items():
                translations.append(translation)
                search_scores.append(hypothesis.score)
                length_ratios.append(len(hypothesis.tokens) / max(1, len(sentence.ids)))
        scorer_columns = self.compute_scorer_features(sources, translations)
        features = np.array([search_scores, *scorer_columns, length_ratios]).T

        candidates = []
        offset = 0
        for nbest_list in nbest_lists:
            rows = features[offset : offset + len(nbest_list)]
            candidates.append(Candidates(list(nbest_list.values()), list(nbest_list), rows))
            offset += len(nbest_list)
        return candidates

    def compute_scorer_features(
        self, sources: Sequence[str], translations: Sequence[str]
    ) -> list[np.ndarray]:
        """Return a column [N] for each feature in `scorers`, for N `sources` and `translations`."""
        columns = []
        for name, scorers in self.scorers.items():
            if name in BACKWARD_FEATURE_NAMES:
                scores = [compute_mean_log_probs(model, translations, sources) for model in scorers]
            else:
                scores = [compute_mean_log_probs(model, sources, translations) for model in scorers]
            columns.append(np.mean(scores, axis=0))
        return columns

    def generate_line_candidates(
        self, lines: Sequence[str], nbest: int | None = None
    ) -> list[Candidates]:
        """Return up to `nbest` candidates for each of the `lines`, taken as one sentence."""
        sources = [self.text.normalize_source(line) for line in lines]
        sentences = [SourceSentence(ids) for ids in self.text.tokenizer.encode(sources)]
        reranker = replace(self, nbest=nbest or self.nbest)
        return reranker.generate_candidates(sentences, SearchSettings(beam=1))

    def _index_by_text(self, hypotheses: list[Hypothesis], n: int) -> dict[str, Hypothesis]:
        """Return the first `n` distinct texts of `hypotheses`, each with its best hypothesis."""
        by_text: dict[str, Hypothesis] = {}
        for hypothesis in hypotheses:
            by_text.setdefault(detokenize(hypothesis.tokens, self.text.tokenizer), hypothesis)
            if len(by_text) == n:
                break
        return by_text


class Rescorer(Reranker):
    """A reranker in which one scorer alone orders the search's beam."""

    def translate_batch(
        self, sentences: Sequence[SourceSentence], settings: SearchSettings
    ) -> HypothesisLists:
        """Return the hypotheses of each of the `sentences`, in the scorer's order."""
        if settings.sampling:
            raise UserError("--rescore reorders a --beam, and does not go with sampling")
        return super().translate_batch(sentences, settings)

"""Seeded samples of the toy grammar. Scores on them are synthetic, and say little about real text.

A hash of each English sentence assigns it to one split, so no sample of one split, however large
and whatever its seed, shares a sentence with another.
"""

import zlib
from dataclasses import dataclass
from itertools import count, islice
from random import Random

from nmt_core.data.formats import Pair
from nmt_core.data.toy.grammar import Grammar, Phrase, Word
from nmt_core.data.toy.lexicon import DOMAINS
from nmt_core.errors import make_unknown_name_error

_LANGUAGES = ("en", "de")
_SPLIT_BY_HASH = ("train",) * 6 + ("mono",) * 2 + ("valid", "test")


@dataclass(frozen=True)
class Example:
    """A sentence pair with its gold word alignment."""

    english_words: list[str]  # punctuation marks count as words
    german_words: list[str]
    alignment: list[tuple[int, int]]  # (English index, German index), from 0

    @property
    def pair(self) -> Pair:
        """The detokenized (English, German) text."""
        return _detokenize_words(self.english_words), _detokenize_words(self.german_words)


def examples(
    n: int, split: str = "train", *, domain: str = "everyday", seed: int = 0, wording: int = 0
) -> list[Example]:
    """Generate `n` word-aligned sentence pairs.

    Args:
        n: The number of pairs.
        split: "train", "valid", "test" or "mono".
        domain: "everyday" or "office".
        seed: Selects the sample.
        wording: Another value gives the same English with other valid German.
    """
    grammar = _build_grammar(split, domain, seed, wording)
    sentences = (grammar.generate_sentence() for _ in count())
    in_split = (sentence for sentence in sentences if _assign_split(sentence) == split)
    return [_build_example(sentence) for sentence in islice(in_split, n)]


def pairs(
    n: int, split: str = "train", *, domain: str = "everyday", seed: int = 0, wording: int = 0
) -> list[Pair]:
    """Generate `n` (English, German) pairs: the text of `examples` with the same arguments."""
    generated = examples(n, split, domain=domain, seed=seed, wording=wording)
    return [example.pair for example in generated]


def monolingual(n: int, language: str, *, domain: str = "everyday", seed: int = 0) -> list[str]:
    """Generate `n` sentences in `language`, "en" or "de", that are in no parallel split."""
    if language not in _LANGUAGES:
        raise make_unknown_name_error("language", language, _LANGUAGES)
    side = _LANGUAGES.index(language)
    return [pair[side] for pair in pairs(n, "mono", domain=domain, seed=seed)]


def documents(
    n: int, split: str = "train", *, domain: str = "everyday", seed: int = 0
) -> list[list[Pair]]:
    """Generate `n` documents of four (English, German) pairs.

    The second and fourth sentences begin with a pronoun whose antecedent is in the preceding
    sentence. There are few distinct pronoun sentences, so they recur in every `split`.
    """
    grammar = _build_grammar(split, domain, seed, wording=0)
    passages = (grammar.generate_anaphora() for _ in count())
    in_split = (passage for passage in passages if _assign_split(passage[0]) == split)
    return [
        [_build_example(sentence).pair for passage in islice(in_split, 2) for sentence in passage]
        for _ in range(n)
    ]


def _build_grammar(split: str, domain: str, seed: int, wording: int) -> Grammar:
    if split not in _SPLIT_BY_HASH:
        raise make_unknown_name_error("split", split, dict.fromkeys(_SPLIT_BY_HASH))
    if domain not in DOMAINS:
        raise make_unknown_name_error("domain", domain, DOMAINS)
    source_seed = f"{split} {domain} {seed}"
    return Grammar(DOMAINS[domain], Random(source_seed), Random(f"{source_seed} {wording}"))


def _assign_split(sentence: Phrase) -> str:
    english = " ".join(word.text for word in sentence.english)
    return _SPLIT_BY_HASH[zlib.crc32(english.encode()) % len(_SPLIT_BY_HASH)]


def _build_example(sentence: Phrase) -> Example:
    alignment = [
        (sentence.english.index(source), german_index)
        for german_index, word in enumerate(sentence.german)
        for source in word.sources
    ]
    english_words = _capitalize_sentence(sentence.english)
    return Example(english_words, _capitalize_sentence(sentence.german), alignment)


def _capitalize_sentence(words: list[Word]) -> list[str]:
    return [words[0].text.capitalize(), *(word.text for word in words[1:])]


def _detokenize_words(words: list[str]) -> str:
    return " ".join(words).replace(" ,", ",").replace(" .", ".")

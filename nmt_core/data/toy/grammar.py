"""A synchronous grammar that generates an English sentence with its German translation.

It has two random generators. `source_rng` makes every choice that is visible in the English.
`target_rng` makes those that are visible only in the German: synonyms, and adverb fronting. One
source therefore has several correct translations, and no model can score 100 BLEU.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from random import Random
from typing import NamedTuple

from nmt_core.data.toy import lexicon
from nmt_core.data.toy.lexicon import Domain, Noun, Verb

NOMINATIVE, ACCUSATIVE, DATIVE = range(3)
# Indexed by gender, with "p" for the plural, and then by case. "-" is the empty ending.
DEFINITE_ARTICLES = {"m": "der den dem", "f": "die die der", "n": "das das dem", "p": "die die den"}
DEMONSTRATIVE_ENDINGS = {"m": "er en em", "f": "e e er", "n": "es es em", "p": "e e en"}
POSSESSIVE_ENDINGS = {"m": "- en em", "f": "e e er", "n": "- - em", "p": "e e en"}  # also of ein-
WEAK_ADJECTIVE_ENDINGS = {"m": "e en en", "f": "e e en", "n": "e e en", "p": "en en en"}
MIXED_ADJECTIVE_ENDINGS = {"m": "er en en", "f": "e e en", "n": "es es en", "p": "en en en"}
PRONOUNS = {"m": "er", "f": "sie", "n": "es"}
_ZIPF_CUMULATIVE_WEIGHTS = list(accumulate(1 / rank for rank in range(1, 100)))


def _get_inflection(table: dict[str, str], gender: str, case: int) -> str:
    return table[gender].split()[case].strip("-")


@dataclass(eq=False)
class Word:
    """A word. The `sources` of a German word are the English words that it is aligned to."""

    text: str
    sources: tuple["Word", ...] = ()


class Phrase(NamedTuple):
    """The words of a phrase in both languages."""

    english: list[Word]
    german: list[Word]
    gender: str = ""  # of a noun phrase


def join_phrases(*phrases: Phrase) -> Phrase:
    """Concatenate `phrases`, in the same order in both languages."""
    english = [word for phrase in phrases for word in phrase.english]
    german = [word for phrase in phrases for word in phrase.german]
    return Phrase(english, german)


def align_words(english: str, german: str) -> Phrase:
    """Return the phrase of the word `english` and its translation `german`; either may be ""."""
    source = [Word(english)] if english else []
    return Phrase(source, [Word(german, tuple(source))] if german else [])


EMPTY_PHRASE = Phrase([], [])


class Grammar:
    """Generates aligned phrases from the words of `domain`."""

    def __init__(self, domain: Domain, source_rng: Random, target_rng: Random) -> None:
        self.domain = domain
        self.source_rng = source_rng
        self.target_rng = target_rng

    def sample_zipf[T](self, options: Sequence[T]) -> T:
        """Sample one of `options` with a probability proportional to 1 / rank."""
        cumulative_weights = _ZIPF_CUMULATIVE_WEIGHTS[: len(options)]
        return self.source_rng.choices(options, cum_weights=cumulative_weights)[0]

    def sample_bernoulli(self, probability: float) -> bool:
        """Return True with `probability`."""
        return self.source_rng.random() < probability

    def sample_word(self, entries: Sequence[tuple[str, list[str]]], ending: str = "") -> Phrase:
        """Sample an English word from `entries`, and one of its translations with `ending`."""
        english, synonyms = self.sample_zipf(entries)
        return align_words(english, self.target_rng.choice(synonyms) + ending)

    def generate_noun_phrase(
        self, nouns: Sequence[Noun], case: int, singular_only: bool = False
    ) -> Phrase:
        """Return a determiner, an optional adjective and one of `nouns`, inflected for `case`."""
        noun = self.sample_zipf(nouns)
        is_plural = not singular_only and self.sample_bernoulli(0.2)
        gender, singular_form, plural_form = self.target_rng.choice(noun.german)
        if is_plural:
            gender = "p"
            if case == DATIVE and not plural_form.endswith(("n", "s")):
                plural_form += "n"
            head = align_words(noun.english_plural, plural_form)
            determiner = self.sample_zipf(["the", "my", "this"])
        else:
            head = align_words(noun.english, singular_form)
            determiner = self.sample_zipf(["the", "a", "my", "this"])

        adjective = EMPTY_PHRASE
        if self.sample_bernoulli(0.35):
            is_mixed = determiner in ("a", "my")
            endings = MIXED_ADJECTIVE_ENDINGS if is_mixed else WEAK_ADJECTIVE_ENDINGS
            is_person = nouns is self.domain.people
            adjectives = lexicon.PERSON_ADJECTIVES if is_person else lexicon.THING_ADJECTIVES
            adjective = self.sample_word(adjectives, _get_inflection(endings, gender, case))

        next_word = join_phrases(adjective, head).english[0].text
        starts_with_vowel = next_word[0] in "aeiou" and not next_word.startswith("us")
        english, stem, table = {
            "the": ("the", "", DEFINITE_ARTICLES),
            "a": ("an" if starts_with_vowel else "a", "ein", POSSESSIVE_ENDINGS),
            "my": ("my", "mein", POSSESSIVE_ENDINGS),
            "this": ("these" if is_plural else "this", "dies", DEMONSTRATIVE_ENDINGS),
        }[determiner]
        german = stem + _get_inflection(table, gender, case)
        return join_phrases(align_words(english, german), adjective, head)._replace(gender=gender)

    def generate_location(self) -> Phrase:
        """Return a locative prepositional phrase, with "in dem" contracted to "im"."""
        preposition = self.sample_word(lexicon.PREPOSITIONS)
        noun_phrase = self.generate_noun_phrase(self.domain.locations, DATIVE, singular_only=True)
        phrase = join_phrases(preposition, noun_phrase)
        if [word.text for word in phrase.german[:2]] == ["in", "dem"]:
            phrase.german[:2] = [Word("im", tuple(phrase.english[:2]))]
        return phrase

    def generate_predicate(self) -> tuple[Verb, Phrase]:
        """Return a verb and its objects: accusative (70%), dative (15%) or both (15%)."""
        uniform_sample = self.source_rng.random()
        if uniform_sample < 0.7:
            verb = self.sample_zipf(self.domain.verbs)
            return verb, self.generate_noun_phrase(self.domain.things, ACCUSATIVE)
        indirect_object = self.generate_noun_phrase(self.domain.people, DATIVE)
        if uniform_sample < 0.85:
            return self.sample_zipf(lexicon.DATIVE_VERBS), indirect_object
        verb = self.sample_zipf(lexicon.DITRANSITIVE_VERBS)
        direct_object = self.generate_noun_phrase(self.domain.things, ACCUSATIVE)
        return verb, join_phrases(indirect_object, direct_object)

    def conjugate_verb(self, verb: Verb, subject: Phrase, tense: str) -> tuple[Phrase, list[Word]]:
        """Inflect `verb` for `tense` and the number of `subject`.

        Returns the English verbs with the German finite verb, and the German clause-final part.
        """
        is_plural = subject.gender == "p"
        if tense == "modal":
            modal, (singular_form, plural_form) = self.sample_zipf(lexicon.MODALS)
            finite = align_words(modal, plural_form if is_plural else singular_form)
            infinitive = align_words(verb.base, verb.particle + verb.infinitive)
            return Phrase(finite.english + infinitive.english, finite.german), infinitive.german
        if tense == "past":
            finite = align_words(verb.past, "haben" if is_plural else "hat")
        elif is_plural:
            finite = align_words(verb.base, verb.infinitive)
        else:
            finite = align_words(verb.third_person, verb.singular)
        final_text = verb.participle if tense == "past" else verb.particle
        return finite, [Word(final_text, tuple(finite.english))] if final_text else []

    def generate_clause(self, tense: str, subordinate: bool = False) -> Phrase:
        """Return a clause in `tense`: verb-second in German, or verb-final if `subordinate`."""
        subject = self.generate_noun_phrase(self.domain.people, NOMINATIVE)
        verb, objects = self.generate_predicate()
        finite, final_words = self.conjugate_verb(verb, subject, tense)
        location = self.generate_location() if self.sample_bernoulli(0.3) else EMPTY_PHRASE
        adverb = self.sample_word(lexicon.ADVERBS) if self.sample_bernoulli(0.25) else EMPTY_PHRASE
        middle_field = join_phrases(objects, location).german
        if subordinate:
            if tense == "present" and final_words:  # a separable particle rejoins its verb
                finite.german[0].text = final_words.pop().text + finite.german[0].text
            german = subject.german + adverb.german + middle_field + final_words + finite.german
        elif adverb.german and self.target_rng.random() < 0.5:
            german = adverb.german + finite.german + subject.german + middle_field + final_words
        else:
            german = subject.german + finite.german + adverb.german + middle_field + final_words
        return Phrase(join_phrases(subject, finite, objects, location, adverb).english, german)

    def generate_sentence(self) -> Phrase:
        """Return a sentence of one to three clauses."""
        tense = self.sample_zipf(["present", "past", "modal"])
        comma = align_words("", ",")
        if self.sample_bernoulli(0.15):
            speaker = self.generate_noun_phrase(self.domain.people, NOMINATIVE)
            verb = self.sample_zipf(lexicon.REPORTING_VERBS)
            finite, _ = self.conjugate_verb(verb, speaker, "present")
            complement = self.generate_clause(tense, subordinate=True)
            phrases = [speaker, finite, comma, align_words("that", "dass"), complement]
        else:
            phrases = [self.generate_clause(tense)]
            if self.sample_bernoulli(0.12):
                phrases += [align_words("and", "und"), self.generate_clause(tense)]
        if self.sample_bernoulli(0.25):
            conjunction = self.sample_word(lexicon.CONJUNCTIONS)
            phrases += [comma, conjunction, self.generate_clause(tense, subordinate=True)]
        return join_phrases(*phrases, align_words(".", "."))

    def generate_anaphora(self) -> tuple[Phrase, Phrase]:
        """Return two sentences. The second begins with "it", whose antecedent is in the first.

        Its translations er, sie and es are equally frequent.
        """
        gender = self.source_rng.choice("mfn")
        nouns = [
            noun
            for noun in self.domain.things
            if all(synonym_gender == gender for synonym_gender, _, _ in noun.german)
        ]
        subject = self.generate_noun_phrase(self.domain.people, NOMINATIVE)
        verb = self.sample_zipf(self.domain.verbs)
        finite, final_words = self.conjugate_verb(verb, subject, "present")
        antecedent = self.generate_noun_phrase(nouns, ACCUSATIVE, singular_only=True)
        degree = self.sample_word(lexicon.DEGREE_ADVERBS)
        adjective = self.sample_word(lexicon.THING_ADJECTIVES)
        pronoun = align_words("it", PRONOUNS[gender])
        full_stop = align_words(".", ".")
        return (
            join_phrases(subject, finite, antecedent, Phrase([], final_words), full_stop),
            join_phrases(pronoun, align_words("is", "ist"), degree, adjective, full_stop),
        )

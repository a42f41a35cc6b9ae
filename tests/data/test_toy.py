import hashlib
from collections import Counter
from itertools import combinations
from random import Random

import pytest

from nmt_core import score
from nmt_core.data.toy import corpus as toy
from nmt_core.data.toy.grammar import Grammar
from nmt_core.data.toy.lexicon import EVERYDAY, Domain

EXAMPLES = toy.examples(2000)


def test_samples_are_seeded():
    assert toy.pairs(20) == [example.pair for example in EXAMPLES[:20]] != toy.pairs(20, seed=1)


def test_splits_share_no_source():
    splits = [{en for en, _ in toy.pairs(500, split)} for split in ("train", "valid", "test")]
    for a, b in combinations([*splits, set(toy.monolingual(500, "en"))], 2):
        assert not a & b


def test_sentence_lengths_vary_and_word_frequencies_are_zipfian():
    lengths = [len(example.pair[1].split()) for example in EXAMPLES]
    assert min(lengths) >= 4
    assert max(lengths) > 30
    words = Counter(word for example in EXAMPLES for word in example.english_words)
    assert words["man"] > 1.5 * words["woman"] > 5 * words["poet"] > 0


# The declension tables of any German grammar, for "young" and each of man, woman and child.
DECLENSIONS = {
    "the young man": "der junge Mann, den jungen Mann, dem jungen Mann",
    "a young man": "ein junger Mann, einen jungen Mann, einem jungen Mann",
    "this young woman": "diese junge Frau, diese junge Frau, dieser jungen Frau",
    "my young woman": "meine junge Frau, meine junge Frau, meiner jungen Frau",
    "this young child": "dieses junge Kind, dieses junge Kind, diesem jungen Kind",
    "a young child": "ein junges Kind, ein junges Kind, einem jungen Kind",
    "the young children": "die jungen Kinder, die jungen Kinder, den jungen Kindern",
    "my young women": "meine jungen Frauen, meine jungen Frauen, meinen jungen Frauen",
}


@pytest.mark.parametrize("case", range(3))
def test_noun_phrase_agrees_in_gender_number_and_case(case):
    people = EVERYDAY.people[:3]
    grammar = Grammar(Domain(people, [], [], []), Random(0), Random(0))
    phrases = (grammar.generate_noun_phrase(people, case) for _ in range(20_000))
    german = dict(
        [" ".join(word.text for word in side) for side in phrase[:2]] for phrase in phrases
    )
    for english, forms in DECLENSIONS.items():
        assert german[english] == forms.split(", ")[case]


def test_separable_verbs_split_in_main_clauses_and_go_last_in_others():
    verb_forms = set()
    for example in EXAMPLES:
        for i in (i for i, word in enumerate(example.english_words) if word == "brings"):
            positions = [j for source, j in example.alignment if source == i]
            words = tuple(example.german_words[j] for j in positions)
            assert example.german_words[positions[-1] + 1] in (".", ",", "und")
            assert (words == ("mitbringt",)) == ("," in example.german_words[: positions[0]])
            verb_forms.add(words)
    assert verb_forms == {("bringt", "mit"), ("mitbringt",)}


def test_every_word_but_the_comma_is_aligned():
    for example in EXAMPLES:
        assert {i for i, _ in example.alignment} == set(range(len(example.english_words)))
        assert {j for _, j in example.alignment} == {
            j for j, word in enumerate(example.german_words) if word != ","
        }


def test_source_has_several_valid_translations():
    english, german = zip(*toy.pairs(300), strict=True)
    other_english, other_german = zip(*toy.pairs(300, wording=1), strict=True)
    assert english == other_english
    assert 75 < score(other_german, german, "de").bleu < 95


def test_translation_of_a_word_depends_on_domain():
    for domain, german in (("everyday", "Tisch"), ("office", "Tabelle")):
        tables = [de for en, de in toy.pairs(200, domain=domain) if " table" in en]
        assert tables
        assert all(german in sentence for sentence in tables)


def test_pronoun_agrees_with_its_antecedent():
    passages = [
        (document[i][1], document[i + 1][1].split()[0])
        for document in toy.documents(300)
        for i in (0, 2)
    ]
    for noun, pronoun in (("Tisch", "Er"), ("Lampe", "Sie"), ("Buch", "Es")):
        assert {first_word for antecedent, first_word in passages if noun in antecedent} == {
            pronoun
        }
        assert 160 < sum(first_word == pronoun for _, first_word in passages) < 240


def test_samples_equal_those_of_release_0_2_0():
    """The recorded runs and the format fixtures depend on these exact sentences."""
    samples = [toy.pairs(300), toy.documents(20, domain="office")]
    assert hashlib.sha256(repr(samples).encode()).hexdigest()[:16] == "c37eb8e7b2a7bb8b"

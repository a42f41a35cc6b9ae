"""Linguistic test suites, German into English: each item tests one phenomenon."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from nmt_core.data.downloads import fetch_file
from nmt_core.data.toy import corpus as toy
from nmt_core.files import read_json

Verdict = Literal["right", "wrong", "undecided"]
TOY_CUES = {  # the English word that marks a construction; an item tests the next two words
    "Modal verb": r"can|must|will|should",
    "Plural": r"these",
    "Possessive": r"my",
    "Reported speech": r"that",
    "Subordination": r"because|although|while",
}


class Item(NamedTuple):
    """A source sentence, with the rules that judge its translations."""

    category: str
    source: str
    positive_regex: str  # an empty regular expression matches nothing
    negative_regex: str
    accepted: Sequence[str] = ()  # whole translations that the suite's authors have judged
    rejected: Sequence[str] = ()


def _matches_regex(regex: str, translation: str) -> bool:
    return bool(regex) and re.search(regex, translation) is not None


def judge_translation(item: Item, translation: str) -> Verdict:
    """Judge `translation` by the lists of `item` or, if it is in neither, by the two regexes."""
    is_correct = translation in item.accepted
    is_incorrect = translation in item.rejected
    if not (is_correct or is_incorrect):
        is_correct = _matches_regex(item.positive_regex, translation)
        is_incorrect = _matches_regex(item.negative_regex, translation)
    if is_correct == is_incorrect:
        return "undecided"
    return "right" if is_correct else "wrong"


def dfki_suite() -> list[Item]:
    """Load the public part of the test suite of Macketanz et al. (2022)."""
    return [
        Item(
            category=entry["category"].replace("entitiy", "entity"),
            source=entry["source_sentence"],
            positive_regex=entry["positive_regex"],
            negative_regex=entry["negative_regex"],
            accepted=entry["positive_tokens"],
            rejected=entry["negative_tokens"],
        )
        for entry in read_json(fetch_file("dfki-testsuite/de-en/items.json"))["items"]
    ]


def toy_suite(items_per_category: int = 20) -> list[Item]:
    """Build a test suite from the toy grammar, with up to `items_per_category` items of each."""
    pairs = toy.pairs(40 * items_per_category, "test")
    items = []
    for category, cue in TOY_CUES.items():
        category_items = []
        for english, german in pairs:
            if match := re.search(rf" ({cue}) (\w+ \w+)", english):
                negative_regex = rf"^(?!.*{match[0]}).* {match[1]} "
                category_items.append(Item(category, german, match[0], negative_regex))
        items += category_items[:items_per_category]
    return items

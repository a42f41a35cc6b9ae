"""Rule-based sentence splitting, in time linear in the length of the line.

A model trained on single sentences stops at the first full stop, so the translator decodes one
sentence at a time. Ambiguous cases are split: a false boundary costs fluency, but a missed one
loses text.
"""

import re

from nmt_core.data.languages import get_base_language
from nmt_core.data.ordinals import ROMAN_NUMERAL, is_ordinal

CONTEXT_LENGTH = 60  # characters examined on each side of a possible boundary

_FULL_WIDTH_TERMINATORS = "。！？"
_TERMINATOR = re.compile(
    r"[。！？]+"
    r"|(?P<unspaced>[!?])(?=[\u3040-\u30ff\u4e00-\u9fff])"  # ASCII marks in Japanese or Chinese
    r"|(?:[.…؟।॥]|[!?](?![\u3040-\u30ff\u4e00-\u9fff]))+"
)
_SPACES = re.compile(r"\s*")
_WORD = re.compile(r"\w+")
_JAPANESE_PARTICLE = re.compile("と|って|を|の|で(?![もは])")

# Each opening quotation mark, with the marks that close it. The same character opens a quotation
# in one language and closes it in another: „German“, “English”, « French », »German«.
_CLOSING_QUOTES = {
    '"': '"”',
    "„": '“”"',
    "“": '”"',
    "”": "”",
    "«": "»",
    "»": "«»",
    "‹": "›",
    "›": "‹",
}
_QUOTE = re.compile(f"[{''.join(_CLOSING_QUOTES)}]")
_QUOTATION_START = re.compile(r"[\w(\[¿¡…‚‘]")
_CLOSING_BRACKETS = ")]}」』）］】》〉〕’"
_OPENING_MARKS = "\"'“„‘‚«»‹›(["

# Words that begin a sentence, not a name: "He got an A. She did not", "on Main St. The house".
_SENTENCE_START = re.compile(
    r"(The|An?|He|She|It|I|We|You|They|Th[ie]se?|That|There|Then|But|And"
    r"|D(er|ie|as|ann)|Eine?|Er|Sie|Es|Ich|Du|Wir|Aber|Und)[ ']"
)
# Abbreviations that are normally followed by more of their sentence.
_NON_FINAL_ABBREVIATION = re.compile(
    "mr|mrs|ms|dr|prof|st|mt|gen|gov|sen|rep|rev|capt|lt|col|sgt|vs|cf|approx|e\\.g|i\\.e"
    "|hr|fr|nr|ca|bzw|vgl|ggf|evtl|inkl|sog|geb|mio|mrd|z\\.b|d\\.h|u\\.a|mme|mlle|sra|sr",
    re.IGNORECASE,
)
# Abbreviations and numbers that end a sentence unless a lower-case letter or a digit follows.
_AMBIGUOUS_ABBREVIATION = re.compile(
    r"etc|usw|inc|ltd|co|corp|jr|fig|vol|pp|al|str|ave|ft|lbs?|oz|min|jh|\w\w?(\.\w\w?)+"
    r"|jan|febr?|m[aä]r|apr|ju[nl]|aug|sept?|o[ck]t|nov|de[cz]|\w|\d+(\.?[-–/]\d+)*",
    re.IGNORECASE,
)


def split_sentences(line: str, language: str) -> list[str]:
    """Return the stripped sentences of `line`, which together hold all of its text.

    `language` selects the rules for ordinal numbers and quotation marks.
    """
    language = get_base_language(language)
    closing_offsets = _find_closing_quotes(line, language)
    sentences = []
    start = 0
    for match in _TERMINATOR.finditer(line):
        needs_space = not match["unspaced"] and match[0][0] not in _FULL_WIDTH_TERMINATORS
        end = _skip_closing_marks(line, match.end(), closing_offsets, needs_space)
        next_start = _skip_spaces(line, end)
        if needs_space and next_start == end:
            continue
        before = line[max(start, match.start() - CONTEXT_LENGTH) : match.start()]
        after = line[next_start : next_start + CONTEXT_LENGTH]
        if _is_boundary(before, line[match.start() : end], after, language):
            sentences.append(line[start:end].strip())
            start = next_start
    sentences.append(line[start:].strip())
    return [sentence for sentence in sentences if sentence]


def _find_closing_quotes(line: str, language: str) -> set[int]:
    """Return the offsets of the quotation marks in `line` that close a quotation."""
    # These close a quotation even if it was opened on an earlier line.
    default_closing_quotes = "“”«‹" if language == "de" else "”»›"
    closing_offsets = set()
    open_quotes: list[str] = []
    for match in _QUOTE.finditer(line):
        quote, offset = match[0], match.start()
        follows_space = offset == 0 or line[offset - 1].isspace()
        precedes_word = _QUOTATION_START.match(line, offset + 1) is not None
        if quote == "„" or (follows_space and precedes_word):
            open_quotes.append(quote)
        elif open_quotes and quote in _CLOSING_QUOTES[open_quotes[-1]]:
            open_quotes.pop()
            closing_offsets.add(offset)
        elif offset > 0 and quote in default_closing_quotes:
            closing_offsets.add(offset)
        elif follows_space or precedes_word or quote in "«‹":
            open_quotes.append(quote)
        else:
            closing_offsets.add(offset)
    return closing_offsets


def _skip_closing_marks(
    line: str, offset: int, closing_offsets: set[int], needs_space: bool
) -> int:
    """Return the offset after the closing quotation marks and brackets that follow `offset`.

    Spaces may precede them, as in « Oui. » If the next sentence `needs_space` before it, then
    every quotation mark that is attached to the terminator closes.
    """
    while (mark_offset := _skip_spaces(line, offset)) < len(line):
        mark = line[mark_offset]
        is_attached = needs_space and mark_offset == offset and mark in "\"'“‘«»‹›”"
        is_apostrophe = mark == "’" and needs_space and mark_offset > offset  # "Go. ’Tis late."
        is_bracket = mark in _CLOSING_BRACKETS and not is_apostrophe
        if not (is_attached or is_bracket or mark_offset in closing_offsets):
            break
        offset = mark_offset + 1
    return offset


def _skip_spaces(line: str, offset: int) -> int:
    """Return the offset of the first character from `offset` on that is not white space."""
    match = _SPACES.match(line, offset)
    return match.end() if match else offset


def _is_boundary(before: str, terminator: str, after: str, language: str) -> bool:
    """Return whether `terminator`, which includes its closing marks, ends a sentence.

    `before` is the text of the sentence up to it, and `after` the text after its trailing spaces.
    """
    next_word = _WORD.search(after)
    if not _WORD.search(before) or not next_word or after[0] in ",;!?、，。！？":
        return False
    if terminator[0] in _FULL_WIDTH_TERMINATORS:  # 「行く！」と言った continues after the quotation
        return terminator[-1] in _FULL_WIDTH_TERMINATORS or not _JAPANESE_PARTICLE.match(after)
    if before[-1].isspace() and terminator[0] == "." and ".." not in terminator:
        return True  # tokenized text: a man sits . a dog runs .
    if terminator != ".":  # "Why?" he asked, and well... maybe, are one sentence each
        return not after[0].islower() or terminator[-1] in "!?"

    *previous_words, word = (word.lstrip(_OPENING_MARKS) for word in before.split())
    is_initial = len(word) == 1 and word.isalpha() and word != "I"
    if is_initial or _NON_FINAL_ABBREVIATION.fullmatch(word):
        return _SENTENCE_START.match(after) is not None
    if word.lower() == "no" and after[0].isdigit():
        return False
    is_roman = ROMAN_NUMERAL.fullmatch(word) is not None
    is_short_number = is_roman or (word.isdigit() and len(word) <= 3)
    if is_short_number and (not previous_words or before.endswith(f"({word}")):
        return False  # the number of a list item, or an ordinal in parentheses
    if is_ordinal(word, previous_words, next_word[0], language):
        return False
    if is_roman or _AMBIGUOUS_ABBREVIATION.fullmatch(word):
        return not (after[0].islower() or after[0].isdigit())
    return True

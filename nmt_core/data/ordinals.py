"""Ordinal numbers written with a full stop, which the sentence splitter must not split at.

"Sie hat einen 2. Hund." is one sentence, but "Sie ist 2. Tom ist 5." is two. The words on either
side of the number tell the cases apart.
"""

import re

ROMAN_NUMERAL = re.compile(r"(?=[IVXL])(XC|XL|L?X{0,3})(IX|IV|V?I{0,3})")
# A number (3), a range (3.-5, 3./4) or a day and month (9.11), without the final full stop.
_ARABIC_NUMERAL = re.compile(r"\d{1,3}(\.[-–/]\d{1,3})*|\d\d?\.\d\d?")

# These languages capitalize names only, so an ordinal before a capital letter is less frequent.
_SCANDINAVIAN_LANGUAGES = ("da", "fo", "is", "nb", "nn", "no")
_OTHER_LANGUAGES = ("bs", "cs", "et", "fi", "hr", "lb", "lv", "pl", "sk", "sl", "sr")
# These put a monarch's numeral before the name: "II. Mehmet", "XIV. Lajos".
_NUMERAL_FIRST_LANGUAGES = ("eu", "hu", "tr")

_SCANDINAVIAN_DETERMINER = re.compile(
    r"de[nt]|[mds]i(n|tt?)|hans|hen[dn]es|deres|vores|vårt?|hinn", re.IGNORECASE
)
_SCANDINAVIAN_SENTENCE_START = re.compile(
    r"Jeg|Eg|Du|Han|Hun|Ho|Vi|De[nrt]?|Dette|Men|Og|Så|Da|Nå|Nu|Hv(a|ad|em|or)|E[nt]|I|På"
)

_GERMAN_DETERMINER = re.compile(
    r"d(er|ie|as|em|en|es|essen|eren)|[aiu]ms|[ai]m|[ai]ns|aufs|fürs|vom|zu[mr]|beim"
    r"|(k?ein|[mds]ein|ihr|unse?r|eue?r|dies|jed|jen|welch)(e[mnrs]?)?",
    re.IGNORECASE,
)
# Prepositions that precede an ordinal much more often than a sentence-final cardinal number.
_GERMAN_PREPOSITION = re.compile(r"ab|als|an|in|seit|zu", re.IGNORECASE)
_GERMAN_CONJUNCTION = re.compile(r"und|oder|bis|sowie|bzw\.|[-–/+]")
_GERMAN_ADJECTIVE = re.compile(r"[a-zäöüß]+e[mnrs]?")
_GERMAN_GENITIVE_NAME = re.compile(r"[A-ZÄÖÜ][\w-]*(s|['’]s?)")
# Nouns that look like a genitive name, but are followed by a cardinal number: "auf Gleis 3."
_GERMAN_LABEL_NOUN = re.compile(
    r"\w*(gleis|haus|bus|kreis|kurs|preis|nis|us|ss)|Vers|Windows|Pass", re.IGNORECASE
)
_GERMAN_COUNTED_NOUN = re.compile(
    r"Jan(uar)?|Jänner|Febr?(uar)?|März?|Apr(il)?|Mai|Ju[nl]i?|Aug(ust)?|Sept?|Okt(ober)?|Nov|Dez"
    r"|\w+ember|Jh|FC|Mal|Rang|Stock|Etage|Auflage|Kapitel|Advent|Instanz|Preis|Grades|Versuch"
    r"|Stelle|Position|Woche|Schuljahr|Monatsgehalt"
    r"|\w*(jahrhundert|jahrestag|geburtstag|spieltag|lebensjahr|platz|liga|klasse|minute|runde"
    r"|quartal|weltkrieg|jubiläum|geschoss|vorsitzend|bürgermeister|semester)(e?s|e[nr]?|n|in)?",
    re.IGNORECASE,
)
# Second names that follow a monarch's numeral: "Carl XVI. Gustaf".
_REGNAL_NAME = re.compile(r"Adolf|Emanuel|Gusta[fv]|Jose(f|ph)|Philipp|Wilhelm")
# Function words and adverbs, which have a capital letter only at the start of a sentence.
_GERMAN_SENTENCE_START = re.compile(
    r"Ich|Du|Er|Sie|Es|Wir|Man|Mi(r|ch)|Ih[mn]|Ihnen|Uns|Alle[ms]?|Beide|Viele?|Einige|Nichts"
    r"|Niemand|Jemand|Und|Aber|Oder|Denn|Doch|Wenn|Weil|Als|Also|Ob|Obwohl|Während|Nachdem|Bevor"
    r"|We[mnr]|Was|Wie|Wo|Wann|Warum|Wieso|Wo(her|hin)|Ab|An|Auf|Aus|Bei|Bis|Durch|Für|Gegen|In|Mit"
    r"|Nach|Neben|Ohne|Seit|Trotz|Über|Um|Unter|Von|Vor|Wegen|Zu|Zwischen|Laut|Dann|Da|Dies|Dort"
    r"|Da(bei|durch|für|gegen|her|mals|mit|nach|ran|rauf|rin|rüber|rum|ss|von|vor|zu)|Deshalb|Hier"
    r"|Deswegen|Heute|Gestern|Jetzt|Nun|Noch|Nur|Nicht|Schon|So|Sonst|Auch|Außerdem|Allerdings"
    r"|Trotzdem|Dennoch|Zudem|Zuvor|Später|Leider|Vielleicht|Insgesamt|Bitte|Ja|Nein"
    r"|Ist|Sind|Bist|War|Hat|Hast|Haben|Kann|Kannst|Können|Kommst"
)


def is_ordinal(numeral: str, previous_words: list[str], next_word: str, language: str) -> bool:
    """Return whether `numeral` and its full stop are an ordinal inside a sentence.

    `previous_words` precede the numeral in its sentence, and `next_word` follows the full stop.
    `language` is a code without region or script.
    """
    is_roman = ROMAN_NUMERAL.fullmatch(numeral) is not None
    if not is_roman and not _ARABIC_NUMERAL.fullmatch(numeral):
        return False
    previous_word = previous_words[-1] if previous_words else ""
    if language == "de":
        if is_roman and _REGNAL_NAME.fullmatch(next_word):
            return True
        return _is_german_ordinal(previous_words, next_word)
    if language in _NUMERAL_FIRST_LANGUAGES:
        # Basque and Turkish sentences end in a verb. Hungarian has the articles "a" and "az".
        return is_roman or language != "hu" or previous_word.lower() in ("a", "az")
    if language in _SCANDINAVIAN_LANGUAGES:
        if _SCANDINAVIAN_SENTENCE_START.fullmatch(next_word):
            return False
        if _SCANDINAVIAN_DETERMINER.fullmatch(previous_word):
            return True
    if language in _SCANDINAVIAN_LANGUAGES or language in _OTHER_LANGUAGES:
        return is_roman and previous_word.islower()  # after a name, it may end the sentence
    return False


def _is_german_ordinal(previous_words: list[str], next_word: str) -> bool:
    """Return whether a numeral between `previous_words` and `next_word` is a German ordinal."""
    if _GERMAN_SENTENCE_START.fullmatch(next_word) or _GERMAN_DETERMINER.fullmatch(next_word):
        return False  # "Er kam am 3. Danach ging er."
    if _GERMAN_COUNTED_NOUN.fullmatch(next_word):
        return True  # "Montag, 3. Mai"
    second_last, last = ["", "", *previous_words][-2:]
    if _GERMAN_DETERMINER.fullmatch(last) or _GERMAN_PREPOSITION.fullmatch(last):
        return True  # "einen 2. Hund"
    if _GERMAN_GENITIVE_NAME.fullmatch(last):
        return not _GERMAN_LABEL_NOUN.fullmatch(last)  # "Toms 2. Hund"
    if _GERMAN_CONJUNCTION.fullmatch(last):
        return second_last.endswith(".")  # "am 5. oder 6. Tag"
    if _GERMAN_ADJECTIVE.fullmatch(last):
        return _GERMAN_DETERMINER.fullmatch(second_last) is not None  # "das große 50. Fest"
    return last.endswith(".,")  # "am 5., 6. Tag"

import itertools
import random
import time

import pytest

from nmt_core.data.sentence_splitter import split_sentences


def assert_boundaries(language, marked_line):
    """Assert that the line is split exactly where `marked_line` has a "|"."""
    line = marked_line.replace("|", "" if language in ("ja", "zh") else " ")
    assert split_sentences(line, language) == marked_line.split("|")


@pytest.mark.parametrize(
    ("language", "marked_line"),
    [
        ("en", "A man sits.|A dog runs!|Why?|Nobody knows"),
        ("en", "hello there.|how are you?|fine."),
        ("en", "a man sits .|a dog runs ."),
        ("en", "Dr. Smith met J. K. Rowling in St. Louis.|So did I.|They paid $3.50 at No. 5."),
        ("en", '"Why?" he asked.|"Because."|She left... and came back.'),
        (
            "en",
            "The U.S. team brought apples, pears etc. to lunch.|He was born in 1990.|She was not.",
        ),
        ("en", "She said no.|he left."),
        ("en", "We went to St. Paul.|I like the sun.|He is 20.|She is 30."),
        ("de", "Am 3. Mai kam z. B. Prof. Weber zum 2. Mal.|Er ist 20.|Sie ist 30."),
        ("de", "„Wer?“ fragte er.|Ich komme um 5.|Das ist früh."),
        ("de", "1. Schritt: lesen."),
        ("ja", "猫です。|「行く！」と言った。|本当？|はい"),
        ("ja", "本当!?|はい"),
        ("en", "He got an A.|She lives on Main St.|It's near J. A. Smith."),
        ("hi", "यह घर है।|वह बड़ा है।"),
        ("en", "Really ? !"),
    ],
)
def test_split_sentences_splits_at_terminators_but_not_abbreviations(language, marked_line):
    assert_boundaries(language, marked_line)


GERMAN_ORDINALS = [
    "Wir feiern am 3. Oktober.",
    "Das ist mein 2. Versuch.",
    "Er wohnt im 4. Stock.",
    "Wir treffen uns am 9.11. in der Schule.",
    "Tom kommt am 9.11. (Montag) zu uns.",
    "Heute ist Toms 30. Geburtstag.",
    "Sie hat einen 2. Hund gekauft.",
    "Wir haben am 5. oder 6. Tag frei.",
    "Ludwig XIV. war ein König.",
    "Er kommt am 3. Okt. nach Hause.",
    "Sie hat am 9.11. Geburtstag.",
    "Das war das große 50. Fest.",
    "Er kommt am 3./4. Tag.",
    "Wir fahren vom 3.-5. Mai.",
    "Nach dem II. Konzil änderte sich viel.",
    "König Carl XVI. Gustaf kam.",
    "Papst Benedikt XVI. trat zurück.",
    "Sie stand an 4. Stelle.",
    "Das Tor schoss Meier (87. Spielminute).",
    "Es spielt die Prima (13. Jahrgang).",
]


@pytest.mark.parametrize("sentence", GERMAN_ORDINALS)
def test_split_sentences_keeps_german_ordinals_in_their_sentence(sentence):
    assert_boundaries("de", sentence)
    assert_boundaries("de-AT", f"Es regnet.|{sentence}|Tom weiß das.")


def test_split_sentences_keeps_ordinals_after_any_german_determiner():
    stems = ["ein", "kein", "mein", "dein", "sein", "ihr", "Ihr", "unser", "eur", "dies", "jed"]
    endings = ["e", "en", "em", "er", "es"]
    determiners = [stem + ending for stem, ending in itertools.product(stems, endings)]
    determiners += ["ein", "euer", "deren", "dessen", "ans", "Marias", "Hans'", "Beethovens"]
    for determiner in determiners:
        assert_boundaries("de", f"Wir hören {determiner} 9. Sinfonie.")


@pytest.mark.parametrize(
    ("language", "marked_line"),
    [
        ("de", "Er ist 20.|Tom ist 30."),
        ("de", "Er kam am 3.|Danach ging er."),
        ("de", "Der Zug hält auf Gleis 3.|Tom wartet."),
        ("de", "Wähle zwischen 3 und 5.|Tom wartet."),
        ("de", "Es kam zu einem 4-3.|Tom jubelte."),
        ("de", "Das war Ludwig XIV.|Er war König."),
        ("en", "He is the number 2.|Tom is not."),
        ("en", "It was Henry VIII.|Mary was his daughter."),
        ("cs", "Karel IV. byl král.|Vládl Karel IV.|Byl to král."),
        ("pl", "To było podczas II. Soboru.|Ma 20.|Ona też."),
        ("fi", "Hän tuli 3. toukokuuta.|Se oli hyvä."),
        ("da", "Han så den 2. Batman.|Han kom den 3.|Hun gik."),
        ("hu", "Ekkor II. Erzsébet uralkodott.|Ez a 3. Forma-1 futam."),
        ("tr", "Bu olay 2. Dünya Savaşı sırasında oldu.|Sultan II. Mehmet geldi."),
    ],
)
def test_split_sentences_distinguishes_ordinals_from_final_numbers(language, marked_line):
    assert_boundaries(language, marked_line)


@pytest.mark.parametrize(
    ("language", "marked_line"),
    [
        ("de", "„Ich komme.|Du auch?“|Er ging.|„Nein.“"),
        ("de", "»Komm!«|Er ging.|»Wohin?« fragte sie.|›Weg.‹|Gut."),
        ("de", "„Er sagte: ‚Nein.‘“|Dann ging er."),
        ("de", "«Komm!»|Er ging.|«Wohin?»"),
        ("de", "Das war alles. “|Er ging."),
        ("fr", "« Je viens. »|Il part.|« Pourquoi ? »|Elle reste."),
        ("fr", "« Viens ! » dit-il.|« Pourquoi ? », dit-elle."),
        ("fr", "«\u00a0Je viens.\u00a0»|Il part.|«\u202fOui\u202f!\u202f»"),
        ("fr", "C'est tout. »|Il part."),
        ("fr", "Quoi ? !|Il part."),
        ("es", "Se fue.|«¿Vienes?»|No."),
        ("fi", "»Tule.»|Hän lähti.|”Minne?”"),
        ("en", '" i came . "|he left .|" why ? "'),
        ("en", "He left ( at last . )|She stayed.|’Tis late."),
        ("zh", '他说："好。"|她走了。|“为什么？”|不知道。'),
        ("ja", "『行く。』|彼は言った。|「はい！」で終わる。"),
    ],
)
def test_split_sentences_attaches_closing_quotes_to_their_sentence(language, marked_line):
    assert_boundaries(language, marked_line)


def test_split_sentences_recovers_random_quoted_sentences():
    styles = [("de", "„{}“"), ("de", "»{}«"), ("fr", "« {} »"), ("en", "“{}”"), ("en", '" {} "')]
    generator = random.Random(0)
    for _ in range(500):
        language, template = generator.choice(styles)
        sentences = generator.choices(["Anna lacht.", "Tom singt!", "Wer kommt?"], k=4)
        sentences = [generator.choice([template, "{}"]).format(text) for text in sentences]
        assert_boundaries(language, "|".join(sentences))


def test_split_sentences_preserves_all_text():
    generator = random.Random(0)
    tokens = [*'aB3 .!?。"」…\t„“«»()猫', "Dr", "II", "am", " "]
    for _ in range(4000):
        line = "".join(generator.choices(tokens, k=generator.randrange(20)))
        sentences = split_sentences(line, generator.choice(["de", "en", "fr", "da", "tr"]))
        assert all(sentences)
        assert "".join("".join(sentences).split()) == "".join(line.split())


@pytest.mark.parametrize("unit", [".", " ", "am 1. ", '" ', ". »", ") ", "!猫"])
def test_split_sentences_takes_linear_time(unit):
    line = "a." + unit * (100_000 // len(unit)) + "b"
    start = time.process_time()
    split_sentences(line, "de")
    assert time.process_time() - start < 5  # under 1 s if linear, minutes if quadratic

import gzip
import random
from xml.sax.saxutils import escape

import pytest

from nmt_core.data.formats import markup
from nmt_core.data.formats.xml_parsing import iter_elements


def read_pairs(path, src_lang="en", tgt_lang="de", encoding=None):
    return list(markup.read_markup_pairs(path, src_lang, tgt_lang, encoding))


def read_texts(path, role, language=None):
    return markup.match_segments(markup.read_markup_texts(path, role, language))


def read_side(path, role, language=None):
    (segments,) = read_texts(path, role, language).values()
    return segments


def build_tmx(*units, header='srclang="en"'):
    body = "".join(
        "<tu>"
        + "".join(f'<tuv xml:lang="{tag}"><seg>{text}</seg></tuv>' for tag, text in unit.items())
        + "</tu>\n"
        for unit in units
    )
    return f'<tmx version="1.4"><header {header}/><body>\n{body}</body></tmx>'


def build_xliff_1(*units):
    body = "".join(f"<trans-unit>{unit}</trans-unit>\n" for unit in units)
    return (
        '<xliff version="1.2" xmlns="urn:oasis:names:tc:xliff:document:1.2">'
        f'<file source-language="en-US" target-language="de"><body>{body}</body></file></xliff>'
    )


def build_xliff_2(*units):
    body = "".join(f"<unit>{unit}</unit>\n" for unit in units)
    return (
        '<xliff version="2.0" xmlns="urn:oasis:names:tc:xliff:document:2.0" srcLang="en" '
        f'trgLang="de"><file>{body}</file></xliff>'
    )


def build_sides(source, target):
    return f"<source>{source}</source><target>{target}</target>"


def build_segments(texts):
    return "".join(f'<seg id="{n}">{text}</seg>\n' for n, text in enumerate(texts, start=1))


def build_wmt_text(role, attributes, *texts):
    return f"<{role} {attributes}><p>{build_segments(texts)}</p></{role}>"


def build_wmt(*documents):
    body = "".join(f'<doc id="d{n}">{"".join(texts)}</doc>' for n, texts in enumerate(documents))
    return f"<dataset>{body}</dataset>"


def test_tmx_never_takes_another_script(file, refused):
    units = [
        {"en-US": "Open", "zh-TW": "開門", "zh-CN": "开门"},
        {"en-US": "Book", "zh-TW": "這本書"},
        {"en-US": "Thanks", "zh-CN": "谢谢"},
    ]
    path = file("a.tmx", build_tmx(*units))
    assert read_pairs(path, "en", "zh-CN") == [("Open", "开门"), ("Book", ""), ("Thanks", "谢谢")]
    assert read_side(path, "ref", "zh-Hant") == ["開門", "這本書", ""]
    with refused("a.tmx", "'en-GB'", "en-US"):
        read_pairs(path, "en-GB", "zh-CN")
    with refused("a.tmx", "name the language"):
        read_side(path, "ref")


@pytest.mark.parametrize("src_lang", ["en-US", "en"])
def test_tmx_never_pairs_a_variant_with_itself(file, src_lang):
    units = [{"en-US": "Only", "de-DE": "Nur"}, {"en-GB": "colour", "en-US": "color"}]
    path = file("a.tmx", build_tmx(*units))
    assert read_pairs(path, src_lang, "en-GB") == [("Only", ""), ("color", "colour")]


@pytest.mark.parametrize(
    ("segment", "expected"),
    [
        ('door<ph x="1" type="lb">&lt;br/&gt;</ph>before', "door before"),
        ("door<ph>&lt;br /&gt;</ph><ph>\\n</ph>before", "door before"),
        ('<ph type="lb"/>door <ph type="lb"/>before', "door before"),
        ('開く<ph type="lb"/>前に', "開く前に"),
        ("un<bpt>&lt;b&gt;</bpt>done<ept>&lt;/b&gt;</ept>.", "undone."),
        ("a <hi>b <ph>{1}</ph>c</hi> <g>d</g><!-- note --> e", "a b c d e"),
        ("a \n  b <![CDATA[<h1>]]>", "a b <h1>"),
    ],
)
def test_tmx_removes_inline_codes(file, segment, expected):
    assert read_pairs(file("a.tmx", build_tmx({"en": segment, "de": "x"}))) == [(expected, "x")]


def test_tmx_removes_omegat_tags(file):
    unit = {"en": escape("<x1/>Press the <g2>green</g2> button."), "de": escape("a<br0/>b")}
    path = file("a.tmx", build_tmx(unit, header='creationtool="OmegaT"'))
    assert read_pairs(path) == [("Press the green button.", "a b")]


def test_tmx_side_follows_header_unless_language_is_given(file, refused):
    path = file("a.xml", build_tmx({"en": "Only"}, {"de-DE": "Tür", "EN": "Door"}))
    assert markup.detect_markup_languages(path) == ("en", "de-DE")
    assert read_side(path, "src") == ["Only", "Door"]
    assert read_side(path, "ref") == read_side(path, "src", "de") == ["", "Tür"]
    with refused("'fr'", "de-DE"):
        next(iter(markup.read_markup_texts(path, "src", "fr")["src"]))


@pytest.mark.parametrize("encoding", ["UTF-16", "Shift_JIS"])
def test_xml_encoding_comes_from_declaration_or_argument(file, refused, encoding):
    text = build_tmx({"en": "Door", "ja": "扉"})
    declared = file("a.tmx", f'<?xml version="1.0" encoding="{encoding}"?>{text}'.encode(encoding))
    assert read_pairs(declared, "en", "ja") == [("Door", "扉")]
    assert read_pairs(declared, "en", "ja", encoding) == [("Door", "扉")]
    undeclared = file("b.tmx", text.encode("cp932"))
    assert read_pairs(undeclared, "en", "ja", "cp932") == [("Door", "扉")]
    with refused("b.tmx", "--encoding"):
        read_pairs(undeclared, "en", "ja")


@pytest.mark.parametrize("name", ["a.tmx", "a.xml"])
def test_xml_refuses_excessive_entity_expansion(file, refused, name):
    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))
    text = f'<!DOCTYPE tmx [<!ENTITY e0 "text">{entities}]>' + build_tmx({"en": "&e9;", "de": "x"})
    with refused(name, "entity"):
        read_pairs(file(name, text))


def test_xml_refuses_external_and_undefined_entities(file, refused):
    uri = file("other.txt", "text").as_uri()
    for doctype in (f'[<!ENTITY other SYSTEM "{uri}">]', 'SYSTEM "tmx14.dtd"'):
        text = f"<!DOCTYPE tmx {doctype}>" + build_tmx({"en": "a&other;b", "de": "x"})
        with refused("a.tmx", "other"):
            read_pairs(file("a.tmx", text))


def test_iter_elements_discards_earlier_elements(file):
    path = file("a.tmx", build_tmx(*[{"en": "a" * 500}] * 2000))
    sibling_counts = [len(unit.getparent()) for unit in iter_elements(path, None, "tu")]
    assert len(sibling_counts) == 2000
    assert max(sibling_counts) < 100


def test_xliff_1_reads_segments_and_ignores_suggestions(file):
    def build_mark(mark_id, text):
        return f'<mrk mtype="seg" mid="{mark_id}">{text}</mrk>'

    marks = f"{build_mark(1, 'A.')} {build_mark(2, 'B.')}"
    segmented = f"<source>A. B.</source><seg-source>{marks}</seg-source>"
    suggestion = f"<alt-trans>{build_sides('Near', 'Nah')}</alt-trans>"
    text = build_xliff_1(
        build_sides('<g id="1">Go</g><x ctype="lb"/>on', "Los<ph>{0}</ph>!") + suggestion,
        f"{segmented}<target>{build_mark(2, 'b.')} {build_mark(1, 'a.')}</target>",
        f"{segmented}<target>{build_mark(2, 'b.')}</target>",
        f"{segmented}<target>a. b.</target>",
        f"<source>New</source>{suggestion}",
        '<source>Copy</source><target state="needs-translation">Copy</target>',
    )
    assert read_pairs(file("a.sdlxliff", text)) == [
        ("Go on", "Los!"),
        *[("A.", "a."), ("B.", "b.")],
        *[("A.", ""), ("B.", "b.")],
        ("A. B.", "a. b."),
        ("New", ""),
        ("Copy", ""),
    ]


def test_xliff_2_reads_segments_and_ignores_suggestions(file):
    source = '<pc id="1">Go</pc><ph id="2" dataRef="d"/>on'
    text = build_xliff_2(
        f'<m:matches xmlns:m="m"><m:match>{build_sides("Near", "Nah")}</m:match></m:matches>'
        '<originalData><data id="d">&lt;br/></data></originalData>'
        f"<segment>{build_sides(source, 'Los')}</segment><ignorable><source> </source></ignorable>"
        f'<segment state="initial">{build_sides("Copy", "Copy")}</segment>'
        f'<segment state="final">{build_sides("OK", "OK")}</segment>'
    )
    assert read_pairs(file("a.xlf", text)) == [("Go on", "Los"), ("Copy", ""), ("OK", "OK")]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.xliff", build_xliff_1(build_sides("Door", "Tür"))),
        (
            "a.xml",
            build_wmt(
                [
                    build_wmt_text("src", 'lang="en-US"', "Door"),
                    build_wmt_text("ref", 'lang="de"', "Tür"),
                ]
            ),
        ),
    ],
)
def test_sides_follow_declared_languages(file, refused, name, text):
    path = file(name, text)
    assert markup.holds_pairs(path)
    assert markup.detect_markup_languages(path) == ("en-US", "de")
    assert read_pairs(path, "de", "en") == [("Tür", "Door")]
    assert read_pairs(path, "src", "tgt") == [("Door", "Tür")]
    assert read_side(path, "src") == read_side(path, "ref", "en") == ["Door"]
    assert read_side(path, "ref") == read_side(path, "src", "de") == ["Tür"]
    with refused(name, "'en-GB'", "en-US"):
        read_pairs(path, "en-GB", "de")
    for role in ("src", "ref"):
        with refused(name, "'fr'", "de, en-US"):
            read_side(path, role, "fr")


def test_wmt_xml_selects_references_and_systems_by_language(file, refused):
    source = build_wmt_text("src", 'lang="en"', "Door", "Key")
    complete = [
        source,
        build_wmt_text("ref", 'lang="fr" translator="A"', "Porte", "Clé"),
        build_wmt_text("ref", 'lang="de" translator="A"', "Tür"),
        build_wmt_text("ref", 'lang="de" translator="B"', "Tor"),
        build_wmt_text("hyp", 'language="de" system="X"', "Pforte"),
    ]
    path = file("a.xml", build_wmt(complete, [source]))
    assert read_pairs(path) == [("Door", "Tür"), ("Key", ""), ("Door", ""), ("Key", "")]
    assert read_texts(path, "ref", "de") == {"A": ["Tür"], "B": ["Tor"]}
    assert read_texts(path, "hyp", "de") == {"X": ["Pforte"]}
    with refused("de, fr", "name one language"):
        read_texts(path, "ref")
    with refused("'en'", "de"):
        read_texts(path, "hyp", "en")
    assert not markup.holds_pairs(file("b.xml", build_wmt([source])))


def test_wmt_xml_counts_skipped_documents(file, monkeypatch):
    messages = []
    monkeypatch.setattr("nmt_core.log.log.info", messages.append)
    text = build_wmt([build_wmt_text("src", "", "a")], [build_wmt_text("src", "", "b")])
    path = file("a.xml", text.replace('id="d0"', 'id="d0" testsuite="x"'))
    assert read_side(path, "src") == ["b"]
    assert messages == [f"{path}: skipped 1 test-suite documents"]
    text = build_wmt(*([build_wmt_text("src", f'lang="{tag}"', tag)] for tag in ("de", "en")))
    assert read_side(file("a.xml", text), "src", "en") == ["en"]
    assert messages[1:] == [f"{path}: skipped 1 documents without 'en' text"]


def test_iwslt_xml_holds_one_side(file, refused):
    text = (
        '<?xml version="1.0" encoding="UTF-8"?>\n<mteval>\n'
        '<refset setid="tst" srclang="english" trglang="german" refid="ref">\n<doc docid="1">\n'
        "<title>Q&A</title>\n"
        + build_segments([" Wie geht&apos;s? ", "<![CDATA[a &amp; b]]>"])
        + "</doc>\n</refset>\n</mteval>\n"
    )
    path = file("a.xml", text)
    assert not markup.holds_pairs(path)
    assert markup.detect_markup_languages(path) == ("de", None)
    assert read_side(path, "ref", "de") == ["Wie geht's?", "a &amp; b"]
    with refused("a.xml", "'en'", "german"):
        read_side(path, "src", "en")


@pytest.mark.parametrize(
    "attributes",
    [
        ("docid='b'", "docid='a'"),
        ("docid=b", "DOCID = a"),
        ('docid="a"', 'docid="a"'),
        ("sysid=x docid=a", "sysid=y docid=b"),
    ],
)
def test_sgml_keeps_every_segment_in_file_order(file, attributes):
    text = (
        f"<srcset>\n<doc {attributes[0]}>\n<seg id=1>one</seg>\n<seg id='2'>two</seg>\n</doc>\n"
        f"<DOC {attributes[1]}>\n<SEG id=1>three</SEG>\n</DOC>\n</srcset>\n"
    )
    assert read_side(file("a.sgm", text), "src") == ["one", "two", "three"]


def test_sgml_keeps_bare_ampersands_and_brackets(file):
    texts = ["R&D &amp;lt; <b> a < b <!-- c", "?a=1&copy=2 &#228;&auml;", ""]
    assert read_side(file("a.sgm", build_segments(texts)), "src") == [
        "R&D &lt; <b> a < b <!-- c",
        "?a=1&copy=2 ää",
        "",
    ]


def test_sgml_refuses_missing_segment_tags(file, refused):
    with refused("a.sgm", "segment 1", "</seg>"):
        read_side(file("a.sgm", "<seg id=1>one\n<seg id=2>two</seg>"), "src")
    with refused("a.sgm", "line 2", "<seg>"):
        read_side(file("a.sgm", "<seg id=1>one</seg>\ntwo</seg>"), "src")


def test_match_segments_reorders_by_key(refused):
    first = [(("a", "1"), "x"), (("b", "1"), "y"), (("a", "1"), "z")]
    second = [(("b", "1"), "Y"), (("a", "1"), "X"), (("a", "1"), "Z")]
    matched = markup.match_segments({"unkeyed": [(None, "p")], "first": first, "second": second})
    assert matched == {"unkeyed": ["p"], "first": ["x", "y", "z"], "second": ["X", "Y", "Z"]}
    with refused("first", "segment 1 of document a is missing from second"):
        markup.match_segments({"first": first, "second": second[:2]})


def build_files(pairs):
    """Return the content of a file of each format, by name, for the English-German `pairs`."""
    pairs = [(escape(source), escape(target)) for source, target in pairs]
    return {
        "a.tmx": build_tmx(*({"de": target, "en": source} for source, target in pairs)),
        "a.xlf": build_xliff_1(*(build_sides(*pair) for pair in pairs)),
        "a.xliff": build_xliff_2(*(f"<segment>{build_sides(*p)}</segment>" for p in pairs)),
        "a.xml": build_wmt(
            *(
                [build_wmt_text("src", 'lang="en"', s), build_wmt_text("ref", 'lang="de"', t)]
                for s, t in pairs
            )
        ),
        "a.sgm": f"<srcset><doc>{build_segments(source for source, _ in pairs)}</doc></srcset>",
    }


@pytest.mark.parametrize("seed", range(5))
def test_every_format_round_trips_random_text(file, seed):
    generator = random.Random(seed)
    tokens = [*"aß語😀<>&\"' \t\u00a0\u2028\u0085", "&amp;", "</seg>", "<g1>", "]]>", "<!--"]

    def sample_text():
        return "".join(generator.choices(tokens, k=generator.randrange(40))).strip()

    pairs = [(sample_text(), sample_text()) for _ in range(400)]  # several parser chunks
    for name, text in build_files(pairs).items():
        path = file(f"{name}.gz", gzip.compress(text.encode()))
        assert read_side(path, "src", "en") == [source for source, _ in pairs], name
        if name != "a.sgm":
            assert read_pairs(path) == pairs, name
            assert read_pairs(path, "de", "en") == [pair[::-1] for pair in pairs], name


def test_every_format_refuses_truncation_at_any_offset(file, refused):
    for name, text in build_files([("one", "eins"), ("two", "zwei")]).items():
        for length in range(len(text)):
            with refused(name):
                read_side(file(name, text[:length]), "src", "en")

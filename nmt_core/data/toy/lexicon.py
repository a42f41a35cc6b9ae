"""The toy grammar's words. Each list is sorted by descending frequency."""

from dataclasses import dataclass
from typing import NamedTuple


class Noun(NamedTuple):
    english: str
    english_plural: str
    german: tuple[tuple[str, str, str], ...]  # synonyms: gender (m, f or n), singular, plural


class Verb(NamedTuple):
    base: str  # open
    third_person: str  # opens
    past: str  # opened
    infinitive: str  # machen, which is also the plural
    singular: str  # macht
    participle: str  # aufgemacht
    particle: str = ""  # auf, if the verb is separable


def _parse_nouns(table: str) -> list[Noun]:
    """Parse comma-separated entries such as "car cars n Auto Autos m Wagen Wagen"."""
    nouns = []
    for singular, plural, *german in map(str.split, table.split(",")):
        synonyms = zip(german[0::3], german[1::3], german[2::3], strict=True)
        nouns.append(Noun(singular, plural, tuple(synonyms)))
    return nouns


def _parse_verbs(table: str) -> list[Verb]:
    return [Verb(*entry.split()) for entry in table.split(",")]


def _parse_entries(table: str) -> list[tuple[str, list[str]]]:
    """Parse comma-separated entries, each an English word and its German synonyms."""
    return [(english, german) for english, *german in map(str.split, table.split(","))]


@dataclass(frozen=True)
class Domain:
    """The nouns and verbs of one subject area."""

    people: list[Noun]
    things: list[Noun]
    locations: list[Noun]
    verbs: list[Verb]  # transitive, with a thing as the object


EVERYDAY = Domain(
    people=_parse_nouns("""
        man men m Mann Männer, woman women f Frau Frauen, child children n Kind Kinder,
        girl girls n Mädchen Mädchen, teacher teachers m Lehrer Lehrer,
        friend friends m Freund Freunde, doctor doctors m Arzt Ärzte,
        sister sisters f Schwester Schwestern, brother brothers m Bruder Brüder,
        mother mothers f Mutter Mütter, father fathers m Vater Väter,
        guest guests m Gast Gäste, cook cooks m Koch Köche, aunt aunts f Tante Tanten,
        king kings m König Könige, daughter daughters f Tochter Töchter,
        baker bakers m Bäcker Bäcker, queen queens f Königin Königinnen,
        uncle uncles m Onkel Onkel, thief thieves m Dieb Diebe, painter painters m Maler Maler,
        witch witches f Hexe Hexen, poet poets m Dichter Dichter"""),
    things=_parse_nouns("""
        book books n Buch Bücher, table tables m Tisch Tische, lamp lamps f Lampe Lampen,
        car cars n Auto Autos m Wagen Wagen, key keys m Schlüssel Schlüssel,
        bag bags f Tasche Taschen, picture pictures n Bild Bilder,
        letter letters m Brief Briefe, bottle bottles f Flasche Flaschen,
        bicycle bicycles n Fahrrad Fahrräder, chair chairs m Stuhl Stühle,
        box boxes f Kiste Kisten f Schachtel Schachteln, knife knives n Messer Messer,
        ball balls m Ball Bälle, cup cups f Tasse Tassen, shirt shirts n Hemd Hemden,
        coat coats m Mantel Mäntel, flower flowers f Blume Blumen,
        sofa sofas n Sofa Sofas f Couch Couches, hat hats m Hut Hüte, clock clocks f Uhr Uhren,
        bed beds n Bett Betten, plate plates m Teller Teller, candle candles f Kerze Kerzen,
        boat boats n Boot Boote, mirror mirrors m Spiegel Spiegel, fork forks f Gabel Gabeln,
        pillow pillows n Kissen Kissen, basket baskets m Korb Körbe,
        violin violins f Geige Geigen, tent tents n Zelt Zelte, ring rings m Ring Ringe,
        ladder ladders f Leiter Leitern"""),
    locations=_parse_nouns("""
        house houses n Haus Häuser, garden gardens m Garten Gärten,
        school schools f Schule Schulen, shop shops m Laden Läden n Geschäft Geschäfte,
        kitchen kitchens f Küche Küchen, park parks m Park Parks, hotel hotels n Hotel Hotels,
        church churches f Kirche Kirchen, station stations m Bahnhof Bahnhöfe,
        castle castles n Schloss Schlösser, barn barns f Scheune Scheunen,
        tower towers m Turm Türme"""),
    verbs=_parse_verbs("""
        see sees saw sehen sieht gesehen, buy buys bought kaufen kauft gekauft,
        bring brings brought bringen bringt mitgebracht mit,
        find finds found finden findet gefunden,
        choose chooses chose wählen wählt ausgewählt aus,
        sell sells sold verkaufen verkauft verkauft,
        return returns returned geben gibt zurückgegeben zurück,
        paint paints painted malen malt gemalt,
        collect collects collected holen holt abgeholt ab,
        hide hides hid verstecken versteckt versteckt,
        wrap wraps wrapped packen packt eingepackt ein,
        steal steals stole stehlen stiehlt gestohlen,
        touch touches touched fassen fasst angefasst an,
        order orders ordered bestellen bestellt bestellt,
        discard discards discarded werfen wirft weggeworfen weg"""),
)

# Here "table", "key", "letter", "picture" and "order" need other German words.
OFFICE = Domain(
    people=_parse_nouns("""
        user users m Benutzer Benutzer m Anwender Anwender, boss bosses m Chef Chefs,
        secretary secretaries f Sekretärin Sekretärinnen,
        engineer engineers m Ingenieur Ingenieure, team teams n Team Teams,
        developer developers m Entwickler Entwickler, member members n Mitglied Mitglieder,
        lawyer lawyers m Anwalt Anwälte"""),
    things=_parse_nouns("""
        file files f Datei Dateien, table tables f Tabelle Tabellen,
        report reports m Bericht Berichte, document documents n Dokument Dokumente,
        key keys f Taste Tasten, folder folders m Ordner Ordner,
        picture pictures f Abbildung Abbildungen, program programs n Programm Programme,
        letter letters n Schreiben Schreiben, contract contracts m Vertrag Verträge,
        invoice invoices f Rechnung Rechnungen, form forms n Formular Formulare,
        draft drafts m Entwurf Entwürfe, password passwords n Passwort Passwörter"""),
    locations=_parse_nouns("""
        office offices n Büro Büros, laboratory laboratories n Labor Labore,
        factory factories f Fabrik Fabriken, canteen canteens f Kantine Kantinen"""),
    verbs=_parse_verbs("""
        check checks checked prüfen prüft geprüft, find finds found finden findet gefunden,
        change changes changed ändern ändert geändert,
        order orders ordered fordern fordert angefordert an,
        mark marks marked markieren markiert markiert,
        replace replaces replaced tauschen tauscht ausgetauscht aus,
        describe describes described beschreiben beschreibt beschrieben"""),
)
DOMAINS = {"everyday": EVERYDAY, "office": OFFICE}

# Verbs that take a person in the dative, and those that take such a person and a thing.
DATIVE_VERBS = _parse_verbs("""
    help helps helped helfen hilft geholfen, thank thanks thanked danken dankt gedankt,
    answer answers answered antworten antwortet geantwortet,
    trust trusts trusted vertrauen vertraut vertraut""")
DITRANSITIVE_VERBS = _parse_verbs("""
    give gives gave geben gibt gegeben, show shows showed zeigen zeigt gezeigt,
    offer offers offered bieten bietet angeboten an, send sends sent schicken schickt geschickt""")
REPORTING_VERBS = _parse_verbs("""
    say says said sagen sagt gesagt, know knows knew wissen weiß gewusst,
    believe believes believed glauben glaubt geglaubt, hope hopes hoped hoffen hofft gehofft""")
MODALS = _parse_entries(
    "can kann können, must muss müssen, will wird werden, should sollte sollten"
)

PERSON_ADJECTIVES = _parse_entries("""
    young jung, old alt, tired müd, friendly freundlich, clever klug schlau, happy glücklich,
    rich reich, polite höflich, brave mutig tapfer, curious neugierig, famous berühmt""")
THING_ADJECTIVES = _parse_entries("""
    new neu, small klein, old alt, big groß, beautiful schön, red rot, important wichtig,
    green grün, strange seltsam merkwürdig, white weiß, simple einfach, yellow gelb""")
ADVERBS = _parse_entries("today heute, again wieder erneut, immediately sofort, secretly heimlich")
DEGREE_ADVERBS = _parse_entries("very sehr, quite ziemlich, too zu")
PREPOSITIONS = _parse_entries("in in, behind hinter, beside neben, outside vor")
CONJUNCTIONS = _parse_entries("because weil da, although obwohl, while während")

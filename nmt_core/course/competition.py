"""The submissions to a shared task, with its references and human evaluation."""

import json
from dataclasses import dataclass
from random import Random
from statistics import mean

from nmt_core.data.corpora import Corpus
from nmt_core.data.downloads import fetch_file, load_manifest
from nmt_core.data.text_io import read_lines
from nmt_core.data.toy import corpus as toy
from nmt_core.files import read_json

REFERENCE_FILES = {
    "de": {"A": "newstest2020.de", "B": "newstestB2020.de", "P": "wmt20-ende-wmtp.ref"},
    "ja": {"A": "newstest2020.ja"},
}
TOY_POOL = 600  # the number of toy test pairs from which the toy competition's are selected
TOY_SYSTEMS = {"Careful": (3, 0.02), "Hasty": (4, 0.1), "Parrot": (0, 0.06)}  # wording, deletion


@dataclass(frozen=True)
class Competition:
    """A shared task from English into `lang`. Of `humans`, "Human-A" is the official reference."""

    lang: str
    sources: list[str]
    humans: dict[str, list[str]]
    systems: dict[str, list[str]]
    assessment: dict[str, float]  # direct assessment: the mean z-score
    errors: dict[str, list[float]]  # MQM: the weighted error count of each segment

    @property
    def corpus(self) -> Corpus:
        """A corpus whose test set is the sources with the official reference."""
        test = list(zip(self.sources, self.humans["Human-A"], strict=True))
        return Corpus("en", self.lang, [], [], test)


def wmt20(lang: str) -> Competition:
    """Load WMT20's news task into `lang`, "de" or "ja". Only German has MQM, for ten outputs."""
    directory = f"wmt20/en-{lang}"
    humans = {
        f"Human-{letter}": read_lines(fetch_file(f"{directory}/{file_name}"))
        for letter, file_name in REFERENCE_FILES[lang].items()
    }
    systems = {}
    for name in load_manifest():
        if name.startswith(f"wmt20/system-outputs-json/en-{lang}/"):
            path = fetch_file(name)
            if lang == "de":
                lines = [json.loads(line)["hyp"] for line in read_lines(path)]
            else:
                lines = [segment["mt"] for segment in read_json(path)]
            team = _parse_team_name(path.name.partition("_")[2])
            systems[team] = [line.strip() for line in lines]

    system_scores = _load_table(f"wmt20/human-da/metrics-ad-sys-scores-en-{lang}.csv")
    assessment = {_parse_team_name(row["SYS"]): float(row["Z.SCR"]) for row in system_scores}
    errors: dict[str, list[float]] = {}
    if lang == "de":
        segment_scores = _load_table("wmt20/human-mqm/mqm_newstest2020_ende.avg_seg_scores.tsv")
        for row in sorted(segment_scores, key=lambda row: int(row["seg_id"])):
            team = _parse_team_name(row["system"])
            errors.setdefault(team, []).append(-float(row["mqm_avg_score"]))
    sources = read_lines(fetch_file(f"{directory}/newstest2020.en"))
    return Competition(lang, sources, humans, systems, assessment, errors)


def _parse_team_name(submission: str) -> str:
    """Return `submission` without its number: "Team" for "Team.123"."""
    return submission.partition(".")[0]


def _load_table(name: str) -> list[dict[str, str]]:
    """Load the download `name`, a whitespace-separated table with a header."""
    header, *rows = (line.split() for line in read_lines(fetch_file(name)))
    return [dict(zip(header, row, strict=True)) for row in rows]


def build_toy_competition() -> Competition:
    """Build a synthetic shared task. Systems delete random words; each deletion is one error."""
    generator = Random(0)
    wordings = [dict(toy.pairs(TOY_POOL, "test", wording=index)) for index in range(5)]
    # Most toy sentences have one translation. Keep those where reference A differs from the rest.
    sources = [
        source
        for source, reference in wordings[0].items()
        if all(reference != wording[source] for wording in wordings[1:4])
    ]
    translations = [[wording[source] for source in sources] for wording in wordings]

    humans = {f"Human-{letter}": translations[index] for index, letter in enumerate("ABP")}
    systems: dict[str, list[str]] = {}
    errors = {name: [0.0] * len(sources) for name in humans}
    for name, (wording_index, deletion_probability) in TOY_SYSTEMS.items():
        systems[name] = []
        errors[name] = []
        for translation in translations[wording_index]:
            words = translation.split()
            kept_words = [word for word in words if generator.random() > deletion_probability]
            systems[name].append(" ".join(kept_words))
            errors[name].append(float(len(words) - len(kept_words)))
    assessment = {name: -mean(counts) for name, counts in errors.items()}
    return Competition("de", sources, humans, systems, assessment, errors)

"""Small shared tasks: general-domain pairs, fewer in-domain pairs, and monolingual text."""

from dataclasses import dataclass
from itertools import filterfalse
from random import Random
from typing import Any

from nmt_core.data.corpora import Corpus, load_corpus
from nmt_core.data.downloads import fetch_file
from nmt_core.data.formats import Pair, read_pairs
from nmt_core.data.large_corpora import get_prepared_paths
from nmt_core.data.leakage import HeldOutIndex
from nmt_core.data.text_io import read_lines
from nmt_core.data.toy import corpus as toy


@dataclass(frozen=True)
class Task:
    """The data of a shared task."""

    description: str
    general: Corpus
    domain: Corpus  # its `valid` is the tuning set, and its `test` the task's test set
    mono: list[str]  # in-domain text in the target language

    @property
    def authentic_corpus(self) -> Corpus:
        """All training pairs that have no sentence in common with the tuning and test sets."""
        domain = self.domain
        held_out = HeldOutIndex(domain.valid + domain.test)
        pairs = list(filterfalse(held_out.shares_sentence, self.general.train + domain.train))
        return Corpus(domain.src_lang, domain.tgt_lang, pairs, domain.valid, domain.test)

    @property
    def datasets(self) -> dict[str, Any]:
        """The pairs and lines, by the names of the parameters of `nmt_core.system`."""
        return {
            "train": self.general.train,
            "general": self.general.valid,
            "mono": self.mono,
            "in_domain": self.domain.train,
            "valid": self.domain.valid,
            "test": self.domain.test,
        }

    @property
    def texts(self) -> dict[str, Any]:
        """The languages and `datasets`, as keyword arguments of `nmt_core.system`."""
        return {"src_lang": self.domain.src_lang, "tgt_lang": self.domain.tgt_lang} | self.datasets


def _generate_toy_corpus(domain: str, **split_sizes: int) -> Corpus:
    splits = [toy.pairs(size, split, domain=domain) for split, size in split_sizes.items()]
    return Corpus("en", "de", *splits).swap_languages()


def toy_task(in_domain: int = 200, mono: int = 1000) -> Task:
    """Build a synthetic task with `in_domain` training pairs and `mono` monolingual lines.

    It is German into English, where few words have synonyms that would add noise to BLEU.
    """
    lines = toy.monolingual(mono, "en", domain="office")
    general = _generate_toy_corpus("everyday", train=1500, valid=50, test=50)
    domain = _generate_toy_corpus("office", train=in_domain, valid=60, test=100)
    return Task("the toy grammar's everyday and office sentences", general, domain, lines)


def german_task() -> Task:
    """Load English-German: Tatoeba as the general domain, and Multi30k as the task's.

    The monolingual lines describe Multi30k's training images, independently of the English.
    """
    paths = (fetch_file(f"multi30k/task2/train.{number}.de.gz") for number in range(1, 6))
    mono = [line for path in paths for line in read_lines(path)]
    domain = load_corpus("multi30k", "en", "de")
    return _build_task("Tatoeba and Multi30k", load_corpus("tatoeba-en-de"), domain, mono)


def _load_kftt_pairs(name_template: str) -> list[Pair]:
    paths = [fetch_file(name_template.format(lang)) for lang in ("en", "ja")]
    pairs = read_pairs(paths, "en", "ja")
    return [(english, japanese.replace(" ", "")) for english, japanese in pairs]


def japanese_task(in_domain: int = 15_000) -> Task:
    """Load English-Japanese: KFTT as the general domain, and `in_domain` pairs of Tatoeba.

    The monolingual lines are the Japanese of the rest of Tatoeba and of the Tanaka corpus.
    """
    general_train = _load_kftt_pairs("kftt-30k/train.{}.bz2")
    general = Corpus("en", "ja", general_train, _load_kftt_pairs("kftt-30k/tune.{}"), [])
    tatoeba = load_corpus("tatoeba-en-ja")
    pairs = tatoeba.train
    Random(0).shuffle(pairs)
    tanaka_lines = read_lines(fetch_file("small_parallel_enja/train.ja"))
    mono = [japanese for _, japanese in pairs[in_domain:]]
    mono += [line.replace(" ", "") for line in tanaka_lines]
    domain = Corpus("en", "ja", pairs[:in_domain], tatoeba.valid, tatoeba.test)
    return _build_task("KFTT's Wikipedia and Tatoeba", general, domain, mono)


def ted_task(in_domain: int = 50_000) -> Task:
    """Load English-German for GPUs: WMT14, `in_domain` pairs of TED, and the rest's German."""
    ted = load_corpus("iwslt16-en-de")
    domain = Corpus("en", "de", ted.train[:in_domain], ted.valid, ted.test)
    mono = [german for _, german in ted.train[in_domain:]]
    return _build_task("WMT14 and TED talks", load_corpus("wmt14-en-de"), domain, mono)


def _build_task(description: str, general: Corpus, domain: Corpus, mono: list[str]) -> Task:
    """Return a task whose `mono` is deduplicated, free of held-out sentences, and shuffled."""
    held_out = HeldOutIndex(domain.valid + domain.test)
    unique_lines = dict.fromkeys(line.strip() for line in mono)
    lines = [line for line in unique_lines if not held_out.shares_sentence((line, line))]
    Random(0).shuffle(lines)
    return Task(description, general, domain, lines)


def wmt20_texts(name: str, src_lang: str, tgt_lang: str) -> dict[str, Any]:
    """Return the arguments of `nmt_core.system` for the large corpus `name`.

    Kiyono et al. (2020) fine-tune on older test sets; this uses half of the validation set.
    """

    def load_split(split: str) -> list[Pair]:
        paths = get_prepared_paths(name, split, src_lang, tgt_lang)
        return list(read_pairs(paths, src_lang, tgt_lang))

    valid_pairs = load_split("valid")
    in_domain_size = len(valid_pairs) // 2
    test_index = HeldOutIndex(load_split("test"))
    pairs = list(filterfalse(test_index.shares_sentence, valid_pairs))
    return {
        "src_lang": src_lang,
        "tgt_lang": tgt_lang,
        "data": name,
        "in_domain": pairs[:in_domain_size],
        "valid": pairs[in_domain_size:],
    }

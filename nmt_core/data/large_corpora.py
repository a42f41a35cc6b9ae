"""The large benchmarks, which the scripts in data_scripts prepare, and which stay on disk."""

from dataclasses import dataclass
from pathlib import Path

from nmt_core.data.downloads import get_download_directory
from nmt_core.errors import UserError

REPORT_FILE = "report.json"  # written last, so a directory that has it is complete


@dataclass(frozen=True)
class LargeCorpusInfo:
    """The languages and approximate size of a corpus, for estimating costs before a download."""

    languages: tuple[str, str]
    pairs: int
    length: int  # mean tokens per sentence
    mono: int = 0  # lines of monolingual text, in either language


LARGE_CORPORA = {
    "iwslt14-de-en": LargeCorpusInfo(("de", "en"), 160_000, 24),
    "iwslt15-en-vi": LargeCorpusInfo(("en", "vi"), 130_000, 24),
    "iwslt16-en-de": LargeCorpusInfo(("en", "de"), 200_000, 24),
    "wmt14-en-de": LargeCorpusInfo(("en", "de"), 4_500_000, 30),
    "wmt16-en-ro": LargeCorpusInfo(("en", "ro"), 600_000, 30),
    "wmt17-en-tr": LargeCorpusInfo(("en", "tr"), 200_000, 30),
    "wmt17-zh-en": LargeCorpusInfo(("zh", "en"), 16_000_000, 30),
    "wmt20-en-de": LargeCorpusInfo(("en", "de"), 44_000_000, 30, mono=284_000_000),
    "wmt20-en-ja": LargeCorpusInfo(("en", "ja"), 17_000_000, 30, mono=17_000_000),
}


def get_script_path(name: str) -> str:
    """Return the path, relative to the repository, of the script that prepares corpus `name`."""
    return f"data_scripts/{name.replace('-', '_')}.py"


def get_prepared_paths(name: str, split: str, src_lang: str, tgt_lang: str) -> list[Path]:
    """Return the `src_lang` and `tgt_lang` files of `split` in the prepared corpus `name`."""
    directory = get_download_directory() / "prepared" / name
    if not (directory / REPORT_FILE).exists():
        raise UserError(
            f"{name} has not been prepared; in a clone, run: python {get_script_path(name)}"
        )
    return [directory / f"{split}.{language}" for language in (src_lang, tgt_lang)]

"""List the built-in corpora, or download one."""

from argparse import ArgumentParser

from nmt_core.cli.options import add_language_options
from nmt_core.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="the corpus to download")
    add_language_options(parser)
    parser.add_argument("--out", metavar="DIR", help="also write its splits there as plain text")


def run_command(name: str | None = None, out: str | None = None, **languages: str) -> None:
    from nmt_core.data.corpora import CORPORA, load_corpus

    if name is None:
        if out or languages:
            raise UserError(
                f"--out, --src-lang and --tgt-lang require a corpus NAME: {', '.join(CORPORA)}"
            )
        _list_corpora()
    elif name == "ptb":
        if languages:
            raise UserError("ptb is monolingual English text; remove --src-lang and --tgt-lang")
        _download_penn_treebank(out)
    else:
        corpus = load_corpus(name, **languages)
        if out:
            corpus.write(out)
        print(f"{name} {corpus}" + (f", written to {out}" if out else ""))


def _list_corpora() -> None:
    """Print the name, languages and description of each built-in corpus."""
    from nmt_core.data.corpora import CORPORA
    from nmt_core.data.downloads import get_download_directory
    from nmt_core.data.large_corpora import LARGE_CORPORA, get_script_path
    from nmt_core.data.vocabulary import PTB_DESCRIPTION

    for name, info in CORPORA.items():
        print(f"{name:15}{' '.join(info.languages):10}{info.about}")
    print(f"{'ptb':15}{'en':10}{PTB_DESCRIPTION}")
    for name, large_info in LARGE_CORPORA.items():
        description = f"about {large_info.pairs:,} pairs; prepare with {get_script_path(name)}"
        print(f"{name:15}{' '.join(large_info.languages):10}{description}")
    print(f"\nDownloads go to {get_download_directory()}; set NMT_DOWNLOADS to change that.")


def _download_penn_treebank(output_directory: str | None) -> None:
    """Download the Penn Treebank, and copy its splits to `output_directory` if that is given."""
    from nmt_core.data.corpora import write_text_files
    from nmt_core.data.vocabulary import fetch_penn_treebank

    paths = fetch_penn_treebank()
    if output_directory:
        contents = {f"{split}.txt": path.read_bytes() for split, path in paths.items()}
        write_text_files(output_directory, contents)
    print(f"ptb: {', '.join(paths)}, in {output_directory or paths['train'].parent}")

"""IWSLT14 German-English: TED talks, split as by fairseq, but not tokenized or lower-cased."""

from common.build import Benchmark, main
from common.layouts import AlignedFiles, SgmlFiles, expand_pattern
from common.moses import MosesLengthFilter

URL = "https://dl.fbaipublicfiles.com/fairseq/data/iwslt14/de-en.tgz"
TEST_SETS = ("TED.dev2010", "TEDX.dev2012", "TED.tst2010", "TED.tst2011", "TED.tst2012")
BENCHMARK = Benchmark(
    "iwslt14-de-en",
    train=[
        AlignedFiles(
            URL,
            expand_pattern("de-en/train.tags.de-en.{}", "de", "en"),
            tags=True,
            keep_titles=True,
        )
    ],
    valid=23,
    prefilter=MosesLengthFilter(("de", "en"), max_length=175, max_ratio=1.5),
    test=[
        SgmlFiles(URL, expand_pattern(f"de-en/IWSLT14.{name}.de-en.{{}}.xml", "de", "en"))
        for name in TEST_SETS
    ],
)

if __name__ == "__main__":
    raise SystemExit(main(BENCHMARK, __doc__))

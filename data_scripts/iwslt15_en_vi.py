"""IWSLT15 English-Vietnamese: TED talks as tokenized by Luong and Manning; tst2012 and tst2013."""

from common.archives import EN_VI
from common.build import Benchmark, main
from common.layouts import AlignedFiles, expand_pattern

BENCHMARK = Benchmark(
    "iwslt15-en-vi",
    train=[
        AlignedFiles(
            f"{EN_VI}/train-en-vi.tgz", expand_pattern("train.{}", "en", "vi"), escaped=True
        )
    ],
    valid=[
        AlignedFiles(
            f"{EN_VI}/dev-2012-en-vi.tgz", expand_pattern("tst2012.{}", "en", "vi"), escaped=True
        )
    ],
    test=[
        AlignedFiles(
            f"{EN_VI}/test-2013-en-vi.tgz", expand_pattern("tst2013.{}", "en", "vi"), escaped=True
        )
    ],
)

if __name__ == "__main__":
    raise SystemExit(main(BENCHMARK, __doc__))

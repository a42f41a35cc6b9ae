"""IWSLT16 English-German: TED talks; tst2013 and tst2014. Its archive is downloaded manually."""

from common.archives import IWSLT16
from common.build import Benchmark, main
from common.layouts import AlignedFiles, SgmlFiles, expand_pattern

NESTED_PREFIX = "2016-01/texts/en/de/en-de.tgz//en-de"
BENCHMARK = Benchmark(
    "iwslt16-en-de",
    train=[
        AlignedFiles(
            IWSLT16, expand_pattern(NESTED_PREFIX + "/train.tags.en-de.{}", "en", "de"), tags=True
        )
    ],
    valid=[
        SgmlFiles(
            IWSLT16, expand_pattern(NESTED_PREFIX + "/IWSLT16.TED.tst2013.en-de.{}.xml", "en", "de")
        )
    ],
    test=[
        SgmlFiles(
            IWSLT16, expand_pattern(NESTED_PREFIX + "/IWSLT16.TED.tst2014.en-de.{}.xml", "en", "de")
        )
    ],
)

if __name__ == "__main__":
    raise SystemExit(main(BENCHMARK, __doc__))

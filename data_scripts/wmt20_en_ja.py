"""WMT20 English-Japanese: six parallel corpora and News Crawl; newsdev2020 and newstest2020.

The task's TED talks, about one pair in a hundred, are left out.
"""

from common.archives import WMT
from common.build import Benchmark, main
from common.layouts import AlignedFiles, TsvFile, expand_pattern, locate_wmt_test_set

TASK_URL = f"{WMT}/wmt20/translation-task"
BENCHMARK = Benchmark(
    "wmt20-en-ja",
    train=[
        TsvFile(f"{WMT}/news-commentary/v15/training/news-commentary-v15.en-ja.tsv.gz", (0, 1)),
        AlignedFiles(
            "http://www.phontron.com/kftt/download/kftt-data-1.0.tar.gz",
            expand_pattern("kftt-data-1.0/data/orig/kyoto-train.{}", "en", "ja"),
        ),
        TsvFile(f"{WMT}/wikititles/v2/wikititles-v2.ja-en.tsv.gz", (1, 0)),
        TsvFile(f"{TASK_URL}/WikiMatrix/WikiMatrix.v1.en-ja.langid.tsv.gz", (1, 2)),
        TsvFile("https://nlp.stanford.edu/projects/jesc/data/split.tar.gz", (0, 1), "split/train"),
        TsvFile(
            "http://www.kecl.ntt.co.jp/icl/lirg/jparacrawl/release/2.0/bitext/en-ja.tar.gz",
            (2, 3),
            "en-ja/en-ja.bicleaner05.txt",
        ),
    ],
    valid=[locate_wmt_test_set(f"{TASK_URL}/dev.tgz", "dev/newsdev2020-enja", "en", "ja")],
    test=[locate_wmt_test_set(f"{TASK_URL}/test.tgz", "sgm/newstest2020-enja", "en", "ja")],
    also_held_out=[
        locate_wmt_test_set(f"{TASK_URL}/dev.tgz", "dev/newsdev2020-jaen", "ja", "en"),
        locate_wmt_test_set(f"{TASK_URL}/test.tgz", "sgm/newstest2020-jaen", "ja", "en"),
    ],
    news_crawl=[2019],
)

if __name__ == "__main__":
    raise SystemExit(main(BENCHMARK, __doc__))

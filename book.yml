meta:
  title: Neural Machine Translation, Step by Step
root: docs/index
subtrees:
  - entries:
      - file: README
        title: Getting started
  - caption: Foundations
    entries:
      - file: chapters/01_first_translator
      - file: chapters/02_text_to_tokens
      - file: chapters/03_measuring_translation
      - file: chapters/04_attention
      - file: chapters/05_transformer
      - file: chapters/06_search
  - caption: Training well
    entries:
      - file: chapters/07_optimisation
      - file: chapters/08_regularisation
      - file: chapters/09_distillation
      - file: chapters/10_many_gpus_and_the_bill
  - caption: Language models
    entries:
      - file: chapters/11_ngrams_to_awd_lstm
      - file: chapters/12_beyond_one_softmax
      - file: chapters/13_pretraining
  - caption: Winning a competition
    entries:
      - file: chapters/14_back_translation
      - file: chapters/15_fine_tuning_and_ensembles
      - file: chapters/16_reranking
      - file: chapters/17_the_wmt20_system
      - file: chapters/18_bleu_and_people
  - caption: Beyond word by word
    entries:
      - file: chapters/19_non_autoregressive
      - file: chapters/20_recoversat
      - file: chapters/21_reference_networks
  - caption: Solutions
    entries:
      - glob: chapters/solutions/*
  - caption: Manual
    entries:
      - file: docs/data
      - file: docs/large-corpora
      - file: docs/training
      - file: docs/techniques
      - file: docs/system
      - file: docs/scaling
      - file: docs/models
      - file: docs/language-models
      - file: docs/pretraining
      - file: docs/context
      - file: docs/translating
      - file: docs/parallel
      - file: nmt_core/bundled/README
      - file: docs/scoring
      - file: docs/library
      - file: docs/extending
      - file: docs/other-toolkits
      - file: docs/chapters
  - caption: Reference
    entries:
      - file: docs/results
      - file: docs/performance
      - file: docs/glossary
      - file: docs/index-of-techniques
      - file: docs/bibliography
      - file: docs/api
      - file: CHANGELOG

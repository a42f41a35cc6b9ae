"""Running trained models on text: translation, scoring, alignment and reranking."""

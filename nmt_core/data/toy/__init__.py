"""A synthetic English-German corpus: a lexicon, a grammar, and seeded samples of it."""

"""Results reported by other authors. None of them was measured here."""

# Test perplexity on the Penn Treebank, from the survey of Takase (2019) and the authors' code.
PTB_PERPLEXITIES = {
    "5-gram": 141.2,
    "Elman (Mikolov 2012)": 124.7,
    "medium LSTM (Zaremba 2014)": 82.7,
    "large LSTM (Zaremba 2014)": 78.4,
    "variational LSTM (Gal 2016)": 75.0,
    "RHN (Zilly 2017)": 68.5,
    "tied RHN, gate (Takase 2017)": 64.4,
    "SRU (Lei 2018)": 60.3,
    "AWD-LSTM (Merity 2018)": 57.3,
}
TRANSFORMER_XL = 54.5  # of Dai et al. (2019), with 24 million parameters

# BLEU above the baseline on NIST Chinese-English, from a talk by an author of Wei et al. (2019).
ODC_GAINS = {"LKS": 0.51, "BKS": 0.73, "BKE": 0.92, "ODC": 1.10, "ODC + LKS": 1.60}
ODC_GAINS |= {"ODC + BKS": 1.50, "ODC + BKE": 1.80, "ODC-EMA": 1.74}

# Development BLEU of stages (a) to (e), from a talk by the first author of Kiyono et al. (2020).
WMT20 = {"en-de": [42.4, 42.7, 44.9, 45.5, 45.7], "en-ja": [19.7, 22.0, 23.1, 23.9, 24.9]}

# Tokenised BLEU on WMT14 English-French, in Bahdanau et al. (2015).
ATTENTION = {"fixed context": 17.82, "attention": 26.75}

# The official BLEU of Tohoku-AIP-NTT's entries to WMT20.
OFFICIAL = {"en-de": 38.7705, "en-ja": 25.7742}

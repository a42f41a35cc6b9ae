"""A complete competition system, after Tohoku-AIP-NTT at WMT20 (Kiyono et al. 2020)."""

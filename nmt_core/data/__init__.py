"""Reading, cleaning, tokenizing and batching text. Only the batching modules import torch."""

"""The layers that models are built from.

Shapes use one alphabet: B batch size, S source length, T target length, D model width,
H attention heads, V vocabulary size, K beam size. In a boolean attention mask, True means "may be
attended to". That is the opposite of torch's and fairseq's `padding_mask`.
"""

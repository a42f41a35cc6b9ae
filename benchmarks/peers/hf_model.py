"""nmt_core's Transformer in transformers. Its Marian class is post-LN; Pegasus is pre-LN."""

from typing import Any

from transformers import PegasusConfig, PegasusForConditionalGeneration

PAD, UNK, BOS, EOS = range(4)


def build_pegasus_model(settings: dict[str, Any], vocab_size: int, dropout: float = 0.0) -> Any:
    """Return an untrained model with the sizes in nmt_core's Transformer `settings`."""
    config = PegasusConfig(
        vocab_size=vocab_size,
        d_model=settings["width"],
        encoder_layers=settings["encoder_layers"],
        decoder_layers=settings["decoder_layers"],
        encoder_attention_heads=settings.get("heads", 4),
        decoder_attention_heads=settings.get("heads", 4),
        encoder_ffn_dim=settings["feed_forward"],
        decoder_ffn_dim=settings["feed_forward"],
        activation_function="relu",
        dropout=dropout,
        attention_dropout=dropout,
        activation_dropout=dropout,
        scale_embedding=True,
        pad_token_id=PAD,
        eos_token_id=EOS,
        forced_eos_token_id=EOS,
        decoder_start_token_id=BOS,
    )
    return PegasusForConditionalGeneration(config)

"""Architecture diagrams in one visual style. Each `draw_*` function returns a `Figure`.

Shapes use B batch, S source length, T target length, D width, H heads, V vocabulary and K beam.
A diagram defines any other letter, or another use of K, in its footnote.
"""

from nmt_core.course.diagrams.adapters import draw_b_refnet, draw_cc_nmt, draw_cs_nmt, draw_m_refnet
from nmt_core.course.diagrams.canvas import Box, Canvas, Role
from nmt_core.course.diagrams.decoding import (
    draw_ensemble,
    draw_mask_predict,
    draw_nat,
    draw_recoversat,
    draw_reranking,
    draw_sat,
)
from nmt_core.course.diagrams.language_models import (
    draw_awd_lstm,
    draw_direct_output_connection,
    draw_mixture_of_softmaxes,
    draw_transformer_xl,
)
from nmt_core.course.diagrams.pretraining import (
    draw_apt,
    draw_bert,
    draw_elmo,
    draw_gpt,
    draw_word2vec,
)
from nmt_core.course.diagrams.recurrent import (
    draw_bahdanau_attention,
    draw_elman_cell,
    draw_encoder_decoder,
    draw_gru_cell,
    draw_lstm_cell,
    draw_luong_attention,
)
from nmt_core.course.diagrams.training import (
    draw_back_translation,
    draw_data_parallelism,
    draw_odc,
    draw_r_drop,
    draw_sequence_level_distillation,
    draw_word_level_distillation,
)
from nmt_core.course.diagrams.transformer import (
    draw_kv_cache,
    draw_multi_head_attention,
    draw_transformer,
    draw_transformer_block,
)

__all__ = [
    "Box",
    "Canvas",
    "Role",
    "draw_apt",
    "draw_awd_lstm",
    "draw_b_refnet",
    "draw_back_translation",
    "draw_bahdanau_attention",
    "draw_bert",
    "draw_cc_nmt",
    "draw_cs_nmt",
    "draw_data_parallelism",
    "draw_direct_output_connection",
    "draw_elman_cell",
    "draw_elmo",
    "draw_encoder_decoder",
    "draw_ensemble",
    "draw_gpt",
    "draw_gru_cell",
    "draw_kv_cache",
    "draw_lstm_cell",
    "draw_luong_attention",
    "draw_m_refnet",
    "draw_mask_predict",
    "draw_mixture_of_softmaxes",
    "draw_multi_head_attention",
    "draw_nat",
    "draw_odc",
    "draw_r_drop",
    "draw_recoversat",
    "draw_reranking",
    "draw_sat",
    "draw_sequence_level_distillation",
    "draw_transformer",
    "draw_transformer_block",
    "draw_transformer_xl",
    "draw_word2vec",
    "draw_word_level_distillation",
]

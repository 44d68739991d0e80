"""Rewrites the operators whose stock form is inexact, or would not be read a texel at a time."""

from snaplight.graph.legalizing.activations import legalize_prelu
from snaplight.graph.legalizing.attention import legalize_attention
from snaplight.graph.legalizing.base import Legalization, stock
from snaplight.graph.legalizing.convs import legalize_conv, legalize_transposed_conv
from snaplight.graph.legalizing.means import (
    in_float32,
    legalize_adaptive_average,
    legalize_group_norm,
    legalize_layer_norm,
    legalize_mean,
)
from snaplight.graph.legalizing.movements import legalize_concat, legalize_pad, legalize_reshape

LEGALIZATIONS: dict[str, Legalization] = {
    "relax.mean": in_float32(legalize_mean),
    **dict.fromkeys(("relax.variance", "relax.std"), in_float32(stock)),
    "relax.concat": legalize_concat,
    "relax.nn.prelu": legalize_prelu,
    "relax.nn.pad": legalize_pad,
    "relax.nn.layer_norm": legalize_layer_norm,
    "relax.nn.group_norm": in_float32(legalize_group_norm),
    **dict.fromkeys(("relax.reshape", "relax.flatten", "relax.expand_dims"), legalize_reshape),
    **dict.fromkeys(("relax.nn.attention", "relax.nn.attention_bias"), legalize_attention),
    **{f"relax.nn.conv{rank}d": legalize_conv for rank in (1, 2, 3)},
    **{f"relax.nn.conv{rank}d_transpose": legalize_transposed_conv for rank in (1, 2, 3)},
    **{f"relax.nn.adaptive_avg_pool{rank}d": in_float32(legalize_adaptive_average) for rank in (1, 2, 3)},
}

"""Keeps quantised weights packed: the stages that decode them are computed by the kernels that read them."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from tvm import ir, tirx

from snaplight.analysis.expressions import (
    Buffer,
    Expr,
    Var,
    cast,
    dimension_of,
    dtype_of,
    load,
    loads,
    new_buffer,
    rewrite,
    shape_of,
    substitute,
    variables,
)
from snaplight.analysis.extents import is_symbolic
from snaplight.analysis.reductions import LANES
from snaplight.analysis.stages import Axis, Stage, volume
from snaplight.graph.contractions import find_contraction
from snaplight.graph.region import Region, like_buffer

LEAST_WEIGHTS = 1 << 10  # fewer are simply expanded
WORD_BITS = 32


def starts_decoding(stage: Stage, region: Region) -> bool:
    """Whether it makes a matrix of floats from constant bytes, or from words that hold several each."""
    weights = volume(stage.axes)
    if not _is_fixed_matrix(stage, region) or weights < LEAST_WEIGHTS:
        return False
    for source in stage.sources:
        if dtype_of(source).startswith(("int", "uint")) and len(source.shape) == 2:
            bits = source.dtype.bits * math.prod(shape_of(source)) / weights
            is_packed = bits < source.dtype.bits and bits >= 2
            if is_packed or (source in region.constants and bits == source.dtype.bits == 8):
                return True
    return False


def keep_weights_packed(region: Region) -> None:
    decoders: dict[Buffer, Stage] = {}
    packer, kept = _CodePacker(region), []
    for stage in region.stages:
        whole, used = stage.inlining(decoders), [one for one in stage.sources if one in decoders]
        if starts_decoding(whole, region):
            decoders[stage.buffer] = whole
            continue
        found = find_contraction(stage, decoders) if len(used) == 1 else None
        if (
            found
            and found.has_constant_weight
            and found.channel
            and found.is_pointwise
            and found.data.source not in decoders
        ):
            decoder = decoders[found.weight.source]
            channel = decoder.axes[dimension_of(found.weight, found.channel.var)]
            buffer = like_buffer(decoder.buffer, "weights")
            region.decoders[buffer] = replace(packer.packed(decoder, channel), buffer=buffer)
            stage = stage.substituting({decoder.buffer: buffer})
        elif used and whole.loads and len(stage.axes) > 2 and set(whole.sources) <= region.constants.keys():
            stage = whole  # such as a conv's weights, which are folded
        elif used:
            stage = stage.inlining({one: packer.packed(decoders[one], decoders[one].axes[1]) for one in used})
        kept.append(stage)
    region.stages = kept


def _is_fixed_matrix(stage: Stage, region: Region) -> bool:
    is_matrix = len(stage.axes) == 2 and not is_symbolic(*stage.shape) and dtype_of(stage.buffer) == "float32"
    is_given = all(one in region.constants or one in region.inputs for one in stage.sources)
    is_direct = not any(loads(list(at.indices)) for at in stage.loads)
    is_inside = stage.buffer not in region.outputs and stage.fills_buffer and not stage.fold
    return is_matrix and is_given and is_direct and is_inside


class _CodePacker:
    """Stores a decoder's constants with its input channels first, so that neighbours read neighbours."""

    def __init__(self, region: Region) -> None:
        self._region = region
        self._arranged: dict[tuple[Buffer, bool, bool], tuple[Buffer, int, int]] = {}

    def packed(self, decoder: Stage, channel: Axis) -> Stage:
        """It may be read up to whole texels along both axes."""
        (feature,) = (axis for axis in decoder.axes if axis is not channel)

        def arrange(at: ir.TensorLoad) -> Expr:
            indices = list(at.indices)
            across = [n for n, position in enumerate(indices) if feature.var in variables(position)]
            is_by_feature = len(indices) == 2 and len(across) == 1 and indices[across[0]].same_as(feature.var)
            if at.source not in self._region.constants or not is_by_feature:
                return substitute(at, _clamped(feature))
            down = indices[1 - across[0]]
            is_codes = dtype_of(at) in ("int8", "uint8") and down.same_as(channel.var)
            buffer, bits, lowest = self._arrange(at.source, across == [0], is_codes)
            if not is_codes:
                return load(buffer, [down, feature.var])
            each = WORD_BITS // bits
            code = load(buffer, [down // each, feature.var]) >> cast(down % each * bits, "uint32")
            code = cast(code & tirx.const(2**bits - 1, "uint32"), "int32") + lowest
            codes.add(narrow := tirx.Cast(dtype_of(at), code))
            return narrow

        codes: set[Expr] = set()
        value = rewrite(decoder.value, ir.TensorLoad, arrange)
        # A code fits its byte, so a cast of it need not go through one.
        value = rewrite(
            value, tirx.Cast, lambda one: cast(one.value.value, dtype_of(one)) if one.value in codes else one
        )
        return replace(decoder, value=substitute(value, _clamped(channel)))

    def _arrange(self, source: Buffer, transposed: bool, is_codes: bool) -> tuple[Buffer, int, int]:
        """The new constant, and for codes, their bits and what zero stands for."""
        key = source, transposed, is_codes
        if key not in self._arranged:
            array = self._region.constants[source]
            array, bits, lowest = array.T if transposed else array, 0, 0
            if is_codes:
                array, bits, lowest = _words(array)
            array = np.pad(array, [(0, 0), (0, -array.shape[1] % LANES)])
            like = new_buffer("words", [1], "uint32") if is_codes else source
            self._arranged[key] = self._region.add_constant(array, like), bits, lowest
        return self._arranged[key]


def _clamped(axis: Axis) -> dict[Var, Expr]:
    return {axis.var: tirx.min(axis.var, axis.extent - 1)} if axis.extent % LANES else {}


def _words(codes: np.ndarray) -> tuple[np.ndarray, int, int]:
    """Runs of rows packed into one row of words, at 4 bits a code if all fit."""
    least, most = int(codes.min()), int(codes.max())
    bits = 4 if (least >= 0 and most < 16) or (least >= -8 and most < 8) else 8
    lowest, each = -(1 << (bits - 1)) * (least < 0), WORD_BITS // bits
    words = np.zeros((-(-len(codes) // each), codes.shape[1]), np.uint32)
    for n in range(each):
        rows = codes[n::each]
        words[: len(rows)] |= (rows.astype(np.int32) - lowest).view(np.uint32) << np.uint32(n * bits)
    return words, bits, lowest

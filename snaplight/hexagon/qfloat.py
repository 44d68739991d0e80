"""Keeps sums of float16 products in HVX's qfloat format, from v68 on.

Left alone, LLVM widens both factors and converts each partial sum back to IEEE. Schedules hold only the
plain arithmetic of `halves.pair_product`, so they also build for the host and for v66.
"""

from __future__ import annotations

from tvm import ir, tirx
from tvm_ffi import structural_equal

from snaplight.analysis.expressions import Expr, dtype_of, find, is_constant, loads, rewrite
from snaplight.hexagon import instructions as hvx
from snaplight.hexagon.halves import half_of, word_of

LANES = hvx.WORDS
_SUMS = f"float32x{LANES}"


def use_qfloat(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Runs once loops are vectorised. Changes only registers that hold nothing but such sums."""
    stores, reads = find(func.body, tirx.BufferStore), loads(func.body)
    accumulators = {
        buffer
        for buffer in {store.buffer for store in stores if _operands(store)}
        if buffer.scope() == "local"
        and all(_operands(one) or _is_zero(one.value) for one in stores if one.buffer.same_as(buffer))
        and all(dtype_of(at) == _SUMS for at in reads if at.source.same_as(buffer))
    }

    def lower(store: tirx.BufferStore) -> tirx.Stmt:
        if store.buffer in accumulators:  # zero has the same bits in both formats
            return _accumulate(store, *operands) if (operands := _operands(store)) else store
        return rewrite(store, ir.TensorLoad, lambda at: _to_ieee(at) if at.source in accumulators else at)

    return func.with_body(rewrite(func.body, tirx.BufferStore, lower)) if accumulators else func


def _accumulate(store: tirx.BufferStore, words: Expr, first: Expr, second: Expr) -> tirx.Stmt:
    """The multiply gives a vector for each half of the words. Both go to one sum, so their order is moot."""
    splat = tirx.Broadcast(word_of(first, second), LANES)
    pair = hvx.call("vmpy.qf32.hf", _bits(words), _bits(splat), dtype=hvx.PAIR)
    products = hvx.call("vadd.qf32", *hvx.halves(pair))
    total = hvx.call("vadd.qf32", _bits(tirx.BufferLoad(store.buffer, store.indices)), products)
    return tirx.BufferStore(store.buffer, tirx.reinterpret(_SUMS, total), store.indices)


def _to_ieee(sums: Expr) -> Expr:
    return tirx.reinterpret(_SUMS, hvx.call("vconv.sf.qf32", _bits(sums)))


def _operands(store: tirx.BufferStore) -> tuple[Expr, Expr, Expr] | None:
    """The words and the two scalars, if the store adds a vector's `pair_product` to its own place."""
    value = store.value
    if dtype_of(value) != _SUMS or not isinstance(value, tirx.Add) or not isinstance(value.b, tirx.Add):
        return None
    low, high = _factors(value.b.a), _factors(value.b.b)
    if not (low and high and structural_equal(value.a, tirx.BufferLoad(store.buffer, store.indices))):
        return None
    for words in find(low[0], ir.Expr):
        if ir.is_prim_expr(words) and dtype_of(words) == f"uint32x{LANES}":
            halves = [half_of(words, 0), half_of(words, 1)]
            if structural_equal([low[0], high[0]], halves):
                return words, low[1], high[1]
    return None


def _factors(product: Expr) -> tuple[Expr, Expr] | None:
    """A vector and a scalar, both as they were before they were widened."""
    if not (isinstance(product, tirx.Mul) and isinstance(product.b, tirx.Broadcast)):
        return None
    vector, scalar = product.a, product.b.value
    if (
        isinstance(vector, tirx.Cast)
        and isinstance(scalar, tirx.Cast)
        and dtype_of(scalar.value) == "float16"
    ):
        return vector.value, scalar.value
    return None


def _is_zero(value: Expr) -> bool:
    return isinstance(value, tirx.Broadcast) and is_constant(value.value, 0)


def _bits(vector: Expr) -> Expr:
    return tirx.reinterpret(hvx.VECTOR, vector)

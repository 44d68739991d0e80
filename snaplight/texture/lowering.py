"""Turns loads and stores of texture-scoped buffers into image reads and writes.

This replaces TVM's `TextureFlatten`, whose stores end up scalar, with one lane's value in all four.
It runs once blocks are gone, and before loops are vectorised.
"""

from __future__ import annotations

from collections import Counter

from tvm import ir, tirx

from snaplight.analysis.expressions import (
    COMPARISONS,
    Buffer,
    Expr,
    Var,
    cast,
    dtype_of,
    find,
    flatten,
    index,
    load,
    loads,
    new_buffer,
    rewrite,
    variables,
)
from snaplight.analysis.parsing import statements
from snaplight.analysis.reductions import LANES
from snaplight.texture.scopes import image_axes, is_texture

WHOLE_TEXEL = tirx.Ramp(index(0), index(1), LANES)


def lower_textures(body: tirx.Stmt) -> tirx.Stmt:
    """Each texture store of `body` must be one of its `texel_stores`."""
    body = rewrite(body, tirx.For, lambda loop: _gather_texels(_unroll_if_unsafe(loop)))
    expanded = (tirx.ForKind.UNROLLED, tirx.ForKind.VECTORIZED)
    known = {loop.loop_var for loop in find(body, tirx.For) if loop.kind in expanded}
    changing = _overwritten(body)
    return rewrite(
        body, ir.TensorLoad, lambda at: _read(at, known, changing) if is_texture(at.source.scope()) else at
    )


def guard_buffer_selects(body: tirx.Stmt) -> tirx.Stmt:
    """A select computes both sides, so one that may keep a buffer read in range becomes a branch.

    TVM's `RewriteUnsafeSelect` does this for registers too, and each branch then reads its texels again.
    """

    def guard(select: tirx.Select) -> Expr:
        sides = [select.true_value, select.false_value]
        is_unsafe = any(at.source.scope() != "local" or variables(list(at.indices)) for at in loads(sides))
        is_scalar = dtype_of(select.condition) == "bool"
        return tirx.if_then_else(select.condition, *sides) if is_unsafe and is_scalar else select

    return rewrite(body, tirx.Select, guard)


def name_store_indices(body: tirx.Stmt) -> tirx.Stmt:
    """Works around TVM, which prints an index's own declarations in the middle of its vector store."""

    def name(store: tirx.BufferStore) -> tirx.Stmt:
        ramp = store.indices[-1] if store.indices else None
        if not isinstance(ramp, tirx.Ramp) or not find(ramp.base, tirx.Let):
            return store
        first = tirx.Var("first", dtype_of(ramp.base))
        named = tirx.BufferStore(store.buffer, store.value, [tirx.Ramp(first, ramp.stride, ramp.lanes)])
        return tirx.stmt_seq(tirx.Bind(first, ramp.base), named)

    return rewrite(body, tirx.BufferStore, name)


def texel_stores(loop: tirx.For) -> list[tirx.BufferStore]:
    """The texture stores for which one run of `loop` writes the four lanes of one texel."""
    if not (isinstance(loop.extent, tirx.IntImm) and loop.extent.value == LANES):
        return []
    changing = {loop.loop_var, *(bind.var for bind in find(loop.body, tirx.Bind))}
    changing |= {store.buffer for store in find(loop.body, tirx.BufferStore)}

    def search(statement: tirx.Stmt) -> list[tirx.BufferStore]:
        if isinstance(statement, tirx.SeqStmt):
            return [store for child in statement.seq for store in search(child)]
        if isinstance(statement, tirx.IfThenElse) and statement.else_case is None:
            return search(statement.then_case) if changing.isdisjoint(variables(statement.condition)) else []
        if isinstance(statement, tirx.BufferStore) and is_texture(statement.buffer.scope()):
            *position, lane = statement.indices
            return (
                [statement]
                if lane.same_as(loop.loop_var) and changing.isdisjoint(variables(position))
                else []
            )
        return []

    return search(loop.body)


def _gather_texels(loop: tirx.For) -> tirx.Stmt:
    """Collect each texel in registers, and write it after the loop, however the loop is later lowered."""
    texels = {one: new_buffer("texel", [LANES], dtype_of(one.buffer), "local") for one in texel_stores(loop)}
    if not texels:
        return loop

    def collect(store: tirx.BufferStore) -> tirx.Stmt:
        return tirx.BufferStore(texels[store], store.value, [loop.loop_var]) if store in texels else store

    def writes(body: tirx.Stmt) -> list[tirx.Stmt]:
        found = []
        for statement in statements(body):
            if statement in texels:
                found += _write(statement, texels[statement])
            elif isinstance(statement, tirx.IfThenElse) and (inner := writes(statement.then_case)):
                found.append(tirx.IfThenElse(statement.condition, tirx.stmt_seq(*inner), None))
        return found

    kind = tirx.ForKind.UNROLLED if loop.kind == tirx.ForKind.SERIAL else loop.kind
    filling = tirx.For(
        loop.loop_var, loop.min, loop.extent, kind, rewrite(loop.body, tirx.BufferStore, collect)
    )
    return tirx.stmt_seq(*map(tirx.AllocBuffer, texels.values()), filling, *writes(loop.body))


def _unroll_if_unsafe(loop: tirx.For) -> tirx.For:
    """Adreno's arithmetic is scalar, so unrolling the lanes costs nothing but source text."""
    if loop.kind != tirx.ForKind.VECTORIZED or _vectorises_correctly(loop):
        return loop
    return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.UNROLLED, loop.body)


def _vectorises_correctly(loop: tirx.For) -> bool:
    """TVM leaves the lane in a texture read's coordinates, and gets vectors of bools and bytes wrong."""
    lane, reads = loop.loop_var, loads(loop.body)
    for at in reads:
        if is_texture(at.source.scope()) and variables(at.indices[-1]) - {lane}:
            return False  # its selects bind names, which the vectoriser would bind twice
        if is_texture(at.source.scope()) and lane in variables(at):
            *position, last = at.indices
            if lane in variables(position) or not last.same_as(lane) or loop.extent.value != LANES:
                return False
    if any(lane in variables(test) for test in find(loop.body, (*COMPARISONS, tirx.Select))):
        return False
    typed = [*reads, *find(loop.body, tirx.Cast), *(one.buffer for one in find(loop.body, tirx.BufferStore))]
    return not any(dtype_of(expr) in ("bool", "int8", "uint8") for expr in typed)


def _address(texture: Buffer, indices: list[Expr]) -> list[Expr]:
    """The leading arguments of both intrinsics: the image, x, y, the layer and a texel's bits."""
    coordinates = [
        cast(flatten([indices[axis] for axis in axes], [texture.shape[axis] for axis in axes]), "int32")
        for axes in image_axes(len(indices), texture.scope())
    ]
    return [texture.data, *coordinates, index(LANES * texture.dtype.bits)]


def _write(store: tirx.BufferStore, texel: Buffer) -> list[tirx.Stmt]:
    # The code generator reuses an earlier value whose text is the same, so each needs a name of its own.
    value = tirx.Var("value", f"{dtype_of(texel)}x{LANES}")
    arguments = [*_address(store.buffer, list(store.indices)), value]
    call = ir.Call(ir.Op.get("tirx.texture2d_store"), arguments, ret_ty=ir.PrimType("int32"))
    return [tirx.Bind(value, tirx.BufferLoad(texel, [WHOLE_TEXEL])), tirx.Evaluate(call)]


def _overwritten(body: tirx.Stmt) -> set[Buffer]:
    """The buffers that may have an element stored more than once."""
    counts = Counter(store.buffer for store in find(body, tirx.BufferStore))
    return {buffer for buffer, count in counts.items() if count > 1} | {
        store.buffer
        for loop in find(body, tirx.For)
        for store in find(loop.body, tirx.BufferStore)
        if loop.loop_var not in variables(store.indices)
    }


def _read(at: ir.TensorLoad, known: set[Var], changing: set[Buffer]) -> Expr:
    for axis, position in enumerate(at.indices[:-1]):
        # The code generator would reuse an earlier read whose coordinates have the same text.
        if not changing.isdisjoint(variables(position)):
            name = tirx.Var("position", dtype_of(position))
            moved = load(at.source, [*at.indices[:axis], name, *at.indices[axis + 1 :]])
            return tirx.Let(name, position, _read(moved, known, changing))
    address, lane = _address(at.source, list(at.indices)), at.indices[-1]

    def read(which: Expr) -> Expr:
        return ir.Call(ir.Op.get("tirx.texture2d_load"), [*address, which], ret_ty=at.ty)

    if variables(lane) <= known:
        return read(lane)
    # Indexing a texel by a run-time lane would put it in private memory.
    # The lanes get names first, or each choice would become a branch with a read of its own.
    names = [tirx.Var("lane", dtype_of(at)) for _ in range(LANES)]
    is_even, is_low = tirx.EQ(lane % 2, tirx.const(0, dtype_of(lane))), lane < 2
    value = tirx.Select(is_low, tirx.Select(is_even, *names[:2]), tirx.Select(is_even, *names[2:]))
    for number, name in enumerate(names):
        value = tirx.Let(name, read(index(number)), value)
    return value

"""Collects a function's statements, and keeps its vector accesses within their buffers."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

from tvm import ir, s_tir, tirx
from tvm.sym import Analyzer

from snaplight.analysis.expressions import (
    Buffer,
    Expr,
    dtype_of,
    flatten,
    index,
    is_constant,
    load,
    new_buffer,
    rewrite,
    shape_of,
    substitute,
)
from snaplight.analysis.parsing import statements
from snaplight.analysis.stages import Axis, volume
from snaplight.analysis.strides import Access, Offset, dense
from snaplight.hexagon import instructions as hvx
from snaplight.hexagon.allocation import VTCM
from snaplight.hexagon.instructions import VECTOR_BYTES, WORD_BYTES, Vector
from snaplight.hexagon.stores import store_barrier
from snaplight.schedule_rules.hexagon.vtcm import staged_loop
from snaplight.targets import Hexagon

# Packets. Below this a loop stays on one thread, since starting the others takes some hundreds.
LEAST_PARALLEL_WORK = 4000


class Program:
    """Offsets and counts are in elements of the buffer that they go with."""

    def __init__(self) -> None:
        self._is_parallel = False
        self._scopes: list[list[tirx.Stmt]] = [[]]
        self._scratch: list[Buffer] = []
        self._ranges = Analyzer()
        self._stored: set[Buffer] = set()

    def schedule(self, func: tirx.PrimFunc, temporaries: Sequence[Buffer] = ()) -> s_tir.Schedule:
        """`func` with these statements as its body. `temporaries` are those of its own that they use."""
        # TVM cuts a temporary down to the indices that are used, so its last axis must hold all of it.
        flat = {one: _in_one_row(one) for one in temporaries}

        def flattened(at: ir.TensorLoad) -> Expr:
            if at.source not in flat or all(is_constant(one, 0) for one in list(at.indices)[:-1]):
                return at
            return self.read(at.source, flatten(at.indices, shape_of(at.source)))

        own = self._scopes[0]
        if flat:
            own = substitute(rewrite(own, ir.TensorLoad, flattened), flat)
        body = tirx.stmt_seq(*map(tirx.AllocBuffer, [*self._scratch, *flat.values()]), *own)
        root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", body))
        return s_tir.Schedule(func.with_body(root))

    def scratch(self, name: str, count: int, dtype: str) -> Buffer:
        """Whole vectors and a spare one, so that a vector may start at any of the `count` elements."""
        lanes = VECTOR_BYTES // item_bytes(dtype)
        shape = [(math.ceil(count / lanes) + 1) * lanes]
        self._scratch.append(_aligned(name, shape, dtype))
        return self._scratch[-1]

    def table(self, name: str, axes: Sequence[Axis], dtype: str) -> Access:
        return Access(self.scratch(name, volume(axes), dtype), 0, dense(axes))

    def register(self, start: Vector) -> Register:
        buffer = new_buffer("total", [1], hvx.VECTOR, "local")
        self.add(tirx.AllocBuffer(buffer))
        register = Register(self, buffer)
        register.set(start)
        return register

    def add(self, statement: tirx.Stmt) -> None:
        self._scopes[-1].append(statement)

    def include(self, other: s_tir.Schedule) -> None:
        """Add the statements of another program's schedule."""
        self._scopes[-1].extend(statements(other.mod["main"].body.block.body))

    def let(self, value: Expr) -> Expr:
        if isinstance(value, ir.Var | tirx.IntImm):
            return value
        self.add(tirx.Bind(var := tirx.Var("v", dtype_of(value)), value))
        return var

    @contextlib.contextmanager
    def loop(self, extent: int, work: float = 0) -> Iterator[Offset]:
        """`work` is the whole loop's, in packets. The outermost loop with enough of it is parallel."""
        if extent == 1:
            yield 0
            return
        var, was_parallel = tirx.Var("i", "int32"), self._is_parallel
        is_parallel = not was_parallel and work >= LEAST_PARALLEL_WORK
        self._ranges.bind(var, ir.Range(index(0), index(extent)))
        self._scopes.append([])
        self._is_parallel |= is_parallel
        yield var
        self._is_parallel = was_parallel
        kind = tirx.ForKind.PARALLEL if is_parallel else tirx.ForKind.SERIAL
        body = tirx.stmt_seq(*self._scopes.pop())
        self.add(tirx.For(var, index(0), index(extent), kind, body))

    @contextlib.contextmanager
    def nest(self, axes: Sequence[Axis], work: float = 0) -> Iterator[dict[Axis, Offset]]:
        """With `work`, the first axis that can occupy all threads, or else the longest, goes outermost."""
        if work and axes:
            first = max(axes, key=lambda axis: min(axis.extent, Hexagon.threads))
            axes = [first, *(axis for axis in axes if axis is not first)]
        with contextlib.ExitStack() as stack:
            yield {axis: stack.enter_context(self.loop(axis.extent, work)) for axis in axes}

    @contextlib.contextmanager
    def staged(self, source: Buffer, count: int, size: int) -> Iterator[tuple[Offset, Buffer]]:
        """A serial loop over `count` tiles of `size` elements: each one's number, and its copy in VTCM."""
        number, tile = tirx.Var("tile", "int32"), new_buffer("staged", [size], dtype_of(source), VTCM)
        self._ranges.bind(number, ir.Range(index(0), index(count)))
        self._scopes.append([])
        yield number, tile
        body = tirx.stmt_seq(*self._scopes.pop())
        self.add(staged_loop(number, count, source, tile, body))

    @property
    def depth(self) -> int:
        return len(self._scopes)

    @contextlib.contextmanager
    def hoisted(self, depth: int) -> Iterator[None]:
        """Put statements before the loops that were opened since `depth`."""
        scopes, self._scopes = self._scopes, self._scopes[:depth]
        yield
        self._scopes = scopes

    def chunks(self, extent: int, size: int, work: float = 0) -> Iterator[tuple[Offset, int]]:
        """Starts and counts: once within a loop over the whole chunks, and once for what is left."""
        if extent >= size:
            with self.loop(extent // size, work) as number:
                yield number * size, size
        if extent % size:
            yield extent - extent % size, extent % size

    def load(self, buffer: Buffer, offset: Offset, count: int = VECTOR_BYTES) -> Vector:
        """A vector that starts with these elements. The rest of it is arbitrary."""
        size = item_bytes(dtype_of(buffer))
        lanes, start = VECTOR_BYTES // size, offset
        # A buffer of less than a vector is aligned, so a whole vector from its start stays in its page.
        last = max(math.prod(shape_of(buffer)) - lanes, 0)
        if count < lanes and self._ranges.const_int_bound(index(offset)).max_value > last:
            start = tirx.min(index(offset), last)
        vector = hvx.viewed(load(buffer, _flat(buffer, start, lanes)), "int32")
        return self.let(vector if start is offset else hvx.call("vror", vector, (offset - start) * size))

    def store(self, buffer: Buffer, offset: Offset, vector: Vector, count: int = VECTOR_BYTES) -> None:
        """Store the first `count` elements of the vector."""
        self._stored.add(buffer)
        dtype = dtype_of(buffer)
        lanes = VECTOR_BYTES // item_bytes(dtype)
        value, at = hvx.viewed(vector, dtype), _flat(buffer, offset, lanes)
        if count >= lanes:
            self.add(tirx.BufferStore(buffer, value, at))
        else:
            self.add(tirx.Evaluate(tirx.op.masked_store(buffer, value, *at, hvx.first_lanes(count, lanes))))

    def store_all(self, buffer: Buffer, offset: Offset, vectors: Sequence[Vector], count: int) -> None:
        lanes = VECTOR_BYTES // item_bytes(dtype_of(buffer))
        for first, vector in zip(range(0, count, lanes), vectors, strict=False):
            self.store(buffer, offset + first, vector, count - first)

    def finish_vector_stores(self, buffer: Buffer) -> None:
        """Call this before scalar stores that overwrite what vectors have stored."""
        if buffer in self._stored:
            self.add(store_barrier(buffer))

    def read(self, buffer: Buffer, offset: Offset, count: int = 1) -> Expr:
        return load(buffer, _flat(buffer, offset, count))

    def write(self, buffer: Buffer, offset: Offset, value: Expr, count: int = 1) -> None:
        self.add(tirx.BufferStore(buffer, value, _flat(buffer, offset, count)))

    def word(self, buffer: Buffer, offset: Offset) -> Expr:
        """Four bytes in a scalar register."""
        return self.let(tirx.reinterpret("int32", self.read(buffer, offset, WORD_BYTES)))


class Register:
    """A vector that a loop updates."""

    def __init__(self, program: Program, buffer: Buffer) -> None:
        self._program, self._buffer = program, buffer

    @property
    def value(self) -> Vector:
        return load(self._buffer, [0])

    def set(self, value: Vector) -> None:
        self._program.write(self._buffer, 0, value)


def item_bytes(dtype: str) -> int:
    return ir.PrimType(dtype).dtype.itemsize


def _aligned(name: str, shape: Sequence[int], dtype: str) -> Buffer:
    return tirx.decl_buffer(list(shape), dtype, name, data_alignment=VECTOR_BYTES, layout=None)


def _in_one_row(buffer: Buffer) -> Buffer:
    shape = shape_of(buffer)
    return _aligned(buffer.name, [*[1] * (len(shape) - 1), math.prod(shape)], dtype_of(buffer))


def _flat(buffer: Buffer, offset: Offset, count: int) -> list[Expr]:
    """The last index runs over the whole buffer, which is compact."""
    last = index(offset) if count == 1 else tirx.Ramp(index(offset), index(1), count)
    return [*[index(0)] * (len(buffer.shape) - 1), last][: len(buffer.shape)]

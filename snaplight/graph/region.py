"""A run of Relax bindings as one list of stages, over tensors in the model's own layout."""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from tvm import ir, relax, tirx

from snaplight.analysis.expressions import Buffer, cast, dtype_of, find, load, new_buffer, rewrite, shape_of
from snaplight.analysis.identities import with_infinite_identities
from snaplight.analysis.parsing import read_stages
from snaplight.analysis.stages import MOST_INLINED_LOADS, Declined, Stage, axes_for, vars_of
from snaplight.analysis.widths import widen_floats, widened
from snaplight.graph.tensors import array_of, tensor_dtype

Value: TypeAlias = Buffer | tuple[Buffer, ...]
MOST_NODES = 600  # in one inlined expression


@dataclass(frozen=True)
class Operator:
    """A function's stages, with all float16 arithmetic done in float32."""

    name: str
    params: tuple[Buffer, ...]
    temporaries: tuple[Buffer, ...]
    stages: tuple[Stage, ...]

    @classmethod
    def of(cls, name: str, func: tirx.PrimFunc, inputs: int, symbolic: bool) -> Operator:
        stages = read_stages(with_infinite_identities(func), symbolic)
        written = {stage.buffer for stage in stages}
        if written & set(func.params) != set(func.params[inputs:]):
            raise Declined("it does not write exactly its outputs")
        if not all(stage.fills_buffer for stage in stages):
            raise Declined("a block does not fill its buffer in order")
        buffers = [*func.params, *func.body.block.alloc_buffers]
        wide = {one: new_buffer(one.name, shape_of(one), widened(dtype_of(one))) for one in buffers}
        params, temporaries = list(wide.values())[: len(func.params)], list(wide.values())[len(func.params) :]
        return cls(name, tuple(params), tuple(temporaries), tuple(_widened(one, wide) for one in stages))


def _widened(stage: Stage, buffers: dict[Buffer, Buffer]) -> Stage:
    buffer = buffers[stage.buffer]
    fold = stage.fold and replace(stage.fold, identity=widen_floats(stage.fold.identity))
    # A cast up from float16 now does nothing, and would hide that a conv multiplies two loads.
    value = rewrite(widen_floats(stage.value, buffers), tirx.Cast, lambda one: cast(one.value, dtype_of(one)))
    return replace(stage, buffer=buffer, value=cast(value, dtype_of(buffer)), fold=fold)


class Cache(NamedTuple):
    number: int  # of the model's input
    axis: int
    capacity: int  # along that axis


@dataclass
class Region:
    stages: list[Stage] = field(default_factory=list)
    inputs: dict[Buffer, ir.Var] = field(default_factory=dict)
    constants: dict[Buffer, np.ndarray] = field(default_factory=dict)
    outputs: dict[Buffer, ir.Var] = field(default_factory=dict)
    declared: dict[Buffer, str] = field(default_factory=dict)  # the model's dtype; none for a temporary
    texel_axes: dict[Buffer, int] = field(default_factory=dict)  # along which a reduction wants it packed
    values: dict[ir.Expr, Value] = field(default_factory=dict)
    inner: set[Buffer] = field(default_factory=set)  # reductions that only the next kernel uses, and computes
    decoders: dict[Buffer, Stage] = field(default_factory=dict)  # of weights that are decoded when read
    caches: dict[Buffer, Cache] = field(default_factory=dict)

    @property
    def weights(self) -> ChainMap[Buffer, Any]:
        return ChainMap(self.constants, self.decoders)

    def add_call(self, var: ir.Var, operator: Operator, arguments: Sequence[ir.Expr]) -> None:
        buffers = [self._read(one, like) for one, like in zip(arguments, operator.params, strict=False)]
        is_tuple = isinstance(var.ty, ir.TupleType)
        types = var.ty.fields if is_tuple else [var.ty]
        results = [
            self._tensor(operator.name, like, ty)
            for like, ty in zip(operator.params[len(arguments) :], types, strict=True)
        ]
        temporaries = [like_buffer(one, operator.name) for one in operator.temporaries]
        own = dict(zip(operator.params + operator.temporaries, buffers + results + temporaries, strict=True))
        self.stages += [stage.with_own_axes(own) for stage in operator.stages]
        self.values[var] = tuple(results) if is_tuple else results[0]

    def add_append(self, var: ir.Var, cache: Cache, start: int, new: ir.Expr, shape: Sequence[int]) -> None:
        """`var` is the cache once `new`, of this shape, is stored in it from `start` on."""
        axes, dtype = axes_for(shape), widened(tensor_dtype(var.ty))
        value = load(self._read(new, new_buffer("new", shape, dtype)), vars_of(axes))
        whole = [extent + start if n == cache.axis else extent for n, extent in enumerate(shape)]
        self.values[var] = buffer = self._tensor("append", new_buffer("cache", whole, dtype), var.ty)
        indices = tuple(axis.var + start if n == cache.axis else axis.var for n, axis in enumerate(axes))
        self.stages.append(Stage(buffer, axes, indices, value))
        self.caches[buffer] = cache

    def add_output(self, var: ir.Var, buffer: Buffer) -> None:
        """Outputs are copies, so that the tensor itself is free to take another layout."""
        output = self._tensor("output", buffer, var.ty)
        self.stages.append(Stage.copy(buffer, output))
        self.outputs[output] = var

    def add_constant(self, array: np.ndarray, like: Buffer) -> Buffer:
        """A new constant, stored in the dtype that `like` would be."""
        buffer = new_buffer("constant", array.shape, dtype_of(like))
        self.constants[buffer], self.declared[buffer] = array, self.declared.get(like, dtype_of(like))
        return buffer

    def arguments(self, stages: Sequence[Stage]) -> int:
        """How many tensors a kernel takes that computes these stages and stores one."""
        read = self.stored_as(source for stage in stages for source in stage.sources)
        return len(read - {stage.buffer for stage in stages}) + 1

    def stored_as(self, buffers: Iterable[Buffer]) -> set[Buffer]:
        """The tensors that hold these. A decoded weight is its packed values, its scales and its zeros."""
        return {
            part
            for one in buffers
            for part in (self.decoders[one].sources if one in self.decoders else [one])
        }

    def replace_stages(self, replaced: Mapping[Stage, Sequence[Stage]]) -> None:
        self.stages = [new for stage in self.stages for new in replaced.get(stage, [stage])]

    def drop_unused(self) -> None:
        needed, kept = set(self.outputs), []
        for stage in reversed(self.stages):
            if stage.buffer in needed:
                kept.append(stage)
                needed.update(self.stored_as(stage.sources), stage.sources)
        self.stages = kept[::-1]
        self.constants = {buffer: array for buffer, array in self.constants.items() if buffer in needed}

    def _tensor(self, name: str, like: Buffer, ty: relax.TensorType) -> Buffer:
        buffer = like_buffer(like, name)
        self.declared[buffer] = tensor_dtype(ty)
        return buffer

    def _read(self, argument: ir.Expr, like: Buffer) -> Buffer:
        if argument not in self.values:
            self.values[argument] = buffer = self._tensor("input", like, argument.ty)
            if isinstance(argument, ir.GenericConst):
                self.constants[buffer] = array_of(argument)
            else:
                self.inputs[buffer] = argument
        return self.values[argument]


class _Reader(Protocol):
    @property
    def sources(self) -> list[Buffer]: ...


Reader = TypeVar("Reader", bound=_Reader)


def readers_of(steps: Iterable[Reader]) -> defaultdict[Buffer, list[Reader]]:
    """The stages or kernels that read each buffer, in order."""
    readers = defaultdict(list)
    for step in steps:
        for source in step.sources:
            readers[source].append(step)
    return readers


def is_too_large(stage: Stage) -> bool:
    return len(stage.loads) > MOST_INLINED_LOADS // 2 or len(find(stage.value, ir.Expr)) > MOST_NODES


def like_buffer(buffer: Buffer, name: str) -> Buffer:
    return new_buffer(name, shape_of(buffer), dtype_of(buffer))

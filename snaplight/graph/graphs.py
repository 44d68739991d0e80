"""A model's graph as calls of kernels, with what a launch plan needs to know of its sizes and caches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import tvm
from tvm import ir, relax
from tvm.sym import Analyzer
from tvm.target import Target

from snaplight.errors import InputError, ModelError
from snaplight.graph.caches import keep_caches
from snaplight.graph.conditions import conditions_of, least_sizes, size_names
from snaplight.graph.formulas import NoFormula, formula_of
from snaplight.graph.inspections import answer_inspections
from snaplight.graph.options import Options
from snaplight.graph.pipeline import to_kernels
from snaplight.graph.shapes import Bounds, Caches, Shapes
from snaplight.graph.sources import OnnxSource, RelaxSource
from snaplight.graph.tensors import dimensions_of
from snaplight.runtime.formulas import Extent
from snaplight.runtime.sizing import Sizing


@dataclass(frozen=True)
class Graph:
    mod: tvm.IRModule
    inputs: Sequence[str]
    outputs: Sequence[str] | None
    cached: Mapping[int, int]  # the position of each cache among the inputs, and among the outputs
    sizing: Sizing
    conditions: tuple[Extent, ...]
    stepping_size: str | None  # the size that a run adds to the caches, if it may be 1

    @classmethod
    def of(
        cls,
        source: OnnxSource | RelaxSource,
        shapes: Shapes,
        bounds: Bounds,
        caches: Caches,
        target: Target,
        options: Options,
    ) -> Graph:
        mod = answer_inspections(source.with_shapes(shapes, bounds))
        inputs, main, cached = list(source.inputs), mod["main"], {}
        least, length = least_sizes(main), None
        added: Extent = 0
        if caches:
            outputs = source.outputs or _numbered(len(_results(main)))
            cached = {inputs.index(name): _position(output, outputs) for name, output in caches.items()}
            mod = keep_caches(mod, cached, inputs)
            length, added = _growth(main, cached)
        may_be_empty = tuple(size for size in least if least[size] == 0 and size not in (length, added))
        sizing = Sizing(bounds, length, added, may_be_empty=may_be_empty)
        if length and (fewest := sizing.span(added)[0]) > bounds[length]:
            raise InputError(
                f"each run adds {fewest} positions, but the bound of {length!r} is {bounds[length]}"
            )
        stepping = added if isinstance(added, str) and least.get(added, 1) <= 1 else None
        conditions = tuple(conditions_of(main))
        return cls(
            to_kernels(mod, target, options), inputs, source.outputs, cached, sizing, conditions, stepping
        )

    def output_names(self, count: int) -> list[str]:
        """Of the `count` that are not caches."""
        names = self.outputs or _numbered(count + len(self.cached))
        return [name for position, name in enumerate(names) if position not in self.cached.values()]


def _numbered(count: int) -> list[str]:
    return [f"output{number}" for number in range(count)]


def _results(main: relax.Function) -> Sequence[ir.Type]:
    result = main.body.body.ty
    return result.fields if isinstance(result, ir.TupleType) else [result]


def _position(output: str, outputs: Sequence[str]) -> int:
    if output not in outputs:
        raise InputError(
            f"the model has no output {output!r}; its outputs are {', '.join(map(repr, outputs))}"
        )
    return outputs.index(output)


def _growth(main: relax.Function, cached: Mapping[int, int]) -> tuple[str, Extent]:
    """The size that is the caches' length, and how much a run adds to it."""
    found, sizes = set(), size_names(main)
    for before, after in cached.items():
        pairs = zip(dimensions_of(main.params[before].ty), dimensions_of(_results(main)[after]), strict=True)
        length, longer = next(pair for pair in pairs if pair[0] in sizes)
        try:
            found.add((sizes[length], formula_of(Analyzer().simplify(longer - length), sizes)))
        except NoFormula:
            raise ModelError(f"a cache grows to {longer}, which does not follow from the inputs") from None
    if len(found) > 1:
        ways = " and ".join(sorted(f"{length!r} by {added}" for length, added in found))
        raise ModelError(f"all caches must have one length and grow alike, but a run lengthens {ways}")
    return found.pop()

"""Decides which shapes a model is compiled for: once within its bounds, or again for each run's inputs."""

from __future__ import annotations

from collections.abc import Mapping

from tvm.target import Target

from snaplight.analysis.extents import BOUNDS
from snaplight.errors import InputError
from snaplight.graph.shapes import (
    Bounds,
    Caches,
    Shape,
    Shapes,
    bound_shapes,
    checked_bounds,
    free_dimensions,
    named_shapes,
    with_sizes,
)
from snaplight.graph.sources import PrimFuncSource, Source
from snaplight.runtime.formulas import format_shape
from snaplight.runtime.inputs import check_known, check_names
from snaplight.runtime.sizing import Sizing
from snaplight.targets import is_hexagon

Variant = tuple[tuple[str, Shape], ...]  # each input's name and shape, in which bounded sizes are names


class Variants:
    def __init__(
        self,
        source: Source,
        shapes: Shapes | None,
        bounds: Bounds | None,
        caches: Caches | None,
        target: Target,
    ) -> None:
        declared = {name: shape for name, (shape, _) in source.inputs.items()}
        self._declared = named_shapes(declared, shapes or {}, bounds)
        self._limits = _stated_bounds(source, self._declared) | checked_bounds(bounds)
        self.caches = _checked_caches(caches, self._declared, self._limits)
        if self.caches and (is_hexagon(target) or isinstance(source, PrimFuncSource)):
            raise InputError("caches are for ONNX and Relax models on an Adreno")
        if shapes or caches:  # they leave nothing to be fixed by a run
            bound_shapes(declared, shapes or {}, self._limits)
        # Hexagon's rules need fixed shapes, so there the bounds only check the inputs.
        self.bounds: Bounds = {} if is_hexagon(target) else self._limits
        self.is_single = not any(free_dimensions(one, self.bounds) for one in self._declared.values())

    def largest(self) -> Variant:
        """Raises InputError for a dimension that is neither fixed nor bounded."""
        shapes = bound_shapes(self._declared, {}, self._limits)
        fixed: Mapping[int | str, int] = {
            size: n for size, n in self._limits.items() if size not in self.bounds
        }
        return tuple((name, tuple(fixed.get(dim, dim) for dim in shape)) for name, shape in shapes.items())

    def taking(self, real: Mapping[str, tuple[int, ...]]) -> Variant:
        """The one for inputs of these shapes."""
        check_names(real, self._declared)
        known = [(name, self._declared[name], shape) for name, shape in real.items()]
        Sizing.of_any_model(self._limits).read(known)
        given = {name: with_sizes(declared, shape, self.bounds) for name, declared, shape in known}
        return tuple(bound_shapes(self._declared, given, self.bounds).items())


def _checked_caches(caches: Caches | None, shapes: Mapping[str, Shape], bounds: Bounds) -> Caches:
    if not isinstance(caches, Mapping | None):
        raise InputError(f"caches must be a mapping from input to output, not {type(caches).__name__}")
    caches = dict(caches or {})
    for name, output in caches.items():
        check_known(name, shapes)
        if sum(dim in bounds for dim in shapes[name]) != 1:
            raise InputError(
                f"cache {name!r} has the shape {format_shape(shapes[name])}: "
                "give its length a bound, and fix its other dimensions"
            )
        if list(caches.values()).count(output) > 1:
            raise InputError(f"output {output!r} is given for two caches")
    return caches


def _stated_bounds(source: Source, shapes: Mapping[str, Shape]) -> dict[str, int]:
    """Those in the model's own attribute, for the dimensions that are still symbolic."""
    dims = {dim for shape in shapes.values() for dim in shape}
    stated = source.attributes.get(BOUNDS, {}) if source.attributes else {}
    return checked_bounds({str(size): int(bound) for size, bound in stated.items() if size in dims})

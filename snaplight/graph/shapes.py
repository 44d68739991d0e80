"""Fixes or bounds the symbolic dimensions of a model's inputs."""

import math
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral

from snaplight.errors import InputError, LoweringError
from snaplight.runtime.formulas import LARGEST_EXTENT, format_shape
from snaplight.runtime.inputs import check_known

Shape = tuple[int | str, ...]
Shapes = Mapping[str, Sequence[int | str]]
Bounds = Mapping[str, int]
Caches = Mapping[str, str]  # each input that stays on the device, with the output that is its next value

UNNAMED = "?"  # a symbolic dimension that the model gives no name
ANY_RANK: Shape = ("...",)  # the shape of an input that declares none


class Derived(str):
    """A dimension such as `n * 2`, which follows from the others."""


class UnfixedError(InputError):
    """An input has a dimension that is neither fixed nor bounded."""


def fix_shapes(declared: dict[str, Shape], given: Shapes) -> dict[str, tuple[int, ...]]:
    """Every input's shape. A named dimension that one input fixes is fixed for the others too."""
    shapes = named_shapes(declared, given)
    for name, shape in shapes.items():
        if any(isinstance(extent, str) for extent in shape):
            raise _unfixed(name, declared[name])
    return {name: tuple(map(int, shape)) for name, shape in shapes.items()}


def bound_shapes(declared: dict[str, Shape], given: Shapes, bounds: Bounds) -> dict[str, Shape]:
    """As `fix_shapes`, but a dimension that `bounds` names stays as that name."""
    shapes = named_shapes(declared, given, bounds)
    for name, shape in shapes.items():
        if free_dimensions(shape, bounds):
            raise _unfixed(name, declared[name])
        largest = [one if isinstance(one, int) else bounds.get(one, 1) for one in shape]
        if math.prod(largest) > LARGEST_EXTENT:
            raise LoweringError(f"input {name!r} of shape {largest} is too large for 32-bit indices")
    return shapes


def named_shapes(declared: dict[str, Shape], given: Shapes, bounds: Bounds | None = None) -> dict[str, Shape]:
    """The declared shapes with all that `given` says of them. It may name a dimension that has a bound."""
    bounds = checked_bounds(bounds)
    if not isinstance(given, Mapping):
        raise InputError(f"shapes must be a mapping from name to shape, not {type(given).__name__}")
    known: dict[int | str, int | str] = {}
    given = {name: _with_sums_marked(name, shape, bounds) for name, shape in given.items()}
    for name, shape in given.items():
        check_known(name, declared)
        _bind(name, declared[name], shape, bounds, known)
    shapes = {
        name: tuple(
            extent if isinstance(extent, str) else int(extent)
            for extent in given.get(name, [known.get(dim, dim) for dim in dims])
        )
        for name, dims in declared.items()
    }
    names = dict.fromkeys(dim for shape in shapes.values() for dim in free_dimensions(shape, {}))
    for size in bounds:
        if size in known and size not in names:
            raise InputError(f"dimension {size!r} has a bound, but its shape makes it {known[size]!r}")
        if size not in names or size in (UNNAMED, *ANY_RANK):
            choices = ", ".join(repr(name) for name in names if name not in (UNNAMED, *ANY_RANK))
            raise InputError(
                f"no input has a symbolic dimension {size!r}; "
                + (f"they have {choices}" if choices else "name one in its shape to give it a bound")
            )
    return shapes


def free_dimensions(shape: Shape, bounds: Bounds) -> list[str]:
    """Those that are neither fixed nor bounded."""
    return [
        dim for dim in shape if isinstance(dim, str) and not isinstance(dim, Derived) and dim not in bounds
    ]


def with_sizes(declared: Shape, shape: Sequence[int], bounds: Bounds) -> Shape:
    """An array's shape, with the names of the bounded dimensions in place of their extents."""
    if len(declared) != len(shape) or not bounds:
        return tuple(shape)
    pairs = zip(declared, shape, strict=True)
    return tuple(dim if dim in bounds or isinstance(dim, Derived) else extent for dim, extent in pairs)


def at_sizes(shapes: Shapes, sizes: Mapping[str, int]) -> dict[str, Shape]:
    """With these values in place of their names."""
    return {
        name: tuple(sizes.get(dim, dim) if isinstance(dim, str) else dim for dim in shape)
        for name, shape in shapes.items()
    }


def checked_bounds(bounds: Bounds | None) -> dict[str, int]:
    if not isinstance(bounds, Mapping | None):
        raise InputError(f"bounds must be a mapping from name to size, not {type(bounds).__name__}")
    for size, bound in (bounds or {}).items():
        if isinstance(bound, bool) or not isinstance(bound, Integral) or not 1 <= bound <= LARGEST_EXTENT:
            raise InputError(
                f"the bound of {size!r} must be a whole number from 1 to {LARGEST_EXTENT}, not {bound!r}"
            )
    return {size: int(bound) for size, bound in (bounds or {}).items()}


def _with_sums_marked(name: str, shape: Sequence[int | str], bounds: Bounds) -> Shape:
    if not isinstance(shape, Collection) or isinstance(shape, str):
        raise InputError(f"the shape of input {name!r} must be a sequence of integers, not {shape!r}")
    return tuple(
        Derived(one) if isinstance(one, str) and "+" in one and one not in bounds else one for one in shape
    )


def _bind(
    name: str, dims: Shape, shape: Sequence[int | str], bounds: Bounds, known: dict[int | str, int | str]
) -> None:
    """Checks a given shape against the declared one, and records its named dimensions in `known`."""
    refusal = f"input {name!r} cannot have the shape {format_shape(shape)}"
    least = 0 if 0 in dims else 1  # only a tensor that is declared empty may be
    for extent in shape:
        if isinstance(extent, str) and not (extent in bounds or isinstance(extent, Derived)):
            raise InputError(
                f"{refusal}: {extent!r} has no bound, and other extents must be positive integers"
            )
        if not isinstance(extent, str) and not (isinstance(extent, Integral) and extent >= least):
            raise InputError(f"{refusal}: extents must be positive integers")
    if dims == ANY_RANK:
        return
    pairs = list(zip(dims, shape, strict=False))
    if len(dims) != len(shape) or any(isinstance(dim, int) and dim != extent for dim, extent in pairs):
        raise InputError(f"{refusal}: the model declares {format_shape(dims)}")
    for dim, extent in pairs:
        if dim != UNNAMED and known.setdefault(dim, extent) != extent:
            raise InputError(f"{refusal}: dimension {dim!r} is already {known[dim]!r}")


def _unfixed(name: str, dims: Shape) -> UnfixedError:
    return UnfixedError(f"input {name!r} has the symbolic shape {format_shape(dims)}: give it a fixed shape")

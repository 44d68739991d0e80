"""Fixes the symbolic dimensions of a model's inputs."""

from collections.abc import Collection, Mapping, Sequence
from numbers import Integral

from snaplight.errors import InputError

Shape = tuple[int | str, ...]

UNNAMED = "?"  # a symbolic dimension that the model gives no name
ANY_RANK: Shape = ("...",)  # the shape of an input that declares none


def fix_shapes(declared: dict[str, Shape], given: Mapping[str, Sequence[int]]) -> dict[str, tuple[int, ...]]:
    """Every input's shape. A named dimension that one input fixes is fixed for the others too."""
    if not isinstance(given, Mapping):
        raise InputError(f"shapes must be a mapping from name to shape, not {type(given).__name__}")
    bound: dict[int | str, int] = {}
    for name, shape in given.items():
        if name not in declared:
            raise InputError(
                f"the model has no input {name!r}; its inputs are {', '.join(map(repr, declared))}"
            )
        _bind(name, declared[name], shape, bound)
    fixed = {}
    for name, dims in declared.items():
        extents = given.get(name, [bound.get(dim, dim) for dim in dims])
        if any(isinstance(extent, str) for extent in extents):
            raise InputError(f"input {name!r} has the symbolic shape {_format(dims)}: give it a fixed shape")
        fixed[name] = tuple(map(int, extents))
    return fixed


def _bind(name: str, dims: Shape, shape: Sequence[int], bound: dict[int | str, int]) -> None:
    """Checks a given shape against the declared one, and records its named dimensions in `bound`."""
    if not isinstance(shape, Collection):
        raise InputError(f"the shape of input {name!r} must be a sequence of integers, not {shape!r}")
    refusal = f"input {name!r} cannot have the shape {_format(shape)}"
    least = 0 if 0 in dims else 1  # only a tensor that is declared empty may be
    if not all(isinstance(extent, Integral) and extent >= least for extent in shape):
        raise InputError(f"{refusal}: extents must be positive integers")
    if dims == ANY_RANK:
        return
    pairs = list(zip(dims, shape, strict=False))
    if len(dims) != len(shape) or any(isinstance(dim, int) and dim != extent for dim, extent in pairs):
        raise InputError(f"{refusal}: the model declares {_format(dims)}")
    for dim, extent in pairs:
        if dim != UNNAMED and bound.setdefault(dim, extent) != extent:
            raise InputError(f"{refusal}: dimension {dim!r} is already {bound[dim]}")


def _format(shape: Sequence[int | str]) -> str:
    return f"[{', '.join(map(str, shape))}]"

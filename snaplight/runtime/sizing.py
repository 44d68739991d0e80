"""The sizes that may change from run to run: their bounds, and how they are read off a run's inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral

from snaplight.errors import InputError
from snaplight.runtime.formulas import Extent, Span, evaluate, format_shape, span_of

Given = tuple[str, Sequence[Extent], Sequence[int]]  # an input's name, declared shape and real shape


@dataclass(frozen=True)
class Sizing:
    """A size is from 1 to its bound. The caches' length, and those in `may_be_empty`, may also be 0."""

    bounds: Mapping[str, int] = field(default_factory=dict)
    length: str | None = None  # the size that counts the positions in the caches
    added: Extent = 0  # how many positions a run adds
    requirements: tuple[Extent, ...] = ()  # comparisons that must hold
    may_be_empty: tuple[str, ...] = ()

    @classmethod
    def of_any_model(cls, bounds: Mapping[str, int]) -> Sizing:
        """To check inputs before the compile, which finds out what may be empty."""
        return cls(bounds, may_be_empty=tuple(bounds))

    @property
    def largest(self) -> dict[str, int]:
        """Every size at its bound, but for the caches, which this run would fill."""
        sizes = dict(self.bounds)
        if self.length is not None:
            if isinstance(self.added, str):
                sizes[self.added] = min(sizes[self.added], sizes[self.length])
            sizes[self.length] = max(0, sizes[self.length] - evaluate(self.added, sizes))
        return sizes

    def span(self, extent: Extent) -> Span:
        return span_of(extent, {name: (self._least(name), most) for name, most in self.bounds.items()})

    def read(self, inputs: Sequence[Given], cached: int = 0) -> dict[str, int]:
        """The sizes of a run. Raises InputError, naming the input, if the model cannot take them."""
        sizes = {} if self.length is None else {self.length: cached}
        origins = dict.fromkeys(sizes, "the caches")
        for name, declared, shape in inputs:
            for size, extent in zip(declared, shape, strict=False):
                if isinstance(size, str) and size in self.bounds:
                    known, origin = (
                        sizes.setdefault(size, extent),
                        origins.setdefault(size, f"input {name!r}"),
                    )
                    fault = (
                        self._fault(size, extent) if known == extent else f"{size!r} is {known} in {origin}"
                    )
                    if fault:
                        raise InputError(f"input {name!r} has shape {format_shape(shape)}, but {fault}")
        return sizes

    def check(self, sizes: Mapping[str, int]) -> None:
        if set(sizes) != set(self.bounds):
            raise InputError(f"the model's sizes are {list(self.bounds)}, not {list(sizes)}")
        for size, value in sizes.items():
            if fault := self._fault(size, value):
                raise InputError(f"{size!r} cannot be {value!r}: {fault}")
        if self.length is not None:
            held, added, most = sizes[self.length], evaluate(self.added, sizes), self.bounds[self.length]
            if held + added > most:
                raise InputError(
                    f"the caches hold {held} positions, and {added} more would pass {most}, the bound of "
                    f"{self.length!r}: call reset(), or compile with a larger bound"
                )
        for requirement in self.requirements:
            if not evaluate(requirement, sizes):
                given = ", ".join(f"{size} = {value}" for size, value in sizes.items())
                raise InputError(f"the model needs {requirement}, but {given}")

    def _least(self, size: str) -> int:
        return 0 if size == self.length or size in self.may_be_empty else 1

    def _fault(self, size: str, value: object) -> str | None:
        least = self._least(size)
        if not isinstance(value, Integral) or int(value) < least:
            return f"{size!r} must be a whole number of at least {least}"
        return f"the bound of {size!r} is {self.bounds[size]}" if int(value) > self.bounds[size] else None

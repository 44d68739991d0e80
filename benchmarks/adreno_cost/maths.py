"""OpenCL's arithmetic built-ins and LLVM's intrinsics, in NIR.

Transcendentals use the hardware's approximate instructions, as native_exp and its kin would.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable

from . import Unsupported
from .nir import Builder, Def, Value, width

LOG2_E = math.log2(math.e)
DIRECT = {
    "fmuladd": "ffma",
    "mad": "ffma",
    "fma": "ffma",
    "fmax": "fmax",
    "fmin": "fmin",
    "maxnum": "fmax",
    "minnum": "fmin",
    "fabs": "fabs",
    "floor": "ffloor",
    "ceil": "fceil",
    "trunc": "ftrunc",
    "rint": "fround_even",
    "nearbyint": "fround_even",
    "sqrt": "fsqrt",
    "rsqrt": "frsq",
    "recip": "frcp",
    "divide": "fdiv",
    "exp2": "fexp2",
    "log2": "flog2",
    "sin": "fsin",
    "cos": "fcos",
    "sign": "fsign",
    "smax": "imax",
    "smin": "imin",
    "umax": "umax",
    "umin": "umin",
    "usub": "usub_sat",
    "uadd": "uadd_sat",
    "ssub": "isub_sat",
    "sadd": "iadd_sat",
    "mul24": "imul24",
}


def recipes(nir: Builder, kind: str) -> dict[str, Callable[..., Def]]:
    """Functions of one component. `kind` is "f", "i" or "u", after the first argument's type."""
    op = nir.alu

    def exp(x: Def, scale: float = 1.0) -> Def:
        return op("fexp2", op("fmul", x, scale * LOG2_E))

    def log(x: Def) -> Def:
        return op("fmul", op("flog2", x), 1 / LOG2_E)

    def power(x: Def, y: Def) -> Def:
        return op("fexp2", op("fmul", op("flog2", x), y))

    def with_sign(x: Def, of: Def) -> Def:
        return op("bcsel", op("flt", of, 0.0), op("fneg", x), x)

    def erf(x: Def) -> Def:  # Abramowitz and Stegun, formula 7.1.26
        t = op("frcp", op("ffma", op("fabs", x), 0.3275911, 1.0))
        series = op("ffma", t, 1.061405429, -1.453152027)
        for coefficient in (1.421413741, -0.284496736, 0.254829592):
            series = op("ffma", series, t, coefficient)
        return with_sign(op("fsub", 1.0, op("fmul", op("fmul", series, t), exp(op("fmul", x, x), -1.0))), x)

    def funnel(high: Def, low: Def, left: Def) -> Def:
        left = op("iand", op("u2u32", left), width(high) - 1)
        return op(
            "ior",
            op("ishl", high, left),
            op("ushr", op("ushr", low, nir.integer(1)), op("isub", width(high) - 1, left)),
        )

    return {
        "exp": exp,
        "log": log,
        "erf": erf,
        "pow": power,
        "powr": power,
        "fshl": funnel,
        "fshr": lambda x, y, n: op(
            "bcsel", op("ieq", op("iand", n, width(x) - 1), 0), y, funnel(x, y, op("ineg", n))
        ),
        "exp10": lambda x: exp(x, math.log(10)),
        "expm1": lambda x: op("fadd", exp(x), -1.0),
        "log10": lambda x: op("fmul", op("flog2", x), math.log10(2)),
        "log1p": lambda x: log(op("fadd", x, 1.0)),
        "tanh": lambda x: op("ffma", op("frcp", op("fadd", exp(x, 2.0), 1.0)), -2.0, 1.0),
        "tan": lambda x: op("fdiv", op("fsin", x), op("fcos", x)),
        "round": lambda x: with_sign(op("ffloor", op("fadd", op("fabs", x), 0.5)), x),
        "fmod": lambda x, y: op("fsub", x, op("fmul", y, op("ftrunc", op("fdiv", x, y)))),
        "copysign": lambda x, y: with_sign(op("fabs", x), y),
        "mix": lambda x, y, t: op("ffma", op("fsub", y, x), t, x),
        "step": lambda edge, x: op("bcsel", op("flt", x, edge), nir.real(0, width(x)), 1.0),
        "max": lambda x, y: op(kind + "max", x, y),
        "min": lambda x, y: op(kind + "min", x, y),
        "clamp": lambda x, low, high: op(kind + "min", op(kind + "max", x, low), high),
        "abs": lambda x, *_: x if kind == "u" else op("iabs", x),
        "mad24": lambda x, y, z: op("iadd", op("imul24", x, y), z),
        "mul_hi": lambda x, y: op(kind + "mul_high", x, y),
        "bitselect": lambda x, y, mask: op("ixor", x, op("iand", op("ixor", x, y), mask)),
    }


def convert(nir: Builder, kind: str, x: Def, to: str, bits: int, saturate: bool, rounding: str | None) -> Def:
    if to in ("half", "float"):
        return nir.convert(kind + "2f", x, bits)
    unsigned = to[0] == "u"
    if kind == "f":
        if rounding in ("rte", "rtp", "rtn"):
            x = nir.alu({"rte": "fround_even", "rtp": "fceil", "rtn": "ffloor"}[rounding], x)
        kind = "u" if unsigned and bits >= 32 else "i"
        x = nir.convert("f2" + kind, x, max(bits, 32))
    if saturate and kind == "i" and (unsigned or bits < width(x)):
        x = nir.alu("imax", x, 0 if unsigned else -(1 << bits - 1))
    if saturate and bits < width(x):
        x = nir.alu(kind + "min", x, (1 << bits - (not unsigned)) - 1)
    return nir.convert(f"{kind}2{kind}", x, bits)


def call(nir: Builder, name: str, kind: str, arguments: list[Value], n: int, bits: int) -> Value:
    """The result, of `n` components of `bits` each, of a pure function."""
    name = re.sub("^(native|half)_", "", name)
    if name == "dot":
        first, *rest = zip(*arguments, strict=False)
        return [
            functools.reduce(lambda total, xy: nir.alu("ffma", *xy, total), rest, nir.alu("fmul", *first))
        ]
    if name in ("any", "all"):
        signs = [nir.alu("ilt", x, 0) for x in arguments[0]]
        return [
            nir.convert(
                "u2u",
                functools.reduce(functools.partial(nir.alu, "ior" if name == "any" else "iand"), signs),
                bits,
            )
        ]
    rows = list(zip(*(x * (n // len(x)) for x in arguments), strict=False))
    if found := re.fullmatch(r"convert_([a-z]+)\d*(_sat)?(?:_(rt.))?", name):
        return [convert(nir, kind, x, found[1], bits, bool(found[2]), found[3]) for x in arguments[0]]
    if name == "select":  # vectors select on the sign bit, scalars on being non-zero
        return [nir.alu("bcsel", nir.alu("ilt" if n > 1 else "ine", c, 0), y, x) for x, y, c in rows]
    if name in ("isnan", "isinf"):
        tests = [
            nir.alu("fneu", x, x) if name == "isnan" else nir.alu("feq", nir.alu("fabs", x), math.inf)
            for x in arguments[0]
        ]
        return [nir.convert("i2i" if n > 1 else "u2u", test, bits) for test in tests]
    recipe = functools.partial(nir.alu, DIRECT[name]) if name in DIRECT else recipes(nir, kind).get(name)
    if not recipe:
        raise Unsupported(f"a call to {name}")
    return [recipe(*row) for row in rows]

"""The manual's table of operators."""

import re
from collections import defaultdict

import onnx

from tests.onnx_suite.cases import PASSED, ROUNDED, operator_of

HEAD = """# ONNX operators

`make onnx-suite` runs the operator cases of ONNX {version} through the [backend](onnx.md#the-onnx-backend),
for an Adreno 740 on a CPU's OpenCL, and writes this page. Of {total:,} cases, {passed:,} pass and {refused:,}
are refused with a reason. None gives a wrong result. An operator's cases include those that spell it out in
simpler operators.

{rounded} of the passes need more than ONNX's tolerance: 1e-6 of the largest value in float32 and 2e-3 in
float16, and for a case that is spelt out, the result of ONNX's reference on those same steps. One
`AveragePool` case, where ONNX counts a window's overhang past the padding, is held to onnxruntime's result.

## Every case passes

{whole}.

## Some cases are refused

| Operator | Pass | Refused | Why |
|---|--:|--:|---|
"""


def cause_of(reason):
    """Without the names of one case's nodes and tensors."""
    if found := re.search(r"element type (\w+)", reason):
        return "element types that OpenCL lacks" if found[1] != "string" else "strings"
    if "extents must be positive" in reason:
        return "empty inputs"
    if "is not a tensor of numbers" in reason:
        return "sequences, optionals or strings as inputs or outputs"
    return re.sub(r"^cannot import (\S+) \(node .*?\): ", r"`\1`: ", reason)


def page(outcomes):
    by_operator = defaultdict(list)
    for name, outcome in outcomes.items():
        by_operator[operator_of(name)].append(outcome)
    whole, rows = [], []
    for operator, own in sorted(by_operator.items()):
        causes = [cause_of(one.reason).removeprefix(f"`{operator}`: ") for one in own if one.kind != PASSED]
        if causes:
            why = "; ".join(sorted(set(causes)))
            rows.append(f"| `{operator}` | {len(own) - len(causes)} | {len(causes)} | {why} |\n")
        else:
            whole.append(f"`{operator}`")
    passed = sum(outcome.kind == PASSED for outcome in outcomes.values())
    counts = {"total": len(outcomes), "passed": passed, "refused": len(outcomes) - passed}
    counts["rounded"] = sum(outcome.reason == ROUNDED for outcome in outcomes.values())
    lines = ",\n".join(", ".join(whole[start : start + 7]) for start in range(0, len(whole), 7))
    return HEAD.format(version=onnx.__version__, whole=lines, **counts) + "".join(rows)

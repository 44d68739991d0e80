"""Converters for operators that hold graphs. A plan is a fixed list of launches, so loops are unrolled."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from tvm import relax
from tvm.relax import op

from snaplight.graph.onnx_import.movements import MOST_STEPS, reshape, stack, unstack
from snaplight.graph.onnx_import.node import Node, constant, shape_of

Run = Callable[[onnx.GraphProto, Sequence[relax.Expr]], list[relax.Expr]]


def _if(node: Node, run: Run) -> list[relax.Expr]:
    """On data, both branches are computed."""
    branches = [node.attrs["then_branch"], node.attrs["else_branch"]]
    if node.array(0) is not None:
        return run(branches[not node.values(0)[0]], [])
    pairs = list(zip(*(run(branch, []) for branch in branches), strict=True))
    if not all(isinstance(a.ty, relax.TensorType) and shape_of(a) == shape_of(b) for a, b in pairs):
        doubt = node.known.doubts.get(node.input(0), "its condition depends on the data")
        raise ValueError(f"its branches are not tensors of one shape, and {doubt}")
    return [node.emit(op.where(reshape(node, node.input(0), []), a, b)) for a, b in pairs]


def _loop(node: Node, run: Run) -> list[relax.Expr]:
    limit, states = [int(count) for count in node.values(0)], node.inputs[2:]
    going: Any = constant(np.array(True)) if node.input(1) is None else node.input(1)
    steps: list[list[relax.Expr]] = []
    while not limit or len(steps) < limit[0]:
        if node.input(1) is not None:
            if (flag := node.with_inputs(going).array(0)) is None:
                raise ValueError("the number of its steps depends on the data")
            if not flag.item():
                break
        if len(steps) == MOST_STEPS:
            raise ValueError(f"more than {MOST_STEPS} steps are not supported")
        going, *results = run(node.attrs["body"], [constant(np.array(len(steps))), going, *states])
        states = results[: len(states)]
        steps.append(results[len(states) :])
    return [*states, *(stack(node, list(parts), 0) for parts in zip(*steps, strict=True))]


def _scan(node: Node, run: Run) -> list[relax.Expr]:
    if node.opset < 9:
        raise ValueError("its form in opset 8 is not supported")

    def setting(name: str, index: int) -> int:
        return node.attrs[f"scan_{name}"][index] if f"scan_{name}" in node.attrs else 0

    count = len(node.inputs) - node.attrs["num_scan_inputs"]
    states, steps = node.inputs[:count], []
    sequences = [
        unstack(node, x, setting("input_axes", n))[:: -1 if setting("input_directions", n) else 1]
        for n, x in enumerate(node.inputs[count:])
    ]
    for elements in zip(*sequences, strict=True):
        results = run(node.attrs["body"], [*states, *elements])
        states = results[:count]
        steps.append(results[count:])
    return states + [
        stack(node, list(parts[:: -1 if setting("output_directions", n) else 1]), setting("output_axes", n))
        for n, parts in enumerate(zip(*steps, strict=True))
    ]


CONTROL_FLOW: dict[str, Callable[[Node, Run], list[relax.Expr]]] = {"If": _if, "Loop": _loop, "Scan": _scan}

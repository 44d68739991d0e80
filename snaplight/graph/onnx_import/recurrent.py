"""Converters for RNN, GRU and LSTM, unrolled. The inputs of all steps are multiplied at once."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import relax
from tvm.relax import op

from snaplight.graph.onnx_import.movements import cut, filled, pieces, reshape, stack, unstack
from snaplight.graph.onnx_import.node import Converter, Node, constant, dtype_of, shape_of
from snaplight.graph.onnx_import.products import matmul

ACTIVATIONS = {b"relu": op.nn.relu, b"sigmoid": op.sigmoid, b"tanh": op.tanh}
USUAL_ACTIVATIONS = {"GRU": (b"sigmoid", b"tanh"), "LSTM": (b"sigmoid", b"tanh", b"tanh"), "RNN": (b"tanh",)}


@dataclass(frozen=True)
class _Cell:
    """The weights of one direction."""

    node: Node
    weights: relax.Expr  # of the hidden state, with a column for each feature of each gate
    bias: relax.Expr
    peepholes: relax.Expr | None
    activations: list[bytes]

    def gates(self, x: relax.Expr) -> list[relax.Expr]:
        """Its last axis, cut into parts as wide as the hidden state."""
        shape, width = shape_of(x := self.node.emit(x)), shape_of(self.weights)[0]
        return pieces(self.node, x, -1, [width] * int(shape[-1] // width))

    def product(self, hidden: relax.Expr) -> relax.Expr:
        return op.add(matmul(self.node, hidden, self.weights), self.bias)

    def activate(self, which: int, x: relax.Expr) -> relax.Expr:
        if (name := self.activations[which].lower()) not in ACTIVATIONS:
            raise ValueError(f"the activation {name.decode()!r} is not supported")
        limit = self.node.attrs.get("clip")
        return self.node.emit(ACTIVATIONS[name](op.clip(x, -limit, limit) if limit and which < 2 else x))


def _rnn_step(cell: _Cell, x: relax.Expr, hidden: relax.Expr) -> list[relax.Expr]:
    return [cell.activate(0, op.add(x, cell.product(hidden)))]


def _gru_step(cell: _Cell, x: relax.Expr, hidden: relax.Expr) -> list[relax.Expr]:
    given, recurrent = cell.gates(x), cell.gates(cell.product(hidden))
    update, reset = (cell.activate(0, op.add(given[n], recurrent[n])) for n in (0, 1))
    if cell.node.attrs.get("linear_before_reset"):
        recalled = op.multiply(reset, recurrent[2])
    else:
        recalled = cell.gates(cell.product(op.multiply(reset, hidden)))[2]
    new = cell.activate(1, op.add(given[2], recalled))
    return [op.add(new, op.multiply(update, op.subtract(hidden, new)))]


def _lstm_step(cell: _Cell, x: relax.Expr, hidden: relax.Expr, memory: relax.Expr) -> list[relax.Expr]:
    def gate(index: int, seen: relax.Expr) -> relax.Expr:
        if cell.peepholes is None:
            return cell.activate(0, sums[index])
        return cell.activate(0, op.add(sums[index], op.multiply(cell.gates(cell.peepholes)[index], seen)))

    sums = cell.gates(op.add(x, cell.product(hidden)))  # input, output, forget, new
    kept, added = (
        op.multiply(gate(2, memory), memory),
        op.multiply(gate(0, memory), cell.activate(1, sums[3])),
    )
    memory = cell.node.emit(op.add(kept, added))
    return [op.multiply(gate(1, memory), cell.activate(2, memory)), memory]


def _recurrent(node: Node, step: Callable[..., list[relax.Expr]]) -> relax.Expr:
    node.only_with(input_forget=0)
    batch_first = node.attrs.get("layout", 0)
    directions = {"forward": [1], "reverse": [-1], "bidirectional": [1, -1]}[
        node.text("direction", "forward")
    ]
    results = [_direction(node, step, index, way) for index, way in enumerate(directions)]
    outputs, *finals = map(list, zip(*results, strict=True))
    return relax.Tuple(
        [stack(node, outputs, 1 + batch_first), *(stack(node, one, batch_first) for one in finals)]
    )


def _direction(node: Node, step: Callable[..., list[relax.Expr]], index: int, way: int) -> list[relax.Expr]:
    """The hidden state of every step, then the last states."""
    x, lengths, time_axis = node.input(0), node.input(4), node.attrs.get("layout", 0)
    dtype, batch, (_, features, width) = dtype_of(x), shape_of(x)[1 - time_axis], shape_of(node.input(2))

    def own(position: int, axis: int = 0) -> Any:
        return None if node.input(position) is None else unstack(node, node.input(position), axis)[index]

    zero = relax.const(0, dtype)
    biases = constant(np.zeros(2 * features, dtype)) if own(3) is None else own(3)
    count = len(USUAL_ACTIVATIONS[node.op])
    names = list(node.attrs.get("activations", USUAL_ACTIVATIONS[node.op] * 2)[index * count :])
    cell = _Cell(
        node, node.emit(op.permute_dims(own(2))), cut(node, biases, 0, features, 2 * features), own(7), names
    )
    inputs = op.add(matmul(node, x, op.permute_dims(own(1))), cut(node, biases, 0, 0, features))
    given = [own(5 + n, time_axis) for n in range(2 if node.op == "LSTM" else 1)]
    states = [filled(node, 0, [batch, width], dtype) if one is None else one for one in given]

    def is_live(time: int) -> relax.Expr:
        return node.emit(op.greater(reshape(node, lengths, [batch, 1]), relax.const(time, "int32")))

    if lengths is not None:  # An empty sequence ends in zeros, as in onnxruntime. ONNX leaves that open.
        states = [node.emit(op.where(is_live(0), state, zero)) for state in states]
    outputs = []
    for time, current in list(enumerate(unstack(node, inputs, time_axis)))[::way]:
        new = list(map(node.emit, step(cell, current, *states)))
        outputs.append(new[0])
        if lengths is not None:
            live = is_live(time)
            outputs[-1] = op.where(live, new[0], zero)
            new = [node.emit(op.where(live, *pair)) for pair in zip(new, states, strict=True)]
        states = new
    return [stack(node, outputs[::way], time_axis), *states]


RECURRENT: dict[str, Converter] = {
    name: functools.partial(_recurrent, step=step)
    for name, step in (("GRU", _gru_step), ("LSTM", _lstm_step), ("RNN", _rnn_step))
}

"""Converters for matrix products."""

from tvm import relax
from tvm.relax import op

from snaplight.graph.onnx_import.movements import broadcast
from snaplight.graph.onnx_import.node import Converter, Node, dtype_of, shape_of


def matmul(node: Node, a: relax.Expr, b: relax.Expr) -> relax.Expr:
    """Relax takes it on trust that symbolic extents agree."""
    left, right = shape_of(a := node.emit(a)), shape_of(b := node.emit(b))
    if not left or not right or left[-1] != right[-2:][0]:
        raise ValueError(f"the shapes {list(left)} and {list(right)} cannot be multiplied")
    broadcast(left[:-2], right[:-2])
    return node.emit(op.matmul(a, b))


def _gemm(node: Node) -> relax.Expr:
    a, b, c = map(node.input, range(3))
    rank = len(shape_of(a))
    if node.attrs.get("transA") and rank > 1:
        a = op.permute_dims(a, [*range(rank - 2), rank - 1, rank - 2])

    def scaled(x: relax.Expr, name: str) -> relax.Expr:
        factor = node.attrs.get(name, 1)
        if "float" not in dtype_of(x := node.emit(x)) and factor % 1:
            raise ValueError(f"a fractional {name!r} for integers is not supported")
        return x if factor == 1 else op.multiply(x, relax.const(factor, dtype_of(node.input(0))))

    b = op.permute_dims(b, [1, 0]) if node.attrs.get("transB") else b
    if abs(node.attrs.get("alpha", 1)) > 1:  # In this order, no step is larger than both `a` and the result.
        y = scaled(matmul(node, a, b), "alpha")
    else:
        y = matmul(node, scaled(a, "alpha"), b)
    return y if c is None or node.attrs.get("beta") == 0 else op.add(y, scaled(c, "beta"))


PRODUCTS: dict[str, Converter] = {"Gemm": _gemm, "MatMul": lambda node: matmul(node, *node.inputs)}

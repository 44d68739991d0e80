"""Which converter takes each operator."""

from tvm import relax

from snaplight.graph.onnx_import.attention_forms import ATTENTIONS
from snaplight.graph.onnx_import.fourier import FOURIER
from snaplight.graph.onnx_import.indexing import INDEXING
from snaplight.graph.onnx_import.integers.operators import INTEGER_CONVERTERS
from snaplight.graph.onnx_import.movements import MOVEMENTS
from snaplight.graph.onnx_import.node import CONTRIB, TVM_CONVERTERS, Converter, Node
from snaplight.graph.onnx_import.norms import NORMS
from snaplight.graph.onnx_import.patches import PATCHES
from snaplight.graph.onnx_import.pointwise import POINTWISE
from snaplight.graph.onnx_import.products import PRODUCTS
from snaplight.graph.onnx_import.recurrent import RECURRENT
from snaplight.graph.onnx_import.reductions import REDUCTIONS
from snaplight.graph.onnx_import.resize import resize
from snaplight.graph.onnx_import.rotary import ROTARY
from snaplight.graph.onnx_import.sampling import SAMPLING
from snaplight.graph.onnx_import.sequences import SEQUENCES
from snaplight.graph.onnx_import.softmax import SOFTMAXES
from snaplight.graph.onnx_import.weights import gather_block_quantized, matmul_n_bits
from snaplight.graph.onnx_import.windows import WINDOWS


def _optional(node: Node) -> relax.Expr:
    if node.input(0) is None:
        raise ValueError("empty optional values are not supported")
    return node.input(0)


def _data_dependent(node: Node) -> relax.Expr:
    """TVM's converters give the output a new variable, or a static type that is too large."""
    raise ValueError("the shape of its output depends on the data")


# An operator of another domain than ONNX's own has that domain before its name.
ALL_CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(TVM_CONVERTERS, Node.convert_with_tvm),
    **dict.fromkeys(
        (f"{CONTRIB}.{name}" for name in ("BiasGelu", "FastGelu", "Gelu")), Node.convert_with_tvm
    ),
    **ATTENTIONS,
    **INDEXING,
    **MOVEMENTS,
    **NORMS,
    **FOURIER,
    **PATCHES,
    **POINTWISE,
    **PRODUCTS,
    **RECURRENT,
    **REDUCTIONS,
    **ROTARY,
    **SAMPLING,
    **SEQUENCES,
    **SOFTMAXES,
    **WINDOWS,
    **INTEGER_CONVERTERS,  # after those, since its MaxPool replaces theirs
    **dict.fromkeys(("Compress", "NonMaxSuppression", "NonZero", "Unique"), _data_dependent),
    **dict.fromkeys(("Resize", "Upsample"), resize),
    "Optional": _optional,
    "OptionalHasElement": lambda node: relax.const(node.input(0) is not None, "bool"),
    f"{CONTRIB}.GatherBlockQuantized": gather_block_quantized,
    f"{CONTRIB}.MatMulNBits": matmul_n_bits,
}

"""Which converter takes each operator."""

from snaplight.graph.onnx_import.attention_forms import ATTENTIONS
from snaplight.graph.onnx_import.fourier import FOURIER
from snaplight.graph.onnx_import.indexing import INDEXING
from snaplight.graph.onnx_import.integers.operators import INTEGER_CONVERTERS
from snaplight.graph.onnx_import.movements import MOVEMENTS
from snaplight.graph.onnx_import.node import CONTRIB, TVM_CONVERTERS, Converter, Node
from snaplight.graph.onnx_import.norms import NORMS
from snaplight.graph.onnx_import.operators import CONVERTERS
from snaplight.graph.onnx_import.patches import PATCHES
from snaplight.graph.onnx_import.pointwise import POINTWISE
from snaplight.graph.onnx_import.recurrent import RECURRENT
from snaplight.graph.onnx_import.reductions import REDUCTIONS
from snaplight.graph.onnx_import.rotary import ROTARY
from snaplight.graph.onnx_import.weights import gather_block_quantized, matmul_n_bits

# An operator of another domain than ONNX's own has that domain before its name.
ALL_CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(TVM_CONVERTERS, Node.convert_with_tvm),
    **dict.fromkeys(
        (f"{CONTRIB}.{name}" for name in ("BiasGelu", "FastGelu", "Gelu")), Node.convert_with_tvm
    ),
    **CONVERTERS,
    **ATTENTIONS,
    **INDEXING,
    **INTEGER_CONVERTERS,
    **MOVEMENTS,
    **NORMS,
    **FOURIER,
    **PATCHES,
    **POINTWISE,
    **RECURRENT,
    **REDUCTIONS,
    **ROTARY,
    f"{CONTRIB}.GatherBlockQuantized": gather_block_quantized,
    f"{CONTRIB}.MatMulNBits": matmul_n_bits,
}

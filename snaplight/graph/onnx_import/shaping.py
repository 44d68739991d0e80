"""The inputs of operators that decide shapes, and so must be known at compile time."""

from collections.abc import Iterable

import onnx

KINDS_OF_REDUCTION = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
SHAPING_INPUTS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("BlackmanWindow", "ConstantOfShape", "HammingWindow", "HannWindow", "Loop"), (0,)),
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "CumProd", "CumSum", "Expand", "LogCumSumExp"), (1,)),
    **dict.fromkeys(("OneHot", "Reshape", "SequenceAt", "SequenceErase", "Split", "SplitToSequence"), (1,)),
    **dict.fromkeys(("Squeeze", "Tile", "TopK", "Unpack", "Unsqueeze", "Upsample"), (1,)),
    **dict.fromkeys((f"Reduce{kind}" for kind in KINDS_OF_REDUCTION), (1,)),
    **dict.fromkeys(("Dropout", "MaxUnpool", "SequenceInsert"), (2,)),
    **dict.fromkeys(("Col2Im", "DFT"), (1, 2)),
    **dict.fromkeys(("Pad", "STFT"), (1, 3)),
    "GroupQueryAttention": (6,),
    "MelWeightMatrix": (0, 1, 2, 3, 4),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
}


def shaping_inputs(graph: onnx.GraphProto, later: Iterable[str] = ()) -> set[str]:
    """The tensors whose elements decide a shape, given the `later` ones that do."""
    names = set(later)
    for node in reversed(graph.node):
        decides = bool(names.intersection(node.output)) and node.op_type not in ("Shape", "Size")
        if decides:
            names.update(node.input[: 1 if node.op_type == "CastLike" else None])
        for inner in (attr.g for attr in node.attribute if attr.HasField("g")):
            names |= shaping_inputs(inner, (output.name for output in inner.output if decides))
        names.update(node.input[n] for n in SHAPING_INPUTS.get(node.op_type, ()) if n < len(node.input))
        names.discard("")
    return names

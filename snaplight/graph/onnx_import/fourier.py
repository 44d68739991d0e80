"""Converters for Fourier transforms, as products with a constant matrix. That suits the frames of speech."""

from typing import Any

import numpy as np
from tvm import relax
from tvm.relax import op

from snaplight.graph.onnx_import.movements import cut, reshape
from snaplight.graph.onnx_import.node import Converter, Node, checked_axis, constant, dtype_of, shape_of
from snaplight.graph.onnx_import.products import matmul
from snaplight.graph.onnx_import.sizes import require_positive

LONGEST = 4096  # samples: the matrix of a complex transform then takes 256 MiB


def _transform(node: Node, x: relax.Expr, length: int, inverse: Any, onesided: Any) -> relax.Expr:
    """Along the axis before the last, which has the real parts and perhaps the imaginary ones."""
    if length > LONGEST:
        raise ValueError(f"a transform of more than {LONGEST} samples is not supported")
    *rows, count, parts = shape_of(x := node.emit(x))
    x, count = cut(node, x, len(rows), 0, min(count, length)), min(count, length)
    units = np.eye(count)[:, None, :] * np.array([1, 1j])[:parts, None]  # each sample's parts, alone
    if inverse and onesided:
        matrix = np.fft.irfft(units, length)[..., None]
    else:
        waves = (np.fft.ifft if inverse else np.fft.fft)(units, length)[
            ..., : length // 2 + 1 if onesided else None
        ]
        matrix = np.stack([waves.real, waves.imag], -1)
    basis = constant(matrix.reshape(count * parts, -1).astype(dtype_of(x)))
    return reshape(node, matmul(node, reshape(node, x, [*rows, -1]), basis), [*rows, *matrix.shape[2:]])


def _dft(node: Node) -> relax.Expr:
    shape, inverse, onesided = shape_of(node.input(0)), node.attrs.get("inverse"), node.attrs.get("onesided")
    [axis] = [node.attrs.get("axis", 1)] if node.opset < 20 else node.values(2) or [-2]
    axis, order = checked_axis(axis, len(shape)), list(range(len(shape)))
    order[axis], order[-2] = order[-2], order[axis]
    [length] = node.values(1) or [2 * (shape[axis] - 1) if inverse and onesided else shape[axis]]
    return op.permute_dims(
        _transform(node, op.permute_dims(node.input(0), order), int(length), inverse, onesided), order
    )


def _stft(node: Node) -> relax.Expr:
    signal, window, [step] = node.input(0), node.input(2), node.values(1)
    batch, samples, parts = (*shape_of(signal), 1)[:3]
    [length] = map(int, node.values(3) or ([samples] if window is None else shape_of(window)))
    if (step := int(step)) < 1 or (isinstance(samples, int) and samples < length):
        raise ValueError(f"{samples} samples have no frames of {length} at steps of {step}")
    require_positive(count := (samples - length) // step + 1)

    def element(at: tuple[Any, ...], signal: Any) -> Any:
        return signal(at[0], at[1] * step + at[2], at[3])

    frames = node.compute(
        "frames", [batch, count, length, parts], element, reshape(node, signal, [batch, samples, parts])
    )
    frames = frames if window is None else op.multiply(frames, reshape(node, window, [length, 1]))
    return _transform(node, frames, length, False, node.attrs.get("onesided", 1))


FOURIER: dict[str, Converter] = {"DFT": _dft, "STFT": _stft}

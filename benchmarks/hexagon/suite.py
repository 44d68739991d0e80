"""What the Hexagon suite runs, and how each row is counted and checked."""

from __future__ import annotations

import contextlib
import multiprocessing
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor

import numpy as np
import onnx

import snaplight
from benchmarks import models
from benchmarks.hexagon import stock
from benchmarks.hexagon.problems import Add, Arrays, Conv, Matmul, Problem
from benchmarks.hexagon.results import Row
from benchmarks.layers import Layer, conv_layers
from benchmarks.models.layerwise import Layerwise
from benchmarks.run import describe
from benchmarks.workloads import Workload
from snaplight.cli.reference import QUANTIZED_TOLERANCE, reference_outputs

CHIP = "hexagon-v68"


def _convs(*layers: str, zero_points: bool = False) -> list[Problem]:
    return [Conv(Layer.parse(layer), zero_points) for layer in layers]


# A string names a network.
SECTIONS: Mapping[str, Sequence[Problem | str]] = {
    "Aligned layers": [
        Matmul(128, 256, 256),
        Matmul(256, 768, 768),
        *_convs("64,64,28,3,1", "64,64,56,3,1", "128,128,28,3,1", "256,256,14,3,1", "512,512,7,3,1"),
        *_convs("64,256,56,1,1", "256,128,32,1,1", "1024,256,14,1,1"),
    ],
    "Odd layers with zero points": [
        Matmul(197, 383, 251, zero_points=True),
        *_convs("61,93,37x45,3,1", "125,122,27,3,1", "250,187,29,1,1", zero_points=True),
    ],
    "Depthwise conv and add": [*_convs("128,128,28,3,1,g128"), Add(65536), Add(65536, rescaled=True)],
    "Networks": ["resnet18", "mobilenet_v2"],
}

# Kernels that were scheduled by hand and counted in qemu for a v68. This suite does not reproduce them.
BY_HAND = {
    "matmul 128x256x256": 37_024,
    "conv 64,64,28,3,1": 123_865,
    "conv 128,128,28,3,1,g128": 69_380,
    "add 64 KiB": 1_221,
}


def run_sections(with_stock: bool, progress: Callable[[str], None]) -> Iterator[tuple[str, list[Row]]]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        for title, cases in SECTIONS.items():
            rows, peer = [], process if with_stock else None
            for case in cases:
                progress(f"{case} on {CHIP}")
                rows.append(_network_row(case, peer) if isinstance(case, str) else _layer_row(case, peer))
            yield title, rows


def _layer_row(problem: Problem, process: Executor | None) -> Row:
    row = Row(str(problem), problem.limit, by_hand=BY_HAND.get(str(problem)))
    with _recording(row, "snaplight"):
        model, feeds = problem.build()
        [output] = _count(row, model, feeds)
        _check_steps(row, Layerwise.of(model, feeds).steps([output]))
    if process:
        with _recording(row, "unscheduled"):
            row.unscheduled = process.submit(stock.count, problem, CHIP).result()
    if process and isinstance(problem, Matmul):
        with _recording(row, "intrinsic"):
            row.intrinsic = process.submit(stock.count, problem, CHIP, True).result()
    return row


def _network_row(name: str, process: Executor | None) -> Row:
    """The limit leaves out the classifier, which has under 0.5% of the multiplies."""
    workload = Workload.named(name)
    convs = [Conv(layer) for layer in conv_layers(workload.model)]
    row, feeds = Row(name, sum(conv.limit for conv in convs)), {"x": workload.input}
    with _recording(row, "snaplight"):
        model = models.quantized(name)
        [output], [expected] = _count(row, model, feeds), reference_outputs(model, feeds)
        row.error = float(np.abs(output - expected).max() / np.abs(expected).max())
        layers = Layerwise.of(model, feeds)
        _check_steps(row, layers.steps(snaplight.compile(layers.model, CHIP).run(layers.feeds)))
        if not row.error <= QUANTIZED_TOLERANCE:
            raise ValueError(f"it differs from onnxruntime by {row.error:.2g} of the largest output")
    if process:
        with _recording(row, "unscheduled"):
            row.unscheduled = sum(process.submit(stock.count, conv, CHIP).result() for conv in convs)
    return row


def _count(row: Row, model: onnx.ModelProto, feeds: Arrays) -> list[np.ndarray]:
    compiled = snaplight.compile(model, CHIP)
    outputs = compiled.run(feeds)
    row.packets = sum(kernel.packets or 0 for kernel in compiled.kernels)
    row.conversion_packets = sum(kernel.packets or 0 for kernel in compiled.kernels if kernel.converts)
    return outputs


def _check_steps(row: Row, steps: Mapping[str, int]) -> None:
    row.steps, name = max((count, name) for name, count in steps.items())
    if row.steps > 1:
        raise ValueError(f"{name} differs from onnxruntime by {row.steps} steps")


@contextlib.contextmanager
def _recording(row: Row, engine: str) -> Iterator[None]:
    """A failure does not cost the run its other results."""
    try:
        yield
    except Exception as error:  # compilers raise anything
        row.failures[engine] = describe(error)

"""The yardstick: an fp16 texture conv that follows LiteRT's tiling policy.

It is not LiteRT's code, and has none of its Winograd or Qualcomm-only paths. Like LiteRT's exhaustive tuner,
it keeps the best of several work-groups.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from benchmarks.adreno_cost.roofline import GPUS
from benchmarks.clock import Clock
from benchmarks.layers import Layer, conv_layers
from benchmarks.results import Timing
from benchmarks.workloads import Workload
from snaplight.runtime.plan import Image, Kernel, Launch, LaunchPlan, Port, Triple

LANES = 4  # channels in a slice
WAVE_SIZE = 128
WORK_GROUPS: tuple[Triple, ...] = (
    (8, 4, 4),
    (8, 8, 2),
    (4, 4, 8),
    (16, 8, 1),
    (4, 2, 16),
    (2, 2, 32),
    (8, 8, 4),
    (4, 4, 16),
    (4, 4, 4),
    (8, 8, 1),
)


class Tile(NamedTuple):
    """The outputs of one work-item."""

    columns: int
    rows: int
    slices: int


def measure(workload: Workload, clock: Clock) -> Timing | None:
    """A network counts as the sum of its convs, each checked alone. Only dense convs are covered.

    A matmul runs as a 1x1 conv.
    """
    if workload.matmul:
        layer = workload.matmul.as_conv()
        time, error = _measure_layer(layer, clock)
        rows = layer.height * layer.width
        return Timing(time, 1, error, note=f"{rows} rows" if rows != workload.matmul.sizes[0] else "")
    if not workload.is_convolutional:
        return None
    try:
        layers = conv_layers(workload.model)
    except ValueError:
        return None
    if any(layer.groups > 1 for layer in layers):
        return None
    microseconds, errors = {}, []
    for layer in dict.fromkeys(layers):
        microseconds[layer], error = _measure_layer(layer, clock)
        errors.append(error)
    total, note = sum(microseconds[layer] for layer in layers), "" if workload.layer else "convs only"
    return Timing(total, len(layers), float(np.max(errors)), note=note)


def _measure_layer(layer: Layer, clock: Clock) -> tuple[float, float]:
    """The time of the best work-group, and the error of its result."""
    workload, plan = Workload.of_layer(layer), candidates(layer, clock.gpu)
    inputs = [_to_slices(workload.input)]
    # LiteRT keeps weights in 2-D images, which the model finds up to 2% faster. The runner has only arrays.
    times = clock.microseconds(candidates(layer, clock.gpu, flat_weights=clock.modelled), inputs)
    best = replace(plan, launches=(plan.launches[times.index(min(times))],))
    (output,) = clock.run(best, inputs)
    return min(times), workload.error([_from_slices(output)[:, : layer.out_channels]])


def choose_tile(layer: Layer, gpu: int) -> Tile:
    """LiteRT halves its tile at 24, 12 and 6 waves for each compute unit."""
    waves = math.prod(_sliced(layer.output_shape)[:-1]) / GPUS[gpu].processors / WAVE_SIZE
    ladder = ((6, Tile(1, 1, 1)), (12, Tile(2, 1, 1)), (24, Tile(2, 1, 2)))
    return next((tile for most_waves, tile in ladder if waves <= most_waves), Tile(2, 2, 2))


def candidates(layer: Layer, gpu: int = 740, flat_weights: bool = False) -> LaunchPlan:
    """A plan that computes the layer once for each work-group, from and to NCHW4c.

    With `flat_weights` it declares its weights and bias as 2-D images, and can be scored but not run.
    """
    tile = choose_tile(layer, gpu)
    source_shape, result_shape = _sliced(layer.input_shape), _sliced(layer.output_shape)
    batch, slices, height, width, _ = result_shape
    weights, bias = _packed_parameters(layer)
    items = (
        batch * math.ceil(width / tile.columns),
        math.ceil(height / tile.rows),
        math.ceil(slices / tile.slices),
    )

    def launch(group: Triple) -> Launch:
        x, y, z = (math.ceil(count / size) * size for count, size in zip(items, group, strict=True))
        return Launch(0, (0, 1, 2, 3), (x, y, z), group)

    return LaunchPlan(
        kernels=(Kernel("conv", _source(layer, tile, flat_weights)),),
        memories=tuple(map(_image, (source_shape, weights.shape, bias.shape, result_shape))),
        constants={1: weights, 2: bias},
        inputs=(Port("x", source_shape, "float16", 0),),
        outputs=(Port("y", result_shape, "float16", 3),),
        launches=tuple(map(launch, WORK_GROUPS)),
    )


def _source(layer: Layer, tile: Tile, flat_weights: bool) -> str:
    batch, out_slices, height, width, _ = _sliced(layer.output_shape)
    in_slices = _sliced(layer.input_shape)[1]
    taps, stride, padding = layer.filter, layer.stride, layer.padding
    pixels = list(itertools.product(range(tile.columns), range(tile.rows)))
    slices, lanes = range(tile.slices), range(LANES)
    outputs = [(x, y, s) for x, y in pixels for s in slices]
    table, at = (
        ("image2d_t", "(int2)({}, {})") if flat_weights else ("image2d_array_t", "(int4)({}, {}, 0, 0)")
    )
    lines = [
        "#pragma OPENCL EXTENSION cl_khr_fp16 : enable",
        "__constant sampler_t border = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_CLAMP | CLK_FILTER_NEAREST;",
        f"__kernel void conv(__read_only image2d_array_t src, __read_only {table} weights,",
        f"                   __read_only {table} bias, __write_only image2d_array_t dst) {{",
        # As in LiteRT, the batch is the fastest part of the grid's first axis.
        f"int N = get_global_id(0) % {batch}, X = get_global_id(0) / {batch} * {tile.columns};",
        f"int Y = get_global_id(1) * {tile.rows}, S = get_global_id(2) * {tile.slices}, row = 0;",
        f"if (X >= {width} || Y >= {height} || S >= {out_slices}) return;",
        *(f"half4 sum{x}{y}{s} = 0;" for x, y, s in outputs),
        f"for (int ky = 0; ky < {taps}; ++ky) for (int kx = 0; kx < {taps}; ++kx)",
        f"for (int c = 0; c < {in_slices}; ++c, ++row) {{",
        *(
            f"half4 in{x}{y} = read_imageh(src, border, (int4)((X + {x}) * {stride} + kx - {padding}, "
            f"(Y + {y}) * {stride} + ky - {padding}, N * {in_slices} + c, 0));"
            for x, y in pixels
        ),
        *(
            f"half4 w{s}{i} = read_imageh(weights, border, {at.format(f'(S + {s}) * 4 + {i}', 'row')});"
            for s in slices
            for i in lanes
        ),
        *(f"sum{x}{y}{s} += in{x}{y}.s{i} * w{s}{i};" for x, y, s in outputs for i in lanes),
        "}",
        *(f"half4 b{s} = read_imageh(bias, border, {at.format(f'S + {s}', 0)});" for s in slices),
        *(
            f"if (X + {x} < {width} && Y + {y} < {height} && S + {s} < {out_slices}) "
            f"write_imageh(dst, (int4)(X + {x}, Y + {y}, N * {out_slices} + S + {s}, 0), "
            f"fmax(sum{x}{y}{s} + b{s}, (half4)0));"
            for x, y, s in outputs
        ),
        "}",
    ]
    return "\n".join(lines)


def _packed_parameters(layer: Layer) -> tuple[np.ndarray, np.ndarray]:
    """Weights have a row for each tap and input slice, and four texels in it for each output slice."""
    weights, bias = layer.parameters()
    weights = _in_slices(_in_slices(weights, 1), 0).transpose(4, 5, 2, 0, 3, 1)
    return weights.reshape(-1, weights.shape[3] * LANES, LANES), _in_slices(bias, 0)[None]


def _in_slices(array: np.ndarray, axis: int) -> np.ndarray:
    """In fp16, with one axis padded with zeros and split into (slices, lanes)."""
    padding = [(0, -extent % LANES if i == axis else 0) for i, extent in enumerate(array.shape)]
    shape = (*array.shape[:axis], -1, LANES, *array.shape[axis + 1 :])
    return np.pad(array, padding).reshape(shape).astype(np.float16)


def _to_slices(array: np.ndarray) -> np.ndarray:
    return np.moveaxis(_in_slices(array, 1), 2, -1)


def _from_slices(array: np.ndarray) -> np.ndarray:
    batch, _, height, width, _ = array.shape
    return np.moveaxis(array, -1, 2).reshape(batch, -1, height, width)


def _sliced(shape: tuple[int, int, int, int]) -> tuple[int, int, int, int, int]:
    batch, channels, height, width = shape
    return batch, math.ceil(channels / LANES), height, width, LANES


def _image(shape: tuple[int, ...]) -> Image:
    *layers, height, width, _ = shape
    return Image(width, height, math.prod(layers), "float16")

"""Scores one launch: compile it, bind its arguments, walk it, price it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from typing import NamedTuple

from . import Unsupported, frontend, ir3, isa
from .launch import Launch, Program, Triple, Variant
from .llvm import LOCAL_POINTER, is_image, is_pointer
from .roofline import Cost, Gpu, price
from .uniforms import bound_arguments, known_uniforms
from .walk import walk

DEFAULT_GROUP, LARGEST_GROUP = 128, 1024


class Score(NamedTuple):
    cost: Cost
    shader: ir3.Shader


def score(gpu: Gpu, launch: Launch) -> Score:
    if not launch.program:
        raise Unsupported("its source was not seen (a cached binary, SPIR-V or a linked program)")
    if 0 in launch.global_size:
        raise Unsupported("an empty grid")
    attempts = [_score_unrolled(gpu, launch.program, launch, frontend.UNROLL)]
    if attempts[0].shader.array_bytes:
        with contextlib.suppress(Unsupported):
            attempts.append(_score_unrolled(gpu, launch.program, launch, frontend.UNROLL_HARDER))
    return min(attempts, key=lambda attempt: attempt.cost.microseconds)


def default_local_size(global_size: Triple) -> Triple:
    """For a launch that leaves it to the driver: the largest usual group that divides the grid."""
    xs, ys, zs = ([n for n in range(1, DEFAULT_GROUP + 1) if total % n == 0] for total in global_size)
    groups = (group for group in itertools.product(xs, ys, zs) if math.prod(group) <= DEFAULT_GROUP)
    return max(groups, key=lambda group: (math.prod(group), group))


def _score_unrolled(gpu: Gpu, program: Program, launch: Launch, unroll: int) -> Score:
    local_size = launch.local_size or default_local_size(launch.global_size)
    if math.prod(local_size) > LARGEST_GROUP:
        raise Unsupported(f"a work-group of more than {LARGEST_GROUP}")
    function = frontend.kernel_function(program, launch.kernel, unroll)
    arguments = bound_arguments(function, launch)
    local_bytes = sum(argument.size for type_, argument in arguments if argument and type_ == LOCAL_POINTER)
    variant = Variant(local_size, any(launch.offset), local_bytes)
    shader, blocks = _compiled(gpu, program, launch.kernel, unroll, variant)
    profile = walk(blocks, known_uniforms(function, launch), launch.global_size, local_size, shader.wave_size)
    memories = [(type_, argument.memory if argument else None) for type_, argument in arguments]
    images = [memory for type_, memory in memories if is_image(type_)]
    buffers = [memory for type_, memory in memories if is_pointer(type_)]
    return Score(price(gpu, shader, blocks, profile, images, buffers), shader)


@functools.lru_cache(maxsize=64)  # a long search would otherwise keep every candidate's code
def _compiled(
    gpu: Gpu, program: Program, kernel: str, unroll: int, variant: Variant
) -> tuple[ir3.Shader, list[isa.Block]]:
    function = frontend.kernel_function(program, kernel, unroll)
    shader = ir3.compile_kernel(gpu.gpu_id, gpu.chip_id, function, variant)
    return shader, isa.parse(shader)

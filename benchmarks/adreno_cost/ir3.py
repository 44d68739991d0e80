"""Compiles a kernel with ir3, Mesa's Adreno compiler."""

from __future__ import annotations

import ctypes
import faulthandler
import functools
import gc
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection

from tinygrad.runtime.autogen import mesa

from . import Unsupported
from .launch import Variant
from .llvm import Function
from .translate import translate


@dataclass(frozen=True)
class Shader:
    assembly: str
    registers: int  # four-component 32-bit registers per work-item
    wave_size: int
    max_waves: int  # resident in one register file
    array_bytes: int  # of private arrays; spilled registers lie above them
    private_bytes: int  # arrays and spills together
    texture_images: tuple[int, ...]  # for each texture slot, which of the kernel's images it holds


def _compile(gpu_id: int, chip_id: int, function: Function, variant: Variant) -> Shader:
    mesa.glsl_type_singleton_init_or_ref()
    device = mesa.struct_fd_dev_id(gpu_id=gpu_id, chip_id=chip_id)
    about = mesa.fd_dev_info(device)
    features = mesa.struct_ir3_compiler_options(
        disable_cache=True, storage_16bit=True, storage_8bit=True, push_ubo_with_preamble=True
    )
    compiler = mesa.ir3_compiler_create(None, device, about, features)
    nir = translate(compiler, function, variant)
    array_bytes = nir.contents.scratch_size
    options = mesa.struct_ir3_shader_options(
        api_wavesize=mesa.IR3_SINGLE_OR_DOUBLE, real_wavesize=mesa.IR3_SINGLE_OR_DOUBLE
    )
    mesa.ir3_finalize_nir(compiler, options.nir_options, nir)
    pointer = mesa.ir3_shader_create_variant(
        mesa.ir3_shader_from_nir(compiler, nir, options, None), mesa.struct_ir3_shader_key(), True
    )
    if not pointer:
        raise Unsupported("Mesa could not compile it")
    compiled = pointer.contents
    info, textures = compiled.info, compiled.image_mapping
    if info.max_waves < 1:
        raise Unsupported("its local memory does not fit")
    return Shader(
        assembly=ctypes.string_at(compiled.disasm_info.disasm).decode(),
        registers=max(info.max_reg + 1, (info.max_half_reg + 2) // 2),
        wave_size=info.subgroup_size,
        max_waves=info.max_waves,
        array_bytes=array_bytes,
        private_bytes=compiled.pvtmem_size,
        texture_images=tuple(textures.tex_to_image[: textures.num_tex]),
    )


def _child(pipe: Connection, log: int, work: Callable[[], Shader]) -> None:
    """Sends the shader, or why there is none."""
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.disable()  # an inherited one would report Mesa's aborts on the parent's terminal
    gc.disable()  # a collection would copy every page of the parent that holds an object
    sys.setrecursionlimit(20000)
    try:
        pipe.send(work())
    except Exception as error:
        pipe.send(str(error) if isinstance(error, Unsupported) else f"translation failed: {error!r}")


def compile_kernel(gpu_id: int, chip_id: int, function: Function, variant: Variant) -> Shader:
    """Works in a child process, because Mesa aborts on what it dislikes."""
    work = functools.partial(_compile, gpu_id, chip_id, function, variant)
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryFile("w+", errors="replace") as log, receiver:
        child = context.Process(target=_child, args=(sender, log.fileno(), work))
        child.start()
        sender.close()
        try:
            result: Shader | str = receiver.recv()
        except EOFError:
            child.join()
            log.seek(0)
            lines = [line.strip() for line in log if line.strip()] or [f"status {child.exitcode}"]
            cause = next((line for line in lines if "error" in line.lower()), lines[-1])
            result = f"Mesa aborted: {cause[-200:]}"
        child.join()
    if isinstance(result, str):
        raise Unsupported(result)
    return result

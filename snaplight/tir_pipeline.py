"""The `tir_pipeline` for `tvm.compile`, which lowers for an Adreno or a Hexagon as the target says."""

from __future__ import annotations

from collections.abc import Callable

import tvm
from tvm import tirx
from tvm.ir.transform import Pass, module_pass

from snaplight.errors import TargetError
from snaplight.hexagon import pipeline as hexagon
from snaplight.targets import hexagon_of, is_hexagon
from snaplight.texture import pipeline as adreno

TIR_PIPELINE = "snaplight"


def _lower(mod: tvm.IRModule, _context: object) -> tvm.IRModule:
    targets = (func.attrs.get("target") for func in mod.functions.values())
    dsp = next((target for target in targets if target and is_hexagon(target)), None)
    if dsp is None:
        return adreno.packed_passes()(mod)
    if not (dsp.host and dsp.host.kind.name == "llvm" and dsp.host.attrs.get("mtriple") == "hexagon"):
        raise TargetError(
            "TVM would not build Hexagon code for this target: pass it through snaplight.target"
        )
    return hexagon.lowering_passes(hexagon_of(dsp).has_float_vectors)(mod)


def _pipeline() -> tuple[Pass, Callable[[], Pass], Callable[[], Pass]]:
    """Hexagon functions are all the host's, and Adreno's final passes add only what textures need."""
    return module_pass(_lower, opt_level=0, name="snaplight.lower"), adreno.host_passes, adreno.device_passes


tirx.register_tir_pipeline(TIR_PIPELINE, _pipeline)

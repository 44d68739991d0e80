"""dlight schedule rules for Qualcomm Adreno GPUs and Hexagon DSPs, with their pipelines and runners."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from snaplight.errors import DeviceError, InputError, LoweringError, ModelError, SnaplightError, TargetError
from snaplight.targets import target

if TYPE_CHECKING:
    from snaplight.graph.pipeline import relax_pipeline
    from snaplight.model import Model, compile
    from snaplight.saved import load
    from snaplight.schedule_rules import (
        adreno_rules,
        hexagon_rules,
        schedule_default,
        schedule_fallback,
        schedule_inline_blocks,
    )
    from snaplight.texture import get_texture_storage
    from snaplight.tir_pipeline import TIR_PIPELINE
    from snaplight.tuning.tuner import tune

# These load on first use, so that the runner and the command line's help do not import TVM.
_HOMES = {
    "Model": "model",
    "TIR_PIPELINE": "tir_pipeline",
    "adreno_rules": "schedule_rules",
    "compile": "model",
    "get_texture_storage": "texture",
    "hexagon_rules": "schedule_rules",
    "load": "saved",
    "relax_pipeline": "graph.pipeline",
    "schedule_default": "schedule_rules",
    "schedule_fallback": "schedule_rules",
    "schedule_inline_blocks": "schedule_rules",
    "tune": "tuning.tuner",
}
_PACKAGES = ("analysis", "graph", "hexagon", "runtime", "schedule_rules", "texture", "tuning")

__all__ = [
    "TIR_PIPELINE",
    "DeviceError",
    "InputError",
    "LoweringError",
    "Model",
    "ModelError",
    "SnaplightError",
    "TargetError",
    "adreno_rules",
    "compile",
    "get_texture_storage",
    "hexagon_rules",
    "load",
    "relax_pipeline",
    "schedule_default",
    "schedule_fallback",
    "schedule_inline_blocks",
    "target",
    "tune",
]


def __dir__() -> list[str]:
    return [*__all__, *_PACKAGES]


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"snaplight.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"snaplight.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'snaplight' has no attribute {name!r}")

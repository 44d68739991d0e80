"""Describes a compiled model, in words and as JSON."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from snaplight.cli.printing import counted, printable
from snaplight.graph.reports import KernelReport
from snaplight.runtime.formulas import Formula, format_shape
from snaplight.runtime.plan import LaunchPlan, Port

if TYPE_CHECKING:  # a saved plan runs without TVM
    from snaplight import model, saved

    Model = model.Model | saved.SavedModel


def heading(args: Namespace, model: Model) -> str:
    precision = f" in {args.dtype}" if args.dtype else ""
    sums = " with float16 sums" if args.accumulate == "float16" else ""
    launches = counted(len(model.plan.launches), "launch", "es")
    kernels = counted(len(model.plan.kernels), "kernel")
    return f"{printable(args.model)} for {args.target}{precision}{sums}: {launches} of {kernels}"


def estimate_note(args: Namespace, model: Model) -> str:
    known = [one.estimated_microseconds for one in model.kernels if one.estimated_microseconds is not None]
    if not known:
        return ""
    return (
        f"est. us is the planner's estimate for {args.target}, not a measurement: "
        f"{sum(known):.0f} us for {len(known)} of {counted(len(model.kernels), 'launch', 'es')}."
    )


def port_line(side: str, port: Port) -> str:
    return f"{side:<6} {port.name!r}: {port.dtype} {printable(format_shape(port.declared))}"


def model_record(args: Namespace, model: Model) -> dict[str, Any]:
    return {
        **{option: getattr(args, option) for option in ("model", "target", "dtype", "accumulate")},
        "bounds": dict(model.plan.sizing.bounds),
        **route_record(model.plan, model.kernels),
    }


def route_record(plan: LaunchPlan, kernels: Sequence[KernelReport]) -> dict[str, Any]:
    return {
        "inputs": [_port_record(port) for port in plan.inputs],
        "outputs": [_port_record(port) for port in plan.outputs],
        "kernels": [asdict(kernel) for kernel in kernels],
    }


def _port_record(port: Port) -> dict[str, Any]:
    return {
        "name": port.name,
        "dtype": port.dtype,
        "shape": [str(one) if isinstance(one, Formula) else one for one in port.declared],
    }

"""The commands and their options."""

from __future__ import annotations

import argparse
from importlib import metadata
from typing import NoReturn

from snaplight.errors import InputError
from snaplight.runtime.formulas import LARGEST_EXTENT
from snaplight.targets import CHIPS, DEFAULT_TARGET, HEXAGONS

_FLOATS = ("float32", "float16")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def parser() -> argparse.ArgumentParser:
    top = _Parser(
        prog="snaplight",
        description="Compile ONNX models for Adreno GPUs and Hexagon DSPs, and run them.",
        allow_abbrev=False,
    )
    top.add_argument("--version", action="version", version=f"snaplight {metadata.version('snaplight')}")
    commands = top.add_subparsers(dest="command", required=True)
    run, explain, export, tune, devices = (
        commands.add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}.", allow_abbrev=False)
        for name, text in (
            ("run", "compile a model, run it once and show its kernels"),
            ("explain", "compile only: each kernel's rule, storage, image size, tile and cost, and why"),
            ("compile", "write a shared object for TVM's runtime, or a launch plan to run later"),
            ("tune", "measure other plans for a model's kernels, and record the results"),
            ("devices", "list the OpenCL devices, the default first"),
        )
    )
    for command in (run, explain, export):
        _add_model_options(command)
        command.add_argument("--records", metavar="FILE", help="apply the best plans from `snaplight tune`")
    export.add_argument("-o", "--output", required=True, metavar="FILE", help="a library, or NAME.plan")
    export.add_argument(
        "--host", choices=("android", "native"), help="where an Adreno library is loaded (default: native)"
    )
    _add_run_options(run)
    _add_tune_options(tune)
    devices.add_argument("--adb", action="store_true", help="list phones even if that starts an adb server")
    for command in (run, explain, export, tune, devices):
        command.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    return top


def _add_model_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", metavar="MODEL", help="an ONNX file; `run` and `explain` also take a plan")
    command.add_argument(
        "--target",
        metavar="T",
        help=f"adreno-N for N in {', '.join(CHIPS)}, {', '.join(HEXAGONS)}, "
        f"or one of TVM's tags for them (default: the phone's with --device, or {DEFAULT_TARGET})",
    )
    command.add_argument(
        "--dtype", choices=_FLOATS, help="of weights and activations on the device (default: the model's own)"
    )
    command.add_argument(
        "--accumulate",
        choices=_FLOATS,
        default="float32",
        help="of the sums in float16 convs and matmuls (default: %(default)s)",
    )
    command.add_argument(
        "--shape",
        action="append",
        default=[],
        type=_named_shape,
        metavar="NAME=1,3,224,224",
        help="fix an input's symbolic dimensions",
    )
    command.add_argument(
        "--bound",
        action="append",
        default=[],
        type=_named_bound,
        metavar="NAME=N",
        help="compile once for every size of a symbolic dimension up to N",
    )
    command.add_argument(
        "--input",
        action="append",
        default=[],
        metavar="NAME=FILE.npy",
        help="an input's array, which fixes its shape too",
    )


def _add_run_options(command: argparse.ArgumentParser) -> None:
    command.epilog = "Inputs that are not given are seeded random ones."
    command.add_argument("--output", metavar="FILE.npz", help="save each output under its name in the model")
    command.add_argument("--check", action="store_true", help="compare every output with onnxruntime's")
    command.add_argument(
        "--device",
        metavar="D",
        help="adb[:SERIAL], rpc://HOST:PORT[/KEY], or one from `snaplight devices` (default: the first)",
    )
    command.add_argument("--repeat", type=_count, metavar="N", help="time each kernel over N more runs")


def _add_tune_options(command: argparse.ArgumentParser) -> None:
    _add_model_options(command)
    add = command.add_argument
    add("--records", required=True, metavar="FILE", help="the file to add to, and to resume from")
    add("--trials", type=_count, metavar="N", help="in all, counting those on file (default: 16 a kernel)")
    add("--seconds", type=float, metavar="S", help="start no trial after this long")
    add("--timeout", type=float, default=60, metavar="S", help="for one trial (default: %(default)s)")
    add("--device", metavar="D", help="as for `run`; all the devices under a tracker's key share the work")


def _named_shape(text: str) -> tuple[str, tuple[int | str, ...]]:
    name, equals, extents = text.rpartition("=")  # a name may hold "=", and a shape cannot
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=1,3,224,224")
    return name, tuple(map(_extent, extents.split(","))) if extents else ()


def _named_bound(text: str) -> tuple[str, int]:
    name, equals, bound = text.rpartition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=N")
    return name, _count(bound)


def _extent(text: str) -> int | str:
    return text.strip() if text.strip()[:1].isidentifier() else _count(text, least=0)


def _count(text: str, least: int = 1) -> int:
    if not (text.strip().isdecimal() and least <= int(text) <= LARGEST_EXTENT):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {LARGEST_EXTENT}")
    return int(text)

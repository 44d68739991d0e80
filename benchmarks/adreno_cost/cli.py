"""The command line."""

from __future__ import annotations

import argparse
import json
import struct
import sys
import tempfile
from pathlib import Path

from . import Unsupported, capture, report
from .launch import Argument, Launch, Memory, Program, Triple
from .roofline import GPUS, Cost, Gpu
from .score import LOCAL_POINTER, function, score

USAGE = """adreno-cost [options] -- COMMAND...
       adreno-cost [options] FILE.trace
       adreno-cost [options] FILE.cl --kernel K --global a,b,c [--local a,b,c] [--arg NAME=VALUE]..."""
SCALARS = {"i8": "b", "i16": "h", "i32": "i", "i64": "q", "half": "e", "float": "f"}


def triple(text: str) -> Triple:
    sizes = [int(x) for x in text.split(",")]
    if len(sizes) > 3 or min(sizes) < 1:
        raise ValueError(text)
    return tuple(sizes + [1] * (3 - len(sizes)))


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="adreno-cost",
        usage=USAGE,
        allow_abbrev=False,
        description="Models the time of OpenCL kernels on an Adreno GPU. Never checked against a phone.",
    )
    add = parser.add_argument
    add("file", nargs="?", type=Path, help="OpenCL C source, or a trace kept with --save")
    add("--gpu", type=int, default=740, choices=GPUS)
    add("--json", action="store_true")
    add("--asm", action="store_true", help="print each kernel's disassembly on stderr")
    add("--dry", action="store_true", help="do not run COMMAND's kernels; its results will be wrong")
    add("--save", type=Path, metavar="FILE.trace", help="keep the capture, to score it again")
    add(
        "--last-pass",
        action="store_true",
        help="score one period of the repeating launches that end the capture",
    )
    add("--last", type=int, metavar="N", help="score the last N launches")
    add("--kernel")
    add("--global", dest="global_size", type=triple, metavar="a,b,c")
    add("--local", type=triple, metavar="a,b,c")
    add("--options", default="", help="build options, as in --options='-DTILE=4'")
    add(
        "--arg",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a scalar's value, or the bytes of a buffer or image",
    )
    return parser


def file_launch(options: argparse.Namespace) -> Launch:
    program = Program(options.file.read_text(), options.options)
    given = dict(text.partition("=")[::2] for text in options.arg)
    arguments: list[Argument | None] = []
    for i, (type_, name) in enumerate(function(program, options.kernel).parameters):
        text = given.pop(name[1:], None)
        if text is None:
            arguments.append(None)
        elif type_ == LOCAL_POINTER:
            arguments.append(Argument(int(text)))
        elif type_.startswith(("ptr", "target")):
            arguments.append(Argument(8, memory=Memory(int(text), handle=i)))
        else:
            element = type_.strip("<>").split()[-1]
            value = b"".join(
                struct.pack("<" + SCALARS[element], int(x, 0) if element[0] == "i" else float(x))
                for x in text.split(",")
            )
            arguments.append(Argument(len(value), value))
    if given:
        raise ValueError(f"{options.kernel} has no parameter named {', '.join(given)}")
    return Launch(program, options.kernel, options.global_size, options.local, arguments=tuple(arguments))


def command_launches(options: argparse.Namespace, command: list[str]) -> list[Launch]:
    with tempfile.TemporaryDirectory(prefix="adreno-cost-") as folder:
        trace = options.save or Path(folder, "capture.trace")
        if status := capture.record(command, trace, options.dry):
            raise ValueError(f"{command[0]} exited with status {status}")
        return capture.read_trace(trace)


def score_all(gpu: Gpu, launches: list[Launch], show_assembly: bool) -> list[report.Result]:
    costs: dict[Launch, Cost | str] = {}
    for launch in dict.fromkeys(launches):
        try:
            costs[launch], shader = score(gpu, launch)
            if show_assembly:
                print(f"; {launch.kernel}\n{shader.assembly}", file=sys.stderr)
        except Unsupported as reason:
            costs[launch] = str(reason)
        except Exception as error:  # one kernel that trips the tool should not hide the others
            costs[launch] = f"internal error: {error!r}"
    return [(launch, costs[launch]) for launch in launches]


def main() -> int:
    words = sys.argv[1:]
    cut = words.index("--") if "--" in words else len(words)
    parser, command = make_parser(), words[cut + 1 :]
    options = parser.parse_args(words[:cut])
    if bool(command) == bool(options.file):
        parser.error("give either a file or -- COMMAND")
    is_source = options.file and options.file.suffix != ".trace"
    if is_source and not (options.kernel and options.global_size):
        parser.error("a source file needs --kernel and --global")
    if options.last is not None and options.last < 1:
        parser.error("--last needs a positive number")
    try:
        launches = (
            [file_launch(options)]
            if is_source
            else command_launches(options, command)
            if command
            else capture.read_trace(options.file)
        )
        if not launches:
            raise ValueError(
                "no launch was captured; the program must reach OpenCL through a loader that honours OPENCL_LAYERS"
            )
    except (OSError, ValueError, struct.error, Unsupported) as error:
        print(f"adreno-cost: {error}", file=sys.stderr)
        return 1 if isinstance(error, Unsupported) else 2
    chosen = (
        launches[-options.last :]
        if options.last
        else capture.last_pass(launches)
        if options.last_pass
        else launches
    )
    gpu = GPUS[options.gpu]
    results = score_all(gpu, chosen, options.asm)
    print(
        json.dumps(report.summary(gpu, results, len(launches)))
        if options.json
        else report.table(gpu, results, len(launches))
    )
    return int(any(isinstance(cost, str) for _, cost in results))

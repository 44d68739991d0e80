"""The command line."""

from __future__ import annotations

import argparse
import json
import struct
import sys
import tempfile
from pathlib import Path

from . import Unsupported, capture, report
from .frontend import UNROLL, kernel_function
from .launch import HANDLE_BYTES, Argument, Launch, Memory, Program, Triple
from .llvm import LOCAL_POINTER
from .roofline import GPUS, Cost, Gpu
from .score import score

USAGE = """%(prog)s [options] -- COMMAND...
       %(prog)s [options] FILE.trace
       %(prog)s [options] FILE.cl --kernel K --global a,b,c [--local a,b,c] [--arg NAME=VALUE]..."""
SCALARS = {"i8": "b", "i16": "h", "i32": "i", "i64": "q", "half": "e", "float": "f"}


def triple(text: str) -> Triple:
    sizes = [int(x) for x in text.split(",")]
    if len(sizes) > 3 or min(sizes) < 1:
        raise ValueError(text)
    x, y, z = [*sizes, 1, 1][:3]
    return x, y, z


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.adreno_cost",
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
    for i, (type_, name) in enumerate(kernel_function(program, options.kernel, UNROLL).parameters):
        text = given.pop(name[1:], None)
        if text is None:
            arguments.append(None)
        elif type_ == LOCAL_POINTER:
            arguments.append(Argument(int(text)))
        elif type_.startswith(("ptr", "target")):
            arguments.append(Argument(HANDLE_BYTES, memory=Memory(int(text), handle=i)))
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


def parse_command_line(words: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """The options, and the command after "--"."""
    cut = words.index("--") if "--" in words else len(words)
    parser, command = make_parser(), words[cut + 1 :]
    options = parser.parse_args(words[:cut])
    if bool(command) == bool(options.file):
        parser.error("give either a file or -- COMMAND")
    if options.file and options.file.suffix != ".trace" and not (options.kernel and options.global_size):
        parser.error("a source file needs --kernel and --global")
    if options.last is not None and options.last < 1:
        parser.error("--last needs a positive number")
    return options, command


def load_launches(options: argparse.Namespace, command: list[str]) -> list[Launch]:
    if options.file and options.file.suffix != ".trace":
        return [file_launch(options)]
    launches = command_launches(options, command) if command else capture.read_trace(options.file)
    if not launches:
        raise ValueError("no launch was captured; the program's OpenCL loader must honour OPENCL_LAYERS")
    return launches


def main(words: list[str] | None = None) -> int:
    """Returns 0; 1 if a kernel is unsupported; 2 for bad usage, a failed command or an empty capture."""
    options, command = parse_command_line(sys.argv[1:] if words is None else words)
    try:
        chosen = launches = load_launches(options, command)
    except (OSError, ValueError, struct.error, Unsupported) as error:
        print(f"adreno-cost: {error}", file=sys.stderr)
        return 1 if isinstance(error, Unsupported) else 2
    if options.last:
        chosen = launches[-options.last :]
    elif options.last_pass:
        chosen = capture.last_pass(launches)
    gpu = GPUS[options.gpu]
    results = score_all(gpu, chosen, options.asm)
    if options.json:
        print(json.dumps(report.summary(gpu, results, len(launches))))
    else:
        print(report.table(gpu, results, len(launches)))
    return int(any(isinstance(cost, str) for _, cost in results))

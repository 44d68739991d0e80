"""The command line of `python -m benchmarks`."""

from __future__ import annotations

import argparse
import subprocess
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from benchmarks import chart, models, suites, tables, tuning, tuning_chart
from benchmarks.adreno_cost.roofline import GPUS
from benchmarks.clock import Clock
from benchmarks.compile_time import COMPILERS, compile_seconds
from benchmarks.hexagon import results as hexagon_results
from benchmarks.hexagon import suite as hexagon
from benchmarks.operators import FORMS
from benchmarks.results import OURS_FP16, OURS_FP32, PEERS, Results, Section
from benchmarks.run import describe, run_row
from benchmarks.workloads import TRANSFORMERS, Workload, parse_layer
from snaplight.errors import SnaplightError
from snaplight.runtime.hexagon.tools import find_qemu, find_zig

SUITES = ("layers", "held-out", "networks", "operators", "transformers", "compile", "hexagon", "tuning")
NETWORKS = (*models.NAMES, *TRANSFORMERS)
SUMS = {"float16": OURS_FP16, "float32": OURS_FP32}
PACKAGES = ("snaplight", "apache-tvm", "tinygrad", "tinymesa", "onnxruntime")


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0; 1 if an engine failed or gave a wrong result; 2 if the run could not start or be saved."""
    options = _parser().parse_args(arguments)
    try:
        problems = _run_adreno(options) if set(options.what) - {"hexagon", "tuning"} else []
        problems += _run_hexagon(options) if "hexagon" in options.what else []
        problems += _run_tuning(options) if "tuning" in options.what else []
    except (SnaplightError, OSError, subprocess.CalledProcessError) as error:
        print(f"benchmarks: {describe(error)}", file=sys.stderr)
        return 2
    for problem in problems:
        print(f"benchmarks: {problem}", file=sys.stderr)
    return 1 if problems else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Times Snaplight beside other engines, and checks every result.",
    )
    add = parser.add_argument
    add(
        "what",
        nargs="*",
        type=_selection,
        default=SUITES[:-1],
        help=f"suites ({', '.join(SUITES)}; by default all but tuning), "
        f"networks ({', '.join(NETWORKS)}), "
        "conv layers (Cin,Cout,size,filter,stride[,gGROUPS][,nBATCH]) "
        f"or operators ({', '.join(map(':'.join, FORMS.items()))})",
    )
    add("--peers", nargs="*", choices=PEERS, default=PEERS, help="all by default; tinygrad and tvm are slow")
    add("--sums", nargs="*", choices=SUMS, default=SUMS, help="Snaplight's accumulators; both by default")
    add("--gpu", type=int, choices=GPUS, help="the Adreno to compile for and to model (the device's, or 740)")
    add("--device", help="the OpenCL device that runs the kernels, or adb[:SERIAL]")
    add("--modelled", action="store_true", help="use the cost model even where there is a GPU")
    add("--json", type=Path, default=Path("build/benchmarks.json"), metavar="FILE", help="%(default)s")
    add("--chart", type=Path, default=Path("build/benchmarks.svg"), metavar="FILE", help="%(default)s")
    return parser


def _selection(text: str) -> str:
    if text in (*SUITES, *NETWORKS):
        return text
    if "," not in text and ":" not in text:
        raise argparse.ArgumentTypeError(f"{text!r} is no suite, network or layer; see --help")
    try:
        return str(parse_layer(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _sections(selection: Sequence[str]) -> dict[str, Sequence[str]]:
    """The workloads under each title."""
    chosen = list(dict.fromkeys(name for name in selection if name not in SUITES))
    networks = [
        *(suites.NETWORKS if "networks" in selection else ()),
        *(suites.TRANSFORMERS if "transformers" in selection else ()),
        *chosen,
    ]
    sections: dict[str, Sequence[str]] = {
        "Dense conv layers": suites.DENSE_LAYERS if "layers" in selection else (),
        "Depthwise layers": suites.DEPTHWISE_LAYERS if "layers" in selection else (),
        "Held-out layers": suites.HELD_OUT_LAYERS if "held-out" in selection else (),
        "Large held-out layers": suites.LARGE_LAYERS if "held-out" in selection else (),
        "Matmuls": suites.MATMULS if "operators" in selection else (),
        "Held-out matmuls": suites.HELD_OUT_MATMULS if "operators" in selection else (),
        "Int4 GEMV": suites.QUANTIZED_GEMVS if "operators" in selection else (),
        "Int4 prefill": suites.QUANTIZED_PREFILLS if "operators" in selection else (),
        "Attention, softmax and norms": suites.ROW_OPERATORS if "operators" in selection else (),
        "Chosen layers": [name for name in chosen if name not in NETWORKS],
        "Networks": [name for name in dict.fromkeys(networks) if name in models.NAMES],
        "Transformers": [name for name in dict.fromkeys(networks) if name in TRANSFORMERS],
    }
    return {title: names for title, names in sections.items() if names}


def _run_adreno(options: argparse.Namespace) -> list[str]:
    """Prints and saves each part as it ends, and returns what went wrong."""
    clock = Clock.choose(options.device, options.gpu, options.modelled)
    engines = [*(SUMS[dtype] for dtype in options.sums), *options.peers]
    versions = {package: metadata.version(package) for package in PACKAGES}
    results = Results(str(clock), clock.modelled, clock.device.name, versions)
    _save(results, options)  # a bad path fails before the long part
    print(f"Times are {clock}.\nResults are checked against onnxruntime on {clock.device.name}.", flush=True)
    for title, names in _sections(options.what).items():
        section = Section(title, [], networks=names[0] in NETWORKS)
        for name in names:
            _progress(name)
            section.rows.append(run_row(Workload.named(name), engines, clock))
        results.sections.append(section)
        _save(results, options)
        print(f"\n{tables.section_tables(section)}", flush=True)
    if "compile" in options.what:
        for network in suites.COMPILED_NETWORKS:
            _progress(f"compile time of {network}")
            seconds = {compiler: compile_seconds(compiler, network, clock.gpu) for compiler in COMPILERS}
            results.compile_seconds[network] = seconds
        _save(results, options)
        print(f"\n{tables.compile_table(results.compile_seconds)}")
    print(f"\nWrote {options.json} and {options.chart}.")
    rows = [row for section in results.sections for row in section.rows]
    return [f"{engine} on {row.name}: {cause}" for row in rows for engine, cause in row.problems.items()]


def _run_hexagon(options: argparse.Namespace) -> list[str]:
    find_qemu(), find_zig()  # a missing tool is one error, not one for each row
    path, sections = options.json.with_stem(f"{options.json.stem}-hexagon"), {}
    _write(path, hexagon_results.to_json(hexagon.CHIP, {}))
    print(f"Packets are counted in qemu for {hexagon.CHIP}. They are not cycles.", flush=True)
    for title, rows in hexagon.run_sections("tvm" in options.peers, _progress):
        sections[title] = rows
        _write(path, hexagon_results.to_json(hexagon.CHIP, sections))
        print(f"\n{hexagon_results.to_markdown(title, rows)}", flush=True)
    print(f"\nWrote {path}.")
    rows = [row for section in sections.values() for row in section]
    return [f"{engine} on {row.name}: {cause}" for row in rows for engine, cause in row.failures.items()]


def _run_tuning(options: argparse.Namespace) -> list[str]:
    find_qemu(), find_zig()
    path, plot = (one.with_stem(f"{one.stem}-tuning") for one in (options.json, options.chart))
    sections: list[tuning.Section] = []
    _write(path, tuning.to_json(sections))
    print("Each cost is shown as its excess over the exhaustive best, by trials a kernel.", flush=True)
    for section in tuning.run_sections(options.gpu or 740, options.device, _progress):
        sections.append(section)
        _write(path, tuning.to_json(sections))
        _write(plot, tuning_chart.draw(sections))
        print(f"\n{section.table()}", flush=True)
    print(f"\nWrote {path} and {plot}.")
    curves = [curve for section in sections for curve in section.curves]
    return [f"a plan of {curve.name}: {cause}" for curve in curves for cause in curve.failures]


def _progress(step: str) -> None:
    print(f"... {step}", file=sys.stderr, flush=True)


def _save(results: Results, options: argparse.Namespace) -> None:
    _write(options.json, results.to_json())
    _write(options.chart, chart.draw(results))


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)

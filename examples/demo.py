"""Compiles ResNet-18 with seeded weights, runs it, and compares the result with onnxruntime.

Arguments go on to `snaplight run`: try `python examples/demo.py --dtype float16`.
"""

import sys
import tempfile
from pathlib import Path

import onnx

from snaplight.cli import main

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # `benchmarks` is not an installed package.
from benchmarks.models import load

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "resnet18.onnx")
        onnx.save(load("resnet18"), path)
        sys.exit(main(["run", str(path), "--check", *sys.argv[1:]]))

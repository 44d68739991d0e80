"""Snaplight beside other engines, on layers and whole networks. Run `python -m benchmarks`."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]  # where a child process can import this package

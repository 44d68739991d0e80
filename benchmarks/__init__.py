"""Snaplight beside other engines, on layers and whole networks. Run `python -m benchmarks`."""

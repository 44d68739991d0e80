"""Relax passes: import, fusion, layout packing, scope assignment and memory planning."""

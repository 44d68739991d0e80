"""One module for each engine. Its `measure(workload, clock)` gives a Timing, or None if it has no entry."""

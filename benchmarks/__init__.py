"""Benchmarks of this library against baselines. See docs/performance.md for the method."""

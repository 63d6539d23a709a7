"""Benchmarks: every figure that the project publishes comes from here."""

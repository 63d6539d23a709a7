"""The GPU target: Triton source, and its launch."""

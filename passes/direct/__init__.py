"""Calls of our CPU kernels from Inductor's C++ wrapper, with no Python in between."""

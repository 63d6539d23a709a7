"""Passes that choose which tensors are kept, and for how long."""

"""Passes that put casts into our own kernels, and the chains of casts that they read."""

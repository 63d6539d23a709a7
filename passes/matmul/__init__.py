"""Passes that choose how a matrix product runs."""

"""Passes that rewrite the collectives in a graph."""

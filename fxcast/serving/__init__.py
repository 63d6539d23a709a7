"""`serve`: each step of transformers' `generate` as one compiled graph, which is kept on disk."""

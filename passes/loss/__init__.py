"""The vocabulary head, fused with its loss."""

"""FX graph passes, one per file."""

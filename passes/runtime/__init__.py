"""What compiled graphs call while they run: our ops, and the casts that are kept."""

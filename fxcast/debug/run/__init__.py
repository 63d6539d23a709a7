"""Running the user's program, and following its steps and its collectives."""

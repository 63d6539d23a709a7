"""Following the values of a running program, op by op."""

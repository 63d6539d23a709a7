"""The debugger: it gathers a run as plain data, and each command is a view of that data."""

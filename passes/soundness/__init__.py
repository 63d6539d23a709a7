"""Checks on Inductor's own rewrites, so that it applies only those that keep eager's results."""

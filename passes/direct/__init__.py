"""Calls of our kernels from the code that Inductor generates."""

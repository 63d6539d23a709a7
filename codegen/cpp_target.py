"""The released name of `fxcast.codegen.cpu.elementwise`."""

from fxcast.codegen.cpu.elementwise import FLAGS, SYNTAX, CppKernel, max_threads, preamble, source

__all__ = ["FLAGS", "SYNTAX", "CppKernel", "max_threads", "preamble", "source"]

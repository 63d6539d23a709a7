"""The CPU target: SIMD C++, its headers, and the compiler that builds them."""

"""Number formats, the kernel IR, and its Triton and C++ emitters."""

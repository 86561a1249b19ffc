"""Triton kernels. Each op's module has the `forward` and `backward` of its namesake in `fast.plain`."""

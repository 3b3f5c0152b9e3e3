"""Compiled code: C kernels behind thin Cython modules."""

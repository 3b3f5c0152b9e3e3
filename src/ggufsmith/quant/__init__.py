"""Tensor types, the mixes of them that make a file, and what guides their encoders."""

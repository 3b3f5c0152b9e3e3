"""Holds a GGUF file to the checkpoint that it claims to be."""

"""`Weights`, and reading and writing them as GGUF."""

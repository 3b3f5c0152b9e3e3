"""Files from before GGUF, and GGUF files from before today's keys, seen as current `Weights`."""

"""Convert Hugging Face checkpoints to GGUF, quantize them and run them."""

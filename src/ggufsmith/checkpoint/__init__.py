"""A Hugging Face checkpoint, and how it is seen as `Weights`."""

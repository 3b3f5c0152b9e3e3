"""Encoders and decoders of GGUF's tensor types."""

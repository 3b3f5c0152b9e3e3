"""The encoders and decoders of the tensor types, and the mixes of types that make a file."""

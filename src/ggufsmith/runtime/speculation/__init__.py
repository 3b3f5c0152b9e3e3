"""Speculative decoding: guesses at the next tokens, which the engine checks in one step."""

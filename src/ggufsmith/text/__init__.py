"""Text and token ids: vocabularies, tokenizers and chat templates."""

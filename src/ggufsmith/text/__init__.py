"""Text and token ids: the tokenizer and the chat template that a GGUF's keys describe."""

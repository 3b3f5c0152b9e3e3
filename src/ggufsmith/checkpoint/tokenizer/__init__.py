"""A checkpoint's tokenizer files, read as transformers reads them, and made into GGUF keys."""

"""What the tests share: tiny checkpoints, outside references and measures."""

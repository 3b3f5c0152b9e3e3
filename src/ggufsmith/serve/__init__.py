"""An HTTP server with OpenAI's interface. Its modules need the `serve` extra."""

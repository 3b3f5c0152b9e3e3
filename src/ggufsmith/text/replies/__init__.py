"""A model's reply: its reasoning, its answer and its tool calls, as its chat template has them."""

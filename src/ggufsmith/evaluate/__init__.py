"""Questions about a model: what a file holds, whether it is right, and how much it has lost."""

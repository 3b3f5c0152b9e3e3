"""LoRA adapters: their settings, their tensors, and the model that they make of a base."""

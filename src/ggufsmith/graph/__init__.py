"""A forward pass as a flat list of coarse ops, which is all that a back end sees of a model."""

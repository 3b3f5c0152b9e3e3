"""What an error in each matrix costs, and the types and the rounding that cost least."""

SELF = "self"  # in the place of a calibration text: the model writes its own

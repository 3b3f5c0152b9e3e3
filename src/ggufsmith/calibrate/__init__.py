"""What an error in each matrix costs, and the types and the rounding that cost least."""

SELF = "self"  # in the place of a calibration text: the model writes its own
# By --effort: how many times as much text again the model writes itself.
OWN_TEXT = {"normal": 0, "high": 3}

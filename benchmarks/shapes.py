from models import ONE_B

CONFIGS = {"1b": ONE_B}

"""The speed of decoding under a JSON schema, over that without one, on the 1B model."""

import argparse
import time

import ggufsmith
import models
from common import print_header, print_row, spread

TOKENS = 48
_PERSON = {
    "name": {"type": "string", "maxLength": 12},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["author", "editor", "reader"]},
    "active": {"type": "boolean"},
}
_OBJECT = {"type": "object", "properties": _PERSON, "required": list(_PERSON)}
SCHEMAS = {
    "a list of objects": {"type": "array", "items": _OBJECT, "minItems": 20},
    "one long string": {"type": "string", "pattern": "^.{2000,}$"},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    model = ggufsmith.load(models.gguf("1b", "Q4_K_M"), draft="none")

    def seconds(seed, **options):
        """Of a whole call, and so with compiling the schema."""
        began = time.perf_counter()
        result = model.generate([100], max_tokens=TOKENS, seed=seed, ignore_eos=True, **options)
        assert result.completion_tokens == TOKENS
        return time.perf_counter() - began

    plain, first = min(seconds(0), seconds(0)), seconds(0, json_schema=SCHEMAS["a list of objects"])
    print(f"{TOKENS / plain:.1f} tokens/s; the first schema takes {first - plain:.2f} s more\n")
    print_header("Schema", "Speed over that without one")
    for name, schema in SCHEMAS.items():
        ratios = [seconds(seed) / seconds(seed, json_schema=schema) for seed in range(rounds)]
        print_row(name, spread(ratios))


if __name__ == "__main__":
    main()

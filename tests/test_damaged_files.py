"""A quick, seeded pass over what scripts/fuzz explores at length."""

import random

import pytest

from support.fuzzing import Targets

ROUNDS = {
    "gguf": 400,
    "safetensors": 300,
    "old format": 150,
    "imatrix": 200,
    "session": 200,
    "config": 400,
    "adapter": 150,
}


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    return Targets(tmp_path_factory.mktemp("fuzz"))


@pytest.mark.parametrize("name", ROUNDS)
def test_damage_gives_one_error_or_none(targets, name):
    samples, rng = targets.by_name[name].samples, random.Random(0)
    accepted = [sample for sample in samples if targets.attempt(name, sample)]
    assert accepted == samples or (name == "config" and accepted)  # only Llama's fits the weights
    outcomes = set()
    for _ in range(ROUNDS[name]):
        data = rng.choice(samples)
        for _ in range(rng.choice([1, 1, 2])):
            data = targets.mutated(name, data, rng)
        outcomes.add(targets.attempt(name, data))
    assert False in outcomes

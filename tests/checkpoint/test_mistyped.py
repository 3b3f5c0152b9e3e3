"""A value of the wrong type in an edited file is refused, or read as it was meant."""

import json

import pytest

from ggufsmith.arch.schema import conformed
from ggufsmith.container.reader import read_gguf
from ggufsmith.errors import Error, notices
from support.adapters import trained
from support.edits import converted, same_model
from support.tiny import YARN, tiny

GENERATION = {"do_sample": True, "temperature": 0.5, "top_k": 7, "eos_token_id": [2, 5]}


def mistyped(value):
    """Other spellings of one value in `value`, each with the names that lead to it."""
    if isinstance(value, dict):
        for name, inner in list(value.items())[:40]:
            for path, other in mistyped(inner):
                yield (name, *path), value | {name: other}
    elif isinstance(value, list):
        for _, other in mistyped(value[0]) if value else ():
            yield (), [other, *value[1:]]
        if len(value) == 1:
            yield (), value[0]
    elif value is not None:
        yield (), [value]
        if not isinstance(value, str):
            yield (), json.dumps(value)
            yield (), int(value) if isinstance(value, bool) else float(value)


def check_each_value(folder, name):
    path, clean = folder / name, converted(folder).rename(folder.with_name("clean.gguf"))
    read = 0
    for where, content in mistyped(json.loads(path.read_text())):
        path.write_text(json.dumps(content))
        try:
            with notices():
                assert same_model(converted(folder), clean), where
            read += 1
        except Error as error:
            assert name in str(error) and where[-1] in str(error), where
    assert read


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer_config.json"])
def test_in_a_checkpoint(tmp_path, name):
    folder = tiny().copy(tmp_path / "llama", rope_scaling=YARN, mlp_bias=False)
    (folder / "generation_config.json").write_text(json.dumps(GENERATION))
    check_each_value(folder, name)


def test_in_an_adapter(tmp_path):
    trained(tiny(), tmp_path / "tuned", target_modules=["q_proj"], rank_pattern={"q_proj": 2})
    check_each_value(tmp_path / "tuned", "adapter_config.json")


def test_a_sampling_default_is_read_as_meant_or_left_out_with_a_warning(tmp_path):
    folder = tiny().copy(tmp_path / "llama")
    (folder / "generation_config.json").write_text('{"temperature": "0.5", "top_p": "high"}')
    with notices() as said:
        metadata = read_gguf(converted(folder)).metadata
    assert metadata["general.sampling.temp"] == 0.5 and "general.sampling.top_p" not in metadata
    assert any('top_p is "high"' in line for line in said)


@pytest.mark.parametrize(
    ("value", "schema", "message"),
    [
        ("false", bool, 'is "false", not true or false; write false'),
        ("8", int, 'is "8", not a whole number; write 8'),
        (True, int, "is true, not a whole number; correct it"),
        (2, bool, "is 2, not true or false; correct it"),
        (1.5, int, "is 1.5, not a whole number; correct it"),
        (float("nan"), float, "is NaN, not a number; correct it"),
        ("q_proj", [str], 'not a list in brackets; write ["q_proj"]'),
    ],
)
def test_the_message_says_what_to_write(value, schema, message):
    with pytest.raises(Error) as caught:
        conformed({"outer": {"key": value}}, {"outer": {"key": schema}}, "config.json")
    assert str(caught.value).startswith("config.json: outer.key is")
    assert str(caught.value).endswith(message)

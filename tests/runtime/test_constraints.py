"""Whatever a random model draws, a constrained completion is valid."""

import json
import re
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest

import ggufsmith
from support import peers, trained
from support.measures import log_softmax
from support.scripts import writing
from support.tiny import PROSE, tiny

HOT = {"temperature": 3, "max_tokens": 240, "seed": 0}


class Pet(pydantic.BaseModel):
    name: Annotated[str, pydantic.Field(max_length=6)]
    kind: Literal["cat", "chien é"]
    age: Annotated[int, pydantic.Field(ge=0, le=30)] | None


class Plant(pydantic.BaseModel):
    kind: Literal["plant"]


class Home(pydantic.BaseModel):
    first: Annotated[Pet | Plant, pydantic.Field(discriminator="kind")]
    pets: Annotated[list[Pet], pydantic.Field(max_length=2)]


@pytest.fixture(scope="module")
def model():
    with ggufsmith.load(tiny("qwen2").gguf(), threads=1) as loaded:
        yield loaded


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2", "opt", "qwen2"])
def test_with_each_tokenizer_in_a_batch_and_with_n(name):
    with ggufsmith.load(tiny(name, max_position_embeddings=256).gguf(), threads=1) as model:
        for results in model.generate(["One", "Two and"], n=5, json_schema=Home, **HOT):
            assert {result.finish_reason for result in results} == {"stop"}
            for result in results:
                Home.model_validate_json(result.text)
                jsonschema.validate(json.loads(result.text), Home.model_json_schema())
        choices = [" yes", "yes", "naïve 😀", "a\nb"]
        chosen = model.generate([1], n=40, choice=choices, **HOT)
        assert {result.text for result in chosen} <= set(choices)
        assert len({result.text for result in chosen}) > 1


@pytest.mark.parametrize("pattern", [r"\d{3}/[a-fé]{2,5}", r"^(ab|a)+\.$", re.compile(r'"\\?')])
def test_a_stream_matches_its_pattern(model, pattern):
    for seed in range(5):
        text = "".join(model.stream("A", regex=pattern, **HOT | {"seed": seed}))
        assert re.fullmatch(pattern, text) and text.replace("é", "").isascii()


def test_the_mask_comes_before_the_sampler_and_the_logprobs_stay_the_models(model):
    logits, digits = model.logits("A")[-1], [model.tokenizer.encode(str(d))[0] for d in range(10)]
    result = model.generate("A", regex=r"\d", top_k=1, temperature=1, logprobs=0)
    assert result.tokens == [digits[np.argmax(logits[digits])]]
    assert result.logprobs[0].logprob == pytest.approx(
        log_softmax(logits)[result.tokens[0]], abs=1e-4
    )


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("json", '{"a": [1, -2.5e3, null],\n "b": {}}', '{"a": 01}'),
        ("json_arr", "[\n1,\n true]", "[1]"),
        ("list", "- one\n- two\n", "one\n"),
        ("arithmetic", "x+1 = y\n", "x+\n"),
        ("chess", "1. e4 e5\n2. Nf3 O-O\n", "1. e9"),
        ("c", "int f(){return 1;}", "int f(){return}"),
        ("japanese", "こんにちは 世界", "hello"),
    ],
)
def test_llama_cpps_own_grammars(model, name, good, bad):
    grammar = (peers.source() / "grammars" / f"{name}.gbnf").read_text()
    with writing(model.tokenizer, good, bad):
        assert model.generate("A", grammar=grammar).text == good
        with pytest.raises(AssertionError, match="does not allow"):
            model.generate("A", grammar=grammar)


def test_a_grammar_without_recursion_gives_back_what_the_next_rule_needs(model):
    with writing(model.tokenizer, "singing\n"):
        grammar = 'root ::= word "ing" .\nword ::= [a-z]+'
        assert model.generate("A", grammar=grammar).text == "singing\n"


def test_properties_without_a_type_mean_an_object(model):
    schema = {"properties": {"a": {"properties": {"b": {"const": 1}}, "required": ["b"]}}}
    results = model.generate("A", n=8, json_schema=schema | {"required": ["a"]}, **HOT)
    assert [json.loads(result.text) for result in results] == 8 * [{"a": {"b": 1}}]


def test_every_character_can_be_asked_for(model):
    grammar = r'root ::= "\u00e9a\U0001F600\[/.\]\"" "x"{0} [a&&b] [~~]'
    assert re.fullmatch(r'éa😀\[/\.]"[a&b]~', model.generate("A", grammar=grammar).text)
    choices = [f"\x7f{number}" for number in range(3000)]
    assert model.generate("A", choice=choices, **HOT).text in choices


def test_only_nonsense_that_was_drawn_hot_is_cut_short():
    sound = json.dumps(PROSE.read_text()[:160])
    options = {"json_schema": {"type": "string"}, "temperature": 1.5}
    with ggufsmith.load(trained.gguf(peers.SMOLLM2, "Q8_0"), threads=1) as model:
        words = "".join(model.tokenizer.decode([id]) for id in range(20000, 22000, 50))
        nonsense = json.dumps(words)
        with writing(model.tokenizer, sound, nonsense, nonsense):
            assert model.generate("He said: ", **options).text == sound
            assert model.generate("He said: ", **options | {"temperature": 1}).text == nonsense
            with pytest.raises(AssertionError, match="does not allow"):
                model.generate("He said: ", **options)


def test_a_lark_grammar(model):
    text = model.generate("A", grammar='start: "(" start ")" | "x"', **HOT).text
    assert text.count("(") == text.count(")") and text.strip("()") == "x"


def test_an_object_gets_no_keys_beyond_its_properties_unless_it_says_so(model):
    schema = {"type": "object", "properties": {"a": {"type": "null"}}}
    with writing(model.tokenizer, '{"b": 1}', '{"b": 1}'):
        assert model.generate("A", json_schema=schema | {"additionalProperties": True}).text
        with pytest.raises(AssertionError, match="does not allow"):
            model.generate("A", json_schema=schema)
    assert "additionalProperties" not in schema


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "json_schema .*uniqueItems"),
        ({"json_schema": {"type": "string", "format": "colour"}}, "json_schema .*colour"),
        ({"json_schema": {"not": {"type": "null"}}}, "json_schema .*not"),
        ({"json_schema": {"$ref": "#/$defs/Gone"}}, "json_schema .*Gone"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "json_schema .*minimum"),
        ({"json_schema": '{"type": "null"}'}, "give a dict or a pydantic model"),
        ({"json_schema": {"const": {1, 2}}}, "only what JSON can"),
        ({"regex": "(?<=a)b"}, "regex .*look"),
        ({"json_schema": {"oneOf": [{}, {"type": "null"}]}}, "two branches of a oneOf"),
        ({"json_schema": {"$ref": "#"}}, "no text fits it"),
        ({"regex": 3}, "give a string"),
        ({"choice": "yes"}, "give a list"),
        ({"choice": []}, "give a list"),
        ({"grammar": "root ::= other"}, "grammar .*other"),
        ({"grammar": "start: other"}, "grammar .*other"),
        ({"regex": "a", "choice": ["a"]}, "regex and choice"),
    ],
)
def test_what_cannot_be_enforced_is_named(model, options, message):
    with pytest.raises(ggufsmith.Error, match=message) as caught:
        model.generate("A", **options)
    assert "x-guidance" not in str(caught.value)

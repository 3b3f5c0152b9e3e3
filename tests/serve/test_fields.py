"""A field that would change the answer is obeyed, or refused by name."""

import json
import threading
from typing import Literal

import pydantic
import pytest
from openai.types import CompletionCreateParams, EmbeddingCreateParams
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

from ggufsmith.runtime.constraints import Vocabulary
from ggufsmith.serve import unsupported
from ggufsmith.serve.embeddings import EmbeddingBody
from ggufsmith.serve.requests import ChatBody, CompletionBody
from support import peers, trained
from support.serving import ask, send, serving

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
ASKED = [{"role": "user", "content": "Hello there"}]
SCHEMA = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
GBNF, OBJECT = 'root ::= "yes" | "no"', {"type": "object"}
HELD = {"json_schema": SCHEMA}


def answer(client, path, **fields):
    return ask(client, path, json.dumps({"prompt": "Hello", "messages": ASKED} | fields))


def text(client, path, **fields):
    status, found = answer(client, path, **fields)
    assert status == 200, found
    (choice,) = found["choices"]
    return choice["message"]["content"] if path == CHAT else choice["text"]


def named(schema):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"response_format": named(SCHEMA)}, HELD),
        ({"response_format": {"type": "json_object"}}, {"json_schema": OBJECT}),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, HELD),
        ({"response_format": {"type": "json_object"}, "json_schema": SCHEMA}, HELD),
        ({"json_schema": SCHEMA, "guided_json": json.dumps(SCHEMA), "grammar": ""}, HELD),
        ({"structured_outputs": {"json": SCHEMA}}, HELD),
        ({"structured_outputs": {"json_object": True}}, {"json_schema": OBJECT}),
        *(
            (fields, {option: value})
            for option, value in {"regex": "[0-9]+", "choice": ["a", "b"], "grammar": GBNF}.items()
            for fields in ({f"guided_{option}": value}, {"structured_outputs": {option: value}})
        ),
        ({"grammar": GBNF}, {"grammar": GBNF}),
        ({"repeat_penalty": 0.1, "repetition_penalty": 1}, {"repetition_penalty": 0.1}),
        ({"n_predict": 3}, {"max_tokens": 3}),
        ({"max_completion_tokens": 20}, {"max_tokens": 20}),
        ({"top_k": -1, "seed": 5, "n_predict": -1}, {"seed": 5}),
    ],
    ids=lambda value: "+".join(value),
)
def test_a_field_is_obeyed_on_both_routes(client, model, fields, options):
    fields, options = {"max_tokens": 12} | fields, {"max_tokens": 12} | options
    assert text(client, COMPLETE, **fields) == model.generate("Hello", **options).text
    assert text(client, CHAT, **fields) == model.chat(ASKED, **options).text


def test_a_seed_of_minus_one_is_random(client):
    assert len({text(client, COMPLETE, seed=-1, temperature=9, ignore_eos=True) for _ in "abc"}) > 1


def test_fields_that_shape_the_prompt(client, model):
    def tokens(path, **fields):
        return answer(client, path, max_tokens=0, **fields)[1]["usage"]["prompt_tokens"]

    begun = [*ASKED, {"role": "assistant", "content": "Well,"}]
    expected = model.chat(begun, continue_final_message=True, max_tokens=0).prompt_tokens
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    assert tokens(CHAT, messages=begun, **fields) == expected < tokens(CHAT, messages=begun)
    assert tokens(COMPLETE, add_special_tokens=False) == tokens(COMPLETE) - 1


def test_the_templates_own_variables_come_last():
    fields = {"messages": ASKED, "reasoning_effort": "low", "documents": [{"text": "a"}]}
    body = ChatBody.model_validate(fields | {"chat_template_kwargs": {"enable_thinking": False}})
    fields.pop("messages")
    assert body.chat().variables == fields | {"enable_thinking": False}


def test_every_unsupported_field_is_refused_unless_neutral(client):
    table = unsupported.IN_GENERATION | unsupported.IN_CHATS
    for name in table:
        error = answer(client, CHAT, **{name: 7})[1]["error"]
        assert (error["param"], error["code"]) == (name, "unsupported_parameter")
    fields = {name: (None, *neutral)[-1] for name, neutral in table.items()}
    fields |= {"user": "a", "store": True, "metadata": {}, "cache_prompt": True, "novel": 1}
    fields |= {"repeat_last_n": 64, "mirostat_tau": 5, "reasoning_format": "none"}
    fields |= {"truncate_prompt_tokens": 200, "response_format": {"type": "text"}}
    assert text(client, CHAT, max_tokens=4, **fields) == text(client, CHAT, max_tokens=4)


def test_every_field_of_the_openai_client_has_been_considered():
    idle = {"model", "user", "metadata", "store", "prediction", "service_tier", "safety_identifier"}
    for params, body in [
        (CompletionCreateParamsStreaming, ChatBody),
        (CompletionCreateParams.__args__[0], CompletionBody),
        (EmbeddingCreateParams, EmbeddingBody),
    ]:
        left = params.__annotations__.keys() - {*body.model_fields, *unsupported.IN_GENERATION}
        assert {name for name in left if not name.startswith("prompt_cache_")} <= idle


def calling(parameters):
    function = {"name": "get", "parameters": parameters, "strict": True}
    return {"tools": [{"type": "function", "function": function}]}


UNIQUE = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"response_format": named(UNIQUE), "stream": True}, "uniqueItems"),
        ({"response_format": named({"$ref": "#/$defs/Gone"})}, "Gone"),
        ({"response_format": named({"type": "text"})}, "text"),
        ({"response_format": named(None)}, "response_format.json_schema.schema"),
        ({"response_format": {"type": "structural_tag"}}, "response_format.type"),
        ({"response_format": "json"}, "response_format: "),
        ({"structured_outputs": {"json": 3}}, "structured_outputs.json"),
        ({"structured_outputs": {"whitespace_pattern": " "}}, "outputs.whitespace_pattern"),
        ({"guided_json": "{"}, "guided_json: Invalid JSON"),
        ({"grammar": "root ::= gone"}, "gone"),
        ({"grammar": GBNF, "json_schema": SCHEMA}, "json_schema and grammar"),
        ({"tools": [{"type": "custom"}]}, "tools[0]"),
        ({"tool_choice": "required"}, "tool_choice"),
        (calling(SCHEMA) | {"tool_choice": {"type": "allowed_tools"}}, "tool_choice"),
        ({"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "repeat_penalty"),
        ({"repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n"),
        ({"samplers": ["top_k"]}, "samplers"),
        ({"stop": "a", "include_stop_str_in_output": True}, "include_stop_str_in_output"),
        ({"truncate_prompt_tokens": 2}, "truncate_prompt_tokens"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
        ({"add_generation_prompt": True, "continue_final_message": True}, "both"),
        ({"chat_template_kwargs": {"add_generation_prompt": False}}, "add_generation_prompt"),
        ({"messages": [{"role": "user"}]}, "messages.0.content"),
        ({"messages": [{"role": "assistant", "function_call": {}}]}, "messages.0.function_call"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_part(client, fields, cause):
    status, found = answer(client, CHAT, **fields)
    assert status == 400 and cause in found["error"]["message"], found


def test_a_slow_grammar_holds_up_no_plain_request(client, monkeypatch):
    begun, go_on, compiled = threading.Event(), threading.Event(), Vocabulary.compiled

    def slow(*arguments):
        begun.set()
        assert go_on.wait(60)
        return compiled(*arguments)

    monkeypatch.setattr(Vocabulary, "compiled", slow)
    waiting = send(client, COMPLETE, json.dumps({"prompt": "Hi", "grammar": GBNF}))
    assert begun.wait(60) and answer(client, COMPLETE)[0] == 200
    go_on.set()
    assert waiting.getresponse().status == 200
    waiting.close()


class Pet(pydantic.BaseModel):
    name: str
    kind: Literal["cat", "dog"]
    age: int
    story: str


def test_a_small_trained_model_parses_at_a_high_temperature():
    messages = [{"role": "user", "content": "Invent a pet."}]
    with serving(trained.gguf(peers.SMOLLM2, "Q8_0")) as client:
        choices = client.chat.completions.parse(
            model="any",
            messages=messages,
            response_format=Pet,
            temperature=1.5,
            n=4,
            seed=0,
            max_tokens=150,
        ).choices
    assert [type(choice.message.parsed) for choice in choices] == [Pet] * 4

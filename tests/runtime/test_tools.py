"""Tool calls and reasoning, in the words of the published templates and models."""

import json
import random
import sys
from functools import cache

import jsonschema
import pytest

import ggufsmith
from ggufsmith.runtime.cache import shared_prefix
from support.scripts import file_with, template_names, writing

COVERED = [
    "Qwen-Qwen2.5-7B-Instruct",
    "Qwen-Qwen3-0.6B",
    "Qwen3-Coder",
    "Qwen3.5-4B",
    "meta-llama-Llama-3.1-8B-Instruct",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "Mistral-Small-3.2-24B-Instruct-2506",
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "ibm-granite-granite-4.0",
    "openai-gpt-oss-120b",
    "google-gemma-4-31B-it",
]
QWEN, QWEN3, CODER, QWEN35, LLAMA, NEMO, _, MINISTRAL, _, OSS, GEMMA = COVERED
GRANITE, NO_TOOLS = "ibm-granite-granite-3.3-2B-Instruct", "google-gemma-2-2b-it"
ASKED = [{"role": "user", "content": "QUESTION"}]
ARGUMENTS = {"city": 'São "P"\n<b> \\ {x}', "days": 3, "extra": {"on": True, "tags": ["a, b", "]"]}}


def tool(name, properties, *required, **more):
    described = {key: {"description": "A value."} | own for key, own in properties.items()}
    schema = {"type": "object", "properties": described, "required": list(required)}
    function = {"name": name, "description": "A tool.", "parameters": schema}
    return {"type": "function", "function": function | more}


TAGS = {"type": "array", "items": {"type": "string"}}
EXTRA = {"type": "object", "properties": {"on": {"type": "boolean"}, "tags": TAGS}}
PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}, "extra": EXTRA}
TOOLS = [tool(name, PROPERTIES, "city") for name in ("get", "get_all")]


@cache
def model_of(name):
    return ggufsmith.load(file_with(name), threads=1)


def reply(name, text, longest=True, messages=ASKED, **options):
    with writing(model_of(name).tokenizer, text, longest=longest):
        return model_of(name).chat(messages, **{"tools": TOOLS, "max_tokens": 900} | options)


def parts(result):
    return (
        result.reasoning,
        result.text,
        [(call.name, call.arguments) for call in result.tool_calls],
    )


def round_trip(name, longest=True):
    """The model writes what its template makes of some calls, which must come back as they were."""
    model, thinking = model_of(name), {"enable_thinking": True}
    format = model._format
    wanted = [(x, ARGUMENTS) for x in ("get_all", "get")][: 2 if format.calls[0].between else 1]
    given = json.dumps(ARGUMENTS, ensure_ascii=False) if format.takes_json_text else ARGUMENTS
    calls = [
        {"id": f"abcdefgh{i}", "type": "function", "function": {"name": x, "arguments": given}}
        for i, (x, _) in enumerate(wanted)
    ]
    message = {"role": "assistant", "content": "", "tool_calls": calls}
    prompt, whole = (
        model.tokenizer.render_chat(chat, chat is ASKED, variables=thinking | {"tools": TOOLS})
        .rpartition("QUESTION")[2]
        for chat in (ASKED, [*ASKED, message | {format.reasoning_key: "Hm, so."}])
    )  # fmt: skip
    if prompt.endswith("<think>\n") and "</think>" not in whole:  # it drops all reasoning
        whole = f"{prompt}Hm, so.\n</think>\n\n{whole[len(prompt) - 8 :]}"
    written = whole[shared_prefix(list(prompt), list(whole)) :]
    result = reply(name, written, longest, variables=thinking)
    assert parts(result) == ("Hm, so." if "Hm, so." in written else None, "", wanted)
    assert result.finish_reason == "tool_calls"
    return result


@pytest.mark.parametrize("longest", [True, False], ids=["in tokens", "in bytes"])
@pytest.mark.parametrize("name", COVERED)
def test_calls_come_back_as_the_template_writes_them(name, longest):
    round_trip(name, longest)


def test_most_templates_make_the_round_trip():
    """docs/tools.md gives these counts."""
    sound, with_calls = set(), set()
    for name in template_names():
        if model_of(name)._format.writes_calls:
            with_calls.add(name)
            try:
                round_trip(name)
                sound.add(name)
            except (AssertionError, ggufsmith.Error):
                pass
        model_of(name).close()
    model_of.cache_clear()
    assert (len(sound), len(with_calls), len(template_names())) == (49, 56, 82)


CALL = '{"name": "get", "arguments": {"city": "Rome"}}'
TAGGED = "<function=get>\n<parameter=city>\nRome\n</parameter>\n</function>\n</tool_call>"
ROME = [("get", {"city": "Rome"})]
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


@pytest.mark.parametrize("longest", [True, False], ids=["in tokens", "in bytes"])
@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (QWEN, f"I'll look.\n\n<tool_call>\n{CALL}\n</tool_call>", (None, "I'll look.", ROME)),
        (QWEN, "1 < 2, <tool> and <tool_", (None, "1 < 2, <tool> and <tool_", [])),
        (QWEN3, "<think>\nUse <tool_call>?\n</think>\n\nNo. ", ("Use <tool_call>?", "No. ", [])),
        (QWEN3, "Write <think>x</think>.", (None, "Write <think>x</think>.", [])),
        (QWEN35, "Hm.\n</think>\n\nYes.", ("Hm.", "Yes.", [])),
        (QWEN35, "Hm, and never done </thi", ("Hm, and never done </thi", "", [])),
        (QWEN35, "Hm.\n</think>\n\n    indented", ("Hm.", "    indented", [])),
        (QWEN35, f"Hm.\n<tool_call>\n{TAGGED}", ("Hm.", "", ROME)),
        (
            GEMMA,
            '<|channel>thought\nHm.<|tool_call>call:get{city:<|"|>Rome<|"|>}<tool_call|>',
            ("Hm.", "", ROME),
        ),
        (CODER, f"So.\n{TAGGED}", (None, "So.", ROME)),
        (CODER, TAGGED.replace("Rome\n", "Rome"), (None, "", ROME)),
        (
            CODER,
            TAGGED.replace(
                "<parameter=city>", "<parameter=days>\n2\n</parameter>\n<parameter=city>"
            ),
            (None, "", [("get", {"days": 2, "city": "Rome"})]),
        ),
        (OSS, "<|channel|>final code<|message|>Hi", (None, "Hi", [])),
        (LLAMA, '{"name": "getty"}', (None, '{"name": "getty"}', [])),
        (
            LLAMA,
            '<|python_tag|>{"type": "function", "name": "get", "parameters": {"city":"Rome"}}',
            (None, "", ROME),
        ),
        (
            MINISTRAL,
            '[THINK]Hm.[/THINK]So.[TOOL_CALLS]get[ARGS]{"city": "Rome"}',
            ("Hm.", "So.", ROME),
        ),
        (OSS, f"{ANALYSIS}<|channel|>final<|message|>Yes.", ("Hm.", "Yes.", [])),
        (
            OSS,
            f"{ANALYSIS}<|channel|>commentary<|message|>I'll look.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.get <|constrain|>json<|message|>{"city":"Rome"}',
            ("Hm.", "I'll look.", ROME),
        ),
        (GEMMA, "<|channel>thought\nHm.<channel|>Yes.", ("Hm.", "Yes.", [])),
        (GEMMA, "Yes.<channel|>", (None, "Yes.", [])),
        (GEMMA, "<|channel>thought\nHm.<channel|>Yes.<channel|>", ("Hm.", "Yes.", [])),
        (GEMMA, "Yes.<|channel>thought\n<channel|>", (None, "Yes.", [])),
        (GRANITE, "<think>Hm.</think><response>Yes.</response>", ("Hm.", "Yes.", [])),
        (GRANITE, "<think>Hm.</think>Say </response>.", ("Hm.", "Say </response>.", [])),
        (GRANITE, "<response>Yes.</response>", (None, "<response>Yes.</response>", [])),
        (GRANITE, f"<|tool_call|>[{CALL}, {CALL}]", (None, "", 2 * ROME)),
        (GRANITE, f"<tool_call>[{CALL}]", (None, "", ROME)),
        (NO_TOOLS, f"<tool_call>\n{CALL}\n</tool_call>\n", (None, "", ROME)),
    ],
)
def test_what_models_write(name, text, expected, longest):
    assert parts(reply(name, text, longest)) == expected


def test_reasoning_is_set_apart_without_tools_and_as_it_streams():
    with writing(model_of(OSS).tokenizer, f"{ANALYSIS}<|channel|>final<|message|>Yes."):
        pairs = list(model_of(OSS).chat(ASKED, stream=True).with_reasoning())
    assert list(map("".join, zip(*pairs, strict=True))) == ["Hm.", "Yes."]
    off = reply(QWEN35, "Yes.", tools=None, variables={"enable_thinking": False})
    assert parts(off) == (None, "Yes.", [])
    raw = reply(QWEN3, "<think>Hm.</think>Yes.", tools=None, stop="</think>")
    assert parts(raw) == (None, "<think>Hm.", [])


BOUNDED = tool(
    "plan",
    {
        "word": {"type": "string", "minLength": 1, "maxLength": 4},
        "code": {"type": "string", "pattern": "^[A-Z]{2}/\\d$"},
        "unit": {"anyOf": [{"enum": ["C", "CF", "7"]}, {"type": "null"}]},
        "note": {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "boolean"}]},
        "count": {"type": "integer", "minimum": -3, "maximum": 120},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/Stop"}, "minItems": 1, "maxItems": 2},
    },
    "code",
    "stops",
    strict=True,
)
BOUNDED["function"]["parameters"]["$defs"] = {
    "Stop": {
        "type": "object",
        "properties": {"at": {"type": "string", "maxLength": 3}, "ok": {"type": "boolean"}},
        "required": ["ok"],
    }
}


@pytest.mark.parametrize("name", [*COVERED, GRANITE, NO_TOOLS, "deepseek-ai-DeepSeek-V3.2"])
def test_whatever_a_random_model_draws_a_required_call_fits_its_schema(name):
    model, tools = model_of(name), [BOUNDED, tool("now", {})]
    thought = model._format.thought
    ends = model.tokenizer.encode(model._format.spelled(thought.end), False) if thought else []
    options = {"temperature": 3, "max_tokens": 600, "logit_bias": dict.fromkeys(ends[:1], 9)}
    if name == OSS:  # whose reasoning ends with several tokens, which nothing would draw
        options["logit_bias"] = dict.fromkeys(model.tokenizer.encode("<|channel|>", False), -1e6)
    for seed in range(8):
        choice = "required" if seed % 2 else "plan"
        result = model.chat(
            ASKED, tools=tools, tool_choice=choice, parallel_tool_calls=False, seed=seed, **options
        )
        (call,) = result.tool_calls
        assert (result.text, result.finish_reason) == ("", "tool_calls")
        schema = tools[call.name == "now"]["function"]["parameters"]
        jsonschema.validate(call.arguments, schema | {"additionalProperties": False})
        assert seed % 2 or call.name == "plan"


@pytest.mark.parametrize("name", [CODER, GEMMA, QWEN])
def test_any_text_survives_as_an_argument(name):
    pieces = ["\n", "</", "parameter", '"', "\\", "<|", "}", ",", "é", "1", "null", " ", "😀"]
    tools = [tool("get", {"city": {"type": "string"}}, "city")]
    for seed in range(15):
        city = "".join(random.Random(seed).choices(pieces, k=seed))
        message = {"role": "assistant", "content": ""}
        message["tool_calls"] = [{"function": {"name": "get", "arguments": {"city": city}}}]
        whole = model_of(name).tokenizer.render_chat([*ASKED, message], False)
        text = whole[whole.rindex("<|tool_call>" if name == GEMMA else "<tool_call>") :]
        assert reply(name, text, seed % 2, tools=tools).tool_calls[0].arguments == {"city": city}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "123", "123"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "123", "123"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": "string"}, "None", "None"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["integer", "null"]}, "None", None),
        ({"anyOf": [{"type": "string", "maxLength": 2}, {"type": "null"}]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "integer", "maximum": 2}]}, "7", "7"),
        ({"type": "number"}, "1e999", sys.float_info.max),
        ({"type": "object", "properties": {}}, '{"a": 1}', {"a": 1}),
        ({"type": "string", "pattern": "(?!a)"}, "a", "a"),  # these cannot be enforced
        ({"type": "any"}, "[]", []),
        ({"$ref": "#/$defs/X"}, "1", 1),
        ({"allOf": {"x": 1}}, "1", 1),
        ({"type": ["string", "integer"]}, "123", 123),
        ({}, '{"a": [1]}', {"a": [1]}),
        ({}, "NaN", "NaN"),
    ],
)
def test_a_bare_value_has_the_type_that_its_schema_allows(schema, text, value):
    call = "<tool_call>\n" + TAGGED.replace("city", "x").replace("Rome", text)
    assert parts(reply(CODER, call, tools=[tool("get", {"x": schema})]))[2] == [
        ("get", {"x": value})
    ]


def test_a_call_that_has_started_is_held_to_its_tool():
    for call in ('{"name": "other"', '{"name": "get", "arguments": {"days": "3"'):
        with pytest.raises(AssertionError, match="does not allow"):
            reply(QWEN, f"<tool_call>\n{call}")
    with pytest.raises(AssertionError, match="does not allow b'<tool_call>"):
        reply(QWEN, f"<tool_call>\n{CALL}\n</tool_call>\n" * 2, parallel_tool_calls=False)
    cut = reply(QWEN, f"<tool_call>\n{CALL}\n</tool_call>", max_tokens=12)
    assert (cut.tool_calls, cut.text, cut.finish_reason) == ([], "", "length")
    text = f"<tool_call>\n{CALL}\n</tool_call>"
    assert parts(reply(QWEN, text, tool_choice="none")) == (None, text, [])


@pytest.mark.parametrize(
    ("name", "before"),
    [
        (QWEN35, "Hm.\n</think>\n\n"),
        (QWEN3, "<think>Hm.</think>\n\n"),
        (QWEN3, ""),
        (OSS, ANALYSIS),
    ],
)
def test_a_constraint_holds_after_the_reasoning(name, before):
    before += "<|channel|>final<|message|>" * (name == OSS)
    result = reply(name, f"{before} no", tools=None, choice=["yes", " no"])
    assert (result.reasoning, result.text) == ("Hm." if before else None, " no")
    for wrong in (f"{before}maybe", before[:-4]):
        with pytest.raises(AssertionError, match="does not allow"):
            reply(name, wrong, tools=None, choice=["yes", " no"])


def test_with_tools_and_a_schema_the_reply_is_a_call_or_fits():
    options = {"json_schema": {"type": "string"}}
    assert parts(reply(QWEN, f"<tool_call>\n{CALL}\n</tool_call>", **options)) == (None, "", ROME)
    assert parts(reply(QWEN, '"<tool_call>"', **options)) == (None, '"<tool_call>"', [])


@pytest.mark.parametrize("name", [*COVERED, GRANITE, NO_TOOLS])
def test_a_history_in_openais_form_shows_the_model_every_call_and_result(name, steps):
    calls = [
        {"id": f"call_{i}", "type": "function", "function": {"name": "get", "arguments": given}}
        for i, given in enumerate(['{"city": "Rome"}', '{"city": "Oslo"}'])
    ]
    dumped = dict.fromkeys(["content", "refusal", "audio", "function_call", "annotations"])
    history = [
        *ASKED,
        dumped | {"role": "assistant", "content": "Which?", "tool_calls": None},
        {"role": "user", "content": "Both."},
        dumped | {"role": "assistant", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": f"call_{i}", "content": x} for i, x in enumerate("ψω")),
    ]
    with ggufsmith.load(file_with(name), threads=1) as model:
        model.chat(history, tools=TOOLS, max_tokens=1)
        ids = [id for batch in steps for id in batch.tokens]
        prompt = model.tokenizer.decode(ids)
    assert "get_all" in prompt and '\\"city' not in prompt
    assert prompt.index("Rome") < prompt.index("ψ") and prompt.index("Oslo") < prompt.index("ω")
    if name == GRANITE:
        assert ids.count(model.tokenizer.encode("<|tool_call|>", False)[0]) == 2


def test_the_last_message_is_continued(steps):
    begun = [*ASKED, {"role": "assistant", "content": "It is "}]
    result = reply(QWEN, " so.", messages=begun, tools=None, continue_final_message=True)
    prompt = model_of(QWEN).tokenizer.render_chat(ASKED) + "It is "
    assert (result.text, result.prompt_tokens) == (
        " so.",
        len(model_of(QWEN).tokenizer.encode(prompt)),
    )


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        (QWEN, {"tools": TOOLS[0]}, "tools cannot be"),
        (QWEN, {"tools": [{"type": "web_search"}]}, r"tools\[0\] is no function"),
        (QWEN, {"tools": [tool("a b", {})]}, "cannot be named 'a b'"),
        (QWEN, {"tools": 2 * TOOLS}, "two that are named get"),
        (QWEN, {"tools": TOOLS, "tool_choice": "put"}, "tool_choice cannot be 'put'"),
        (QWEN, {"tool_choice": "required"}, "give tools too"),
        (
            QWEN,
            {"tools": [tool("f", {"x": TAGS | {"uniqueItems": True}}, strict=True)]},
            "of f .*uniqueItems",
        ),
        (
            CODER,
            {"tools": [tool("f", {"x": {"type": "string", "format": "date"}}, strict=True)]},
            "of f .*format",
        ),
        (
            GEMMA,
            {"tools": [tool("f", {"x": {"$ref": "#/$defs/X"}}, strict=True)]},
            "of f .*leads nowhere",
        ),
    ],
)
def test_what_cannot_be_offered_is_named(name, options, message):
    with pytest.raises(ggufsmith.Error, match=message):
        model_of(name).chat(ASKED, max_tokens=1, **options)

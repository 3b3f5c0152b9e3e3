"""Tool calls and reasoning, through the `openai` client and an agent library."""

import asyncio
import json
from importlib.util import find_spec

import openai
import pydantic
import pytest

from ggufsmith.text.tokenizer import ChatPrompt
from support import peers
from support.scripts import file_with, writing
from support.serving import serving

QWEN3, LLAMA = "Qwen-Qwen3-0.6B", "meta-llama-Llama-3.1-8B-Instruct"
CALL = '{"name": "weather", "arguments": {"city": "Köln"}}'
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
XML = (
    "<tool_call>\n<function=weather>\n<parameter=city>\nKöln\n</parameter>\n</function>\n"
    "</tool_call>"
)
MISTRAL = '[TOOL_CALLS]weather[ARGS]{"city": "Köln"}'
# What each template's model writes for a call, and before an answer.
WRITTEN = {
    "Qwen-Qwen2.5-7B-Instruct": (TAGGED, ""),
    QWEN3: (f"<think>\nHm.\n</think>\n\n{TAGGED}", ""),
    "Qwen3-Coder": (XML, ""),
    "Qwen3.5-4B": (f"Hm.\n</think>\n\n{XML}", "So.\n</think>\n\n"),
    LLAMA: (CALL.replace("arguments", "parameters"), ""),
    "mistralai-Mistral-Nemo-Instruct-2407": (f'[TOOL_CALLS][{CALL[:-1]}, "id": "abcdefghi"}}]', ""),
    "Mistral-Small-3.2-24B-Instruct-2506": (MISTRAL.replace("[A", "[CALL_ID]abcdefghi[A"), ""),
    "mistralai-Ministral-3-14B-Reasoning-2512": (f"[THINK]Hm.[/THINK]{MISTRAL}", ""),
    "ibm-granite-granite-4.0": (TAGGED, ""),
    "ibm-granite-granite-3.3-2B-Instruct": (f"<|tool_call|>[{CALL}]", ""),
    "openai-gpt-oss-120b": (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary "
        'to=functions.weather <|constrain|>json<|message|>{"city": "Köln"}',
        "<|channel|>final<|message|>",
    ),
    "google-gemma-4-31B-it": ('<|tool_call>call:weather{city:<|"|>Köln<|"|>}<tool_call|>', ""),
}
ASKED = [{"role": "user", "content": "Is it warm?"}]


class Place(pydantic.BaseModel):
    city: str


REQUEST = {
    "model": "tiny",
    "tools": [openai.pydantic_function_tool(Place, name="weather", description="Looks it up.")],
    "max_tokens": 300,
}


@pytest.fixture(scope="module")
def qwen():
    with serving(file_with(QWEN3)) as client:
        yield client


def streamed(client, **request):
    with client.chat.completions.stream(**REQUEST | request) as stream:
        return stream.get_final_completion().choices


def whole(client, **request):
    return client.chat.completions.create(**REQUEST | request).choices


def parts(choice):
    message = choice.message
    calls = [json.loads(call.function.arguments)["city"] for call in message.tool_calls or ()]
    return getattr(message, "reasoning_content", None), message.content, calls, choice.finish_reason


@pytest.fixture
def prompts(monkeypatch):
    texts, ids = [], ChatPrompt.ids
    monkeypatch.setattr(ChatPrompt, "ids", lambda p, t: texts.append(p.text) or ids(p, t))
    return texts


@pytest.mark.parametrize("name", WRITTEN)
def test_a_streamed_call_and_its_follow_up(name, prompts):
    call, heading = WRITTEN[name]
    with (
        serving(file_with(name)) as client,
        writing(client.served.tokenizer, call, heading + "Yes."),
    ):
        (choice,) = streamed(client, messages=ASKED)
        assert parts(choice) == ("Hm." if "Hm." in call else None, None, ["Köln"], "tool_calls")
        (made,) = choice.message.tool_calls
        assert (made.type, made.function.parsed_arguments) == ("function", Place(city="Köln"))
        result = {"role": "tool", "tool_call_id": made.id, "content": "31 degrees"}
        (choice,) = streamed(client, messages=[*ASKED, choice.message.model_dump(), result])
    assert parts(choice)[1:] == ("Yes.", [], "stop")
    assert "31 degrees" in prompts[-1].partition("Köln")[2]


@pytest.mark.parametrize("ask", [whole, streamed])
def test_each_of_several_choices_has_its_own_parts(qwen, ask):
    texts = [f"I'll look.\n{TAGGED}\n{TAGGED.replace('Köln', 'Rome')}", WRITTEN[QWEN3][0], ""]
    with writing(qwen.served.tokenizer, *texts):
        choices = ask(qwen, messages=ASKED, n=3)
    assert sorted(map(parts, choices), key=str) == [
        ("Hm.", None, ["Köln"], "tool_calls"),
        (None, "I'll look.", ["Köln", "Rome"], "tool_calls"),
        (None, "", [], "stop"),
    ]
    assert len({call.id for choice in choices for call in choice.message.tool_calls or ()}) == 3


def test_only_the_first_delta_of_a_call_names_it(qwen):
    with writing(qwen.served.tokenizer, TAGGED):
        chunks = list(qwen.chat.completions.create(**REQUEST, messages=ASKED, stream=True))
    first, *rest = (c.to_dict() for x in chunks for c in x.choices[0].delta.tool_calls or ())
    assert first.keys() == {"index", "id", "type", "function"} and len(rest) > 3
    assert all(x.keys() == {"index", "function"} and len(x["function"]) == 1 for x in rest)


def test_a_call_that_is_cut_short_is_left_out(qwen):
    count = len(qwen.served.tokenizer.encode(TAGGED.partition("Köln")[0]))
    with writing(qwen.served.tokenizer, TAGGED):
        assert parts(*whole(qwen, messages=ASKED, max_tokens=count)) == (None, "", [], "length")


def test_the_choice_of_tools_binds_the_model(qwen, prompts):
    named = {"type": "function", "function": {"name": "weather"}}
    for choice in "required", named:
        request = {"tools": [{"type": "function", "function": {"name": "weather"}}], "seed": 1}
        (made,) = whole(
            qwen, messages=ASKED, tool_choice=choice, reasoning_effort="none", **request
        )
        assert made.message.tool_calls[0].function.name == "weather"
    with writing(qwen.served.tokenizer, f"{TAGGED}\n{TAGGED}", "No."):
        with pytest.raises(openai.InternalServerError, match="Assertion"):  # the script's own
            whole(qwen, messages=ASKED, parallel_tool_calls=False)
        assert parts(*whole(qwen, messages=ASKED, tool_choice="none"))[1] == "No."
    assert "weather" in prompts[-2] and "weather" not in prompts[-1]


def test_a_strict_tool_that_cannot_be_enforced_is_refused(qwen):
    schema = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    tool = {"type": "function", "function": {"name": "get", "parameters": schema, "strict": True}}
    with pytest.raises(openai.BadRequestError, match=r"parameters of get.*uniqueItems"):
        whole(qwen, messages=ASKED, tools=[tool])


def test_a_reply_without_calls_can_be_sent_back():
    """Llama's template takes any message with the key `tool_calls` for a call."""
    with serving(file_with(LLAMA)) as client, writing(client.served.tokenizer, "Hi.", "Bye."):
        (choice,) = client.chat.completions.parse(model="tiny", messages=ASKED).choices
        history = [*ASKED, choice.message.model_dump(), *ASKED, {"role": "assistant"}, *ASKED]
        assert whole(client, messages=history, tools=[])[0].message.content == "Bye."


def test_reasoning_is_turned_off_hidden_or_refused_a_budget(qwen, prompts):
    with writing(qwen.served.tokenizer, "Yes.", "<think>\nHm.\n</think>\n\nYes."):
        whole(qwen, messages=ASKED, reasoning_effort="none")
        assert prompts[-1].endswith("</think>\n\n")
        (choice,) = whole(qwen, messages=ASKED, extra_body={"include_reasoning": False})
        assert parts(choice) == (None, "Yes.", [], "stop")
    with pytest.raises(openai.BadRequestError, match="thinking_token_budget is not supported"):
        whole(qwen, messages=ASKED, extra_body={"thinking_token_budget": 5})


@pytest.mark.parametrize("streams", [False, True])
def test_an_agent_library_completes_a_loop(qwen, streams, monkeypatch):
    monkeypatch.setenv("PYDANTIC_AI_NO_BANNER", "1")
    if not find_spec("pydantic_ai"):
        peers.missing("needs pydantic-ai, which shuts out the lowest pydantic")
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    asked = []

    def weather(city: str) -> str:
        """Look up the weather."""
        asked.append(city)
        return "31 degrees"

    async def run():
        async with openai.AsyncOpenAI(base_url=qwen.base_url, api_key="secret") as client:
            model = OpenAIChatModel("tiny", provider=OpenAIProvider(openai_client=client))
            agent = Agent(model, tools=[weather])
            if not streams:
                return (await agent.run("Is it warm?")).output
            async with agent.run_stream("Is it warm?") as result:
                return await result.get_output()

    with writing(qwen.served.tokenizer, WRITTEN[QWEN3][0], "Yes."):
        assert (asyncio.run(run()), asked) == ("Yes.", ["Köln"])

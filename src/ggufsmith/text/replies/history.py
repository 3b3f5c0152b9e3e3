"""A chat as clients send it, put as the model's template needs it."""

import hashlib
import json
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from ggufsmith.errors import Error
from ggufsmith.text.replies.forms import ID, SLOT_PATTERNS, JsonArguments, ReplyFormat
from ggufsmith.text.tokenizer import ChatPrompt, Messages, Tokenizer, Variables

Message = dict[str, Any]

_INSTRUCTION = """You can call these tools:
<tools>
{tools}
</tools>

To call one, write its name and arguments as JSON:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


def prompt_of(
    tokenizer: Tokenizer,
    format: ReplyFormat,
    messages: Messages,
    tools: list[Any],
    variables: Variables | None,
    continues: bool,
) -> ChatPrompt:
    """With `continues`, the prompt ends inside the last message, and opens no other."""
    dumped = messages
    if isinstance(messages, Sequence) and not isinstance(messages, str):
        dumped = [m.model_dump() if hasattr(m, "model_dump") else m for m in messages]
    plain, extra = tokenizer._plain(dumped, variables)
    # Templates ask whether a key is there, so one that says nothing must not be.
    chat = [{k: x for k, x in message.items() if x not in (None, [])} for message in plain]
    chat = [{"content": ""} | message for message in chat]
    is_left_to_template = format.knows_calls and not (format.writes_calls or tools)
    if not is_left_to_template:
        chat = _with_names([_tidied(message, format) for message in chat])
        if format.calls[0].between is None:
            chat = list(_one_call_at_a_time(chat))
    # A message's own text cannot hold a control token, so these stand in until it is rendered.
    opening, ending = secrets.token_hex(16), secrets.token_hex(16)
    has_calls = any("tool_calls" in message for message in chat)
    if has_calls and not (format.writes_calls or is_left_to_template):
        chat = [_calls_as_text(message, format, opening) for message in chat]
        chat = chat if format.lists_tools else list(_results_as_questions(chat))
    if continues:
        chat[-1] = chat[-1] | {"content": f"{chat[-1]['content']}{ending}"}

    def rendered(chat: list[Message], **more: Any) -> ChatPrompt:
        text, mark = ChatPrompt.of(tokenizer, chat, not continues, extra | more)
        if continues and ending not in text:
            cause = "its chat template drops the last message, so that cannot be continued"
            raise Error(cause, "leave continue_final_message out", file=tokenizer._table.source)
        text = text.partition(ending)[0]
        return ChatPrompt(text.replace(opening, format.spelled(format.calls[0].start)), mark)

    if not tools:
        return rendered(chat)
    return rendered(chat, tools=tools) if format.lists_tools else rendered(_told(chat, tools))


def _tidied(message: Message, format: ReplyFormat) -> Message:
    kept = dict(message)
    if "tool_calls" in kept:
        if not isinstance(kept["tool_calls"], list):
            raise Error("a message's tool_calls is no list", "send them back as they came")
        kept["tool_calls"] = [_call(call, format) for call in kept["tool_calls"]]
    if "tool_call_id" in kept:
        kept["tool_call_id"] = _id(kept["tool_call_id"], format)
    reasoning = kept.get("reasoning_content") or kept.get("reasoning")
    # gpt-oss's template takes a comment before a call for its reasoning, and refuses both.
    if reasoning and not (kept["content"] and "tool_calls" in kept and format.answer_starts):
        kept.setdefault(format.reasoning_key, reasoning)
    return kept


def _call(call: Any, format: ReplyFormat) -> Message:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise Error("a message has a tool call without a name", "send it back as it came")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):  # one that was cut short goes as it is
            arguments = json.loads(arguments)
    if format.takes_json_text and not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    own = {"id": _id(call["id"], format)} if call.get("id") else {}
    return own | {
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _id(id: Any, format: ReplyFormat) -> str:
    """A template that shows ids has the model's own kind, which another server's are not."""
    form = format.calls[0]
    if ID not in form.start + "".join(map(str, vars(form.arguments).values())):
        return str(id)
    is_own = re.fullmatch(SLOT_PATTERNS[ID], str(id))
    return str(id) if is_own else hashlib.sha256(ascii(id).encode()).hexdigest()[:9]


def _with_names(chat: list[Message]) -> list[Message]:
    """Some templates name the tool that a result is from, and OpenAI's form has only the id."""
    names: dict[str, str] = {}
    for message in chat:
        for call in message.get("tool_calls", ()):
            names[call.get("id", "")] = call["function"]["name"]
        if message.get("tool_call_id") in names:
            message.setdefault("name", names[message["tool_call_id"]])
    return chat


def _one_call_at_a_time(chat: list[Message]) -> Iterator[Message]:
    """Each of a message's calls comes with the next result, and not all before the first."""
    for calls, message, *results in _exchanges(chat):
        answers = {str(result.get("tool_call_id")): result for result in results}
        if len(calls) < 2 or not len(calls) == len(answers) == len(results):
            yield from (message, *results)
            continue
        by_id = [answers.get(call.get("id", ""), {}) for call in calls]
        for call, result in zip(calls, by_id if all(by_id) else results, strict=True):
            yield from (message | {"tool_calls": [call]}, result)
            message = {"role": "assistant", "content": ""}


def _exchanges(chat: list[Message]) -> list[list[Any]]:
    """A message's calls, the message, and the results that follow it."""
    found: list[list[Any]] = []
    for message in chat:
        if found and message["role"] == "tool":
            found[-1].append(message)
        else:
            found.append([message.get("tool_calls", []), message])
    return found


def _calls_as_text(message: Message, format: ReplyFormat, opening: str) -> Message:
    if "tool_calls" not in message:
        return message
    form, functions = format.calls[0], [call["function"] for call in message["tool_calls"]]
    assert isinstance(form.arguments, JsonArguments)
    before, after = map(format.spelled, (form.arguments.before, form.arguments.after))
    calls = (
        f["name"] + before + json.dumps(f["arguments"], ensure_ascii=False) + after
        for f in functions
    )
    written = opening + format.spelled(form.between or "").join(calls) + form.end
    content = "\n".join(filter(None, [str(message["content"]), written]))
    return {key: x for key, x in message.items() if key != "tool_calls"} | {"content": content}


def _results_as_questions(chat: list[Message]) -> Iterator[Message]:
    """With whatever the user says next, since many templates need the two roles to take turns."""
    for is_asked, run in groupby(chat, lambda message: message["role"] in ("tool", "user")):
        messages = list(run)
        if not is_asked or all(message["role"] == "user" for message in messages):
            yield from messages
            continue
        forms = {"tool": "<tool_response>\n{}\n</tool_response>", "user": "{}"}
        texts = (forms[message["role"]].format(message["content"]) for message in messages)
        yield {"role": "user", "content": "\n".join(texts)}


def _told(chat: list[Message], tools: list[Any]) -> list[Message]:
    """In the first message, since not every template takes a system message."""
    try:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    except (TypeError, ValueError, RecursionError) as error:
        raise Error(f"tools may hold only what JSON can ({error})") from error
    first, *rest = chat
    texts = [_INSTRUCTION.format(tools=listed), str(first["content"])]
    content = "\n\n".join(texts[::-1] if first["role"] == "system" else texts)
    return [first | {"content": content}, *rest]

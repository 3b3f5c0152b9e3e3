"""The tools that a chat offers, checked, and the calls that come back."""

import json
import re
import secrets
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ggufsmith.errors import Error

Schema = Mapping[str, Any]
ToolChoice = str | Mapping[str, Any]

MOST_TOOLS = 512
_NAME = re.compile(r"[\w.:/-]{1,128}")
_EXAMPLE = '{"type": "function", "function": {"name": ..., "parameters": SCHEMA}}'


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


class Tool(NamedTuple):
    name: str
    parameters: Schema
    strict: bool  # all of the schema is enforced, or else refused


class Offer(NamedTuple):
    """What a reply may call."""

    tools: tuple[Tool, ...] = ()
    required: bool = False
    parallel: bool = True


def offered(tools: Any, choice: ToolChoice | None, parallel: bool) -> tuple[list[Any], Offer]:
    """The tools for the prompt, each with all that templates expect; and those for the reply."""
    if tools is not None and (isinstance(tools, str | bytes) or not isinstance(tools, Sequence)):
        raise Error(f"tools cannot be {tools!r:.40}", f"give a list of {_EXAMPLE}")
    if (count := len(tools or ())) > MOST_TOOLS:
        raise Error(f"{count:,} tools are over the limit of {MOST_TOOLS}", "offer fewer")
    listed = [_completed(index, tool) for index, tool in enumerate(tools or ())]
    functions = [tool["function"] for tool in listed]
    own = tuple(Tool(f["name"], f["parameters"], f.get("strict") is True) for f in functions)
    names = [tool.name for tool in own]
    if twice := [name for index, name in enumerate(names) if name in names[:index]]:
        raise Error(f"tools has two that are named {twice[0]}", "rename one")
    if choice == "none" or (not own and choice in (None, "auto")):
        return [], Offer()
    if own and choice in (None, "auto", "required"):
        return listed, Offer(own, choice == "required", parallel)
    function = choice.get("function") if isinstance(choice, Mapping) else {"name": choice}
    if (name := function.get("name") if isinstance(function, Mapping) else None) not in names:
        known = "auto, none, required or a tool's name" if own else "tools too"
        raise Error(f"tool_choice cannot be {name or choice!r:.60}", f"give {known}")
    return listed, Offer((own[names.index(name)],), True, False)


def new_call_id() -> str:
    """Mistral's templates take no other kind."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


def as_openai(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function}


def _completed(index: int, tool: Any) -> dict[str, Any]:
    is_function = isinstance(tool, Mapping) and tool.get("type", "function") == "function"
    function = tool.get("function") if is_function else None
    if not isinstance(function, Mapping):
        raise Error(f"tools[{index}] is no function", f"give {_EXAMPLE}")
    if not (isinstance(name := function.get("name"), str) and _NAME.fullmatch(name)):
        way_out = "give it up to 128 letters, digits and _ - . : /"
        raise Error(f"tools[{index}] cannot be named {name!r:.40}", way_out)
    parameters = function.get("parameters") or {}
    if not (isinstance(parameters, Mapping) and parameters.get("type", "object") == "object"):
        raise Error(f"the parameters of {name} are not the schema of an object", "make them one")
    function = {key: value for key, value in function.items() if value is not None}
    function.setdefault("description", "")
    function["parameters"] = dict(parameters) or {"type": "object", "properties": {}}
    return {"type": "function", "function": function}

"""Learns a model's reply format from its chat template. A short table has what none shows."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from ggufsmith.text.replies.call_learning import CallLearner
from ggufsmith.text.replies.forms import CallForm, JsonArguments, ReplyFormat, Thought
from ggufsmith.text.replies.probes import (
    ANSWER,
    THOUGHT,
    Prober,
    around,
    assistant,
    atoms,
    common_start,
    is_marker,
)
from ggufsmith.text.tokenizer import Tokenizer

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# For a template that drops all reasoning, or takes it in another way.
_KNOWN_THOUGHTS = (
    Thought("<think>", "</think>", "\n\n"),
    Thought("[THINK]", "[/THINK]", ""),
    Thought("<|channel>thought", "<channel|>", ""),
    Thought("<|START_THINKING|>", "<|END_THINKING|>", ""),
)
_BARE_CALL = "<function="  # Qwen3-Coder sometimes leaves out the tag before it
_ARGUMENTS = '", "arguments": '
# For a template that knows nothing of tools: the form that the most models are trained on.
GENERAL_FORM = CallForm(
    '<tool_call>\n{"name": "',
    JsonArguments(_ARGUMENTS, "}\n</tool_call>"),
    '\n<tool_call>\n{"name": "',
)


class _Habit(NamedTuple):
    """What a model writes, though its template never does."""

    sign: str  # in the template
    calls: tuple[CallForm, ...]
    answer_starts: tuple[str, ...] = ()
    answer_tags: tuple[str, ...] = ()
    thought_recurs: bool = False


_HABITS = (
    _Habit(  # Granite 3, which only describes its calls. The small ones misspell the token.
        "<|tool_call|> followed by a JSON list",
        tuple(
            CallForm(tag + '[{"name": "', JsonArguments(_ARGUMENTS, "}"), ', {"name": "', "]")
            for tag in ("<|tool_call|>", "<tool_call>")
        ),
        answer_tags=("<response>", "</response>"),
    ),
    _Habit("<|channel>thought", (), thought_recurs=True),  # Gemma 4
    _Habit(  # Llama 3
        '{"name": function name, "parameters"',
        (
            CallForm(
                '{"type": "function", "name": "', JsonArguments('", "parameters": ', "}"), None
            ),
        ),
    ),
    _Habit(  # gpt-oss, which names the tool after the channel, and may comment before a call
        "<|channel|>commentary",
        tuple(
            CallForm(
                f"<|channel|>{channel} to=functions.",
                JsonArguments(" <|constrain|>json<|message|>", ""),
                None,
            )
            for channel in ("commentary", "analysis")
        ),
        ("<|channel|>commentary<|message|>", "<|channel|>final <|constrain|>json<|message|>"),
    ),
)


def learn_format(tokenizer: Tokenizer) -> ReplyFormat:
    prober, template = Prober(tokenizer), tokenizer._table.chat_template
    prompt = prober.after_question(opens=True) or ""
    earlier = prober.after_question(assistant(ANSWER), {"role": "user", "content": "Go on."})
    heading = common_start(prompt, earlier or prompt)  # which opens the assistant's turn
    key, thought, answer_start = _reasoning(prober, heading)
    thought = thought or _known_thought(prober, template)

    learner = CallLearner(prober, heading, thought, key)
    own = learner.form() if prober.lists_tools else None
    habits = [habit for habit in _HABITS if habit.sign in template]
    calls = [own] if own else []
    if own and own.start.endswith(_BARE_CALL):
        calls += [] if own.start == _BARE_CALL else [replace(own, start=_BARE_CALL)]
    calls += [_marked(prober, form) for habit in habits for form in habit.calls]
    starts = [prober.marked(start) for habit in habits for start in habit.answer_starts]
    for habit in habits:
        tags = tuple(map(prober.marked, habit.answer_tags))
        thought = thought and replace(thought, answer_tags=tags, recurs=habit.thought_recurs)
    return ReplyFormat(
        marks=prober.marks,
        thought=thought,
        answer_starts=(answer_start, *starts) if answer_start else (),
        lists_tools=prober.lists_tools and bool(calls),
        calls=tuple(calls or [_marked(prober, GENERAL_FORM)]),
        writes_calls=own is not None,
        reasoning_key=key,
        knows_calls="tool_calls" in template,
        takes_json_text=learner.arguments_as is json.dumps,
        spellings=prober.spellings,
    )


def _reasoning(prober: Prober, heading: str) -> tuple[str, Thought | None, str]:
    """The key of a message's reasoning, what surrounds that, and the heading of an answer."""
    for key in _REASONING_KEYS:
        with suppress(ValueError):
            both = prober.after_question(assistant(ANSWER, **{key: THOUGHT}))
            start, middle, _ = around(both, THOUGHT, ANSWER)
            plain, _ = around(prober.after_question(assistant(ANSWER)) or ANSWER, ANSWER)
            own, plain = (text.removeprefix(common_start(text, heading)) for text in (start, plain))
            end = middle.removesuffix(plain.strip())
            if not end.strip() or end == middle:
                end, plain = middle, ""
            # If every turn opens with it, it is part of the heading.
            start = own.strip() or "".join(filter(is_marker, atoms(start.strip())[-1:]))
            if start and end.strip():
                return key, Thought(start, end.strip(), end[len(end.rstrip()) :]), plain.strip()
    return _REASONING_KEYS[0], None, ""


def _known_thought(prober: Prober, template: str) -> Thought | None:
    tokens = prober.tokenizer._table.tokens
    for known in _KNOWN_THOUGHTS:
        if known.end in template or known.end in tokens:
            return Thought(prober.marked(known.start), prober.marked(known.end), known.gap)
    return None


def _marked(prober: Prober, form: CallForm) -> CallForm:
    assert isinstance(form.arguments, JsonArguments)
    arguments = JsonArguments(*map(prober.marked, (form.arguments.before, form.arguments.after)))
    between = form.between and prober.marked(form.between)
    return replace(form, start=prober.marked(form.start), arguments=arguments, between=between)

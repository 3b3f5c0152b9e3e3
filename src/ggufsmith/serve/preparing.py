"""From a request to generate to its tasks. This tokenizes and compiles, outside the event loop."""

from collections.abc import Sequence

from ggufsmith.runtime.generation import Generation
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.prompts import ContextExceeded, Prompt
from ggufsmith.serve import unsupported
from ggufsmith.serve.answer import Completions
from ggufsmith.serve.bodies import Body, each_prompt
from ggufsmith.serve.choices import Echo, TextChoice, echoes
from ggufsmith.serve.messages import ChatChoice
from ggufsmith.serve.requests import ChatBody, CompletionBody
from ggufsmith.text.tokenizer import printed_tail


def text_completions(model: Model, name: str, body: CompletionBody) -> Completions:
    tokenizer, prompts, n = model.tokenizer, each_prompt(body.prompt), body.n or 1
    given = [_bare(model, x) for x in prompts] if body.add_special_tokens is False else prompts
    tasks = model._generations(given, body.options(), n)
    _check_room(model, body, tasks)
    choices: list[TextChoice] = []
    for prompt, lead in zip(prompts, tasks[::n], strict=True):
        tail = printed_tail(tokenizer, lead.prompt)
        starts: Sequence[Echo | None] = [None] * n
        if body.echo:
            text = prompt if isinstance(prompt, str) else tokenizer.decode(prompt)
            starts = echoes(text, lead, tokenizer, n)
        for index, echo in enumerate(starts, len(choices)):
            choices.append(TextChoice(index, tasks[index], tokenizer, tail, echo))
    return Completions(name, body, choices)


def chat_completions(model: Model, name: str, body: ChatBody) -> Completions:
    tasks = model._replies(body.chat(), body.options(), body.n)
    if model._format.thought:
        unsupported.refuse(unsupported.WITH_REASONING, body.extras)
    _check_room(model, body, tasks)
    choices = [ChatChoice(i, task, model.tokenizer, body) for i, task in enumerate(tasks)]
    return Completions(name, body, choices)


def _bare(model: Model, prompt: Prompt) -> Prompt:
    """Without the tokens that a tokenizer puts around a text."""
    if not isinstance(prompt, str):
        return prompt
    model._limits.refuse_far_too_long(prompt, model.tokenizer)
    return model.tokenizer.encode(prompt, add_special=False)


def _check_room(model: Model, body: Body, tasks: Sequence[Generation]) -> None:
    """An empty answer would mislead a client such as lm-eval, which drops the last token."""
    longest = max(len(task.prompt) for task in tasks)
    body.refuse_to_truncate(longest)
    if longest == model.context and tasks[0].params.max_tokens != 0:
        raise ContextExceeded(f"the prompt fills the context of {model.context:,}", "shorten it")

"""An Ollama Modelfile: the file, its stop strings, and its chat template in Go's syntax.

Ollama guesses at a Jinja template that it does not know. So the template is probed with sample
chats for the text between messages, and written out only if that text explains a longer chat too.
Where it is that of a family with reasoning, the Modelfile names Ollama's own code for the family.
"""

from contextlib import suppress
from typing import NamedTuple

from ggufsmith.container import Weights, scalar
from ggufsmith.errors import Error, printable, warn
from ggufsmith.text.tokenizer import Tokenizer, opening_bos

_SAMPLE = "Ggufsmith7sample"


class Joints(NamedTuple):
    """What a template writes around the messages."""

    opening: str  # of a chat that has no system message
    before_system: str
    after_system: str
    after_user: str  # up to where an earlier answer starts
    after_assistant: str  # up to where the next question starts
    ending: str  # after the last question


def _turns(start: str, end: str, assistant: str, reasoning: str) -> Joints:
    user, answer = f"{start}user\n", f"{end}\n{start}{assistant}\n"
    next_user = f"{end}\n{user}"
    return Joints(user, f"{start}system\n", next_user, answer, next_user, answer + reasoning)


_GEMMA4, _QWEN35 = ("<|turn>", "<turn|>", "model"), ("<|im_start|>", "<|im_end|>", "assistant")
# Ollama's renderer and parser, by architecture and by what the published templates write.
_BUILT_IN = {
    ("gemma4", _turns(*_GEMMA4, "")): ("gemma4-small", "gemma4"),
    ("gemma4", _turns(*_GEMMA4, "<|channel>thought\n<channel|>")): ("gemma4-large", "gemma4"),
    **{
        (architecture, _turns(*_QWEN35, reasoning)): ("qwen3.5", "qwen3.5")
        for architecture in ("qwen35", "qwen35moe")
        for reasoning in ("<think>\n", "<think>\n\n</think>\n\n")
    },
}


def modelfile(path: str, weights: Weights) -> str:
    """`path` is the model's, absolute or from the Modelfile's folder."""
    tokenizer = Tokenizer(weights)
    lines = ["FROM " + printable(path if path.startswith("/") else f"./{path}")]
    if not tokenizer.has_chat_template:
        lines.append("TEMPLATE {{ .Prompt }}")
    elif joints := find_joints(tokenizer):
        lines.append(f'TEMPLATE """{_go_template(joints)}"""')
        if names := _BUILT_IN.get((scalar(weights, "general.architecture", str) or "", joints)):
            lines += [f"RENDERER {names[0]}", f"PARSER {names[1]}"]
    else:
        warn(f"{weights.source}: its chat template has no simple form, so Ollama will pick its own")
    stops = [tokenizer.decode([id]) for id in sorted(tokenizer.stop_ids)]
    # A Modelfile has no escapes. Ollama stops at the end token by its id in any case.
    lines += [f'PARAMETER stop "{s}"' for s in stops if s and s.isprintable() and '"' not in s]
    return "\n".join(lines) + "\n"


def find_joints(tokenizer: Tokenizer) -> Joints | None:
    bos_id = opening_bos(tokenizer)
    bos = "" if bos_id is None else tokenizer.decode([bos_id])  # Ollama adds it too

    def between(*roles: str) -> list[str]:
        chat = [{"role": role, "content": _SAMPLE} for role in roles]
        return tokenizer.render_chat(chat).removeprefix(bos).split(_SAMPLE)

    turn = ("user", "assistant")
    with suppress(Error, ValueError):
        opening, after_user, after_assistant, ending = between(*turn, "user")
        later = [after_user, after_assistant] * 2 + [ending]
        if between(*turn, *turn, "user") != [opening, *later]:
            return None
        try:
            before_system, after_system, *rest = between("system", *turn, *turn, "user")
        except Error:  # it refuses a system message, which then starts the first question
            before_system, after_system, rest = opening, "\n\n", later
        if rest == later:
            return Joints(opening, before_system, after_system, after_user, after_assistant, ending)
    return None


def _go_template(joints: Joints) -> str:
    go = Joints(*map(_constant, joints))
    return "\n".join(
        [
            "{{- if .System }}" + go.before_system + "{{ .System }}" + go.after_system,
            "{{- else }}" + go.opening + "{{ end }}",
            "{{- range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}",
            '{{- if eq .Role "user" }}{{ .Content }}',
            "{{- if $last }}" + go.ending + "{{ else }}" + go.after_user + "{{ end }}",
            '{{- else if eq .Role "assistant" }}{{ .Content }}',
            "{{- if not $last }}" + go.after_assistant + "{{ end }}",
            "{{- end }}{{ end }}",
        ]
    )


def _constant(text: str) -> str:
    """A Go string constant, which cannot end the TEMPLATE, start an action or drive a terminal."""
    spelled = (c if c.isprintable() and c not in '"\\' else _escaped(c) for c in text)
    return '{{ "' + "".join(spelled) + '" }}' if text else ""


def _escaped(character: str) -> str:
    return r"\n" if character == "\n" else f"\\U{ord(character):08x}"

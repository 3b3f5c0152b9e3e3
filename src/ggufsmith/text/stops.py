"""Which tokens end an answer."""

import re
from collections.abc import Container, Mapping

from ggufsmith.errors import Error, warn
from ggufsmith.text.keys import TokenType
from ggufsmith.text.table import TokenTable
from ggufsmith.text.template import render_template

MARKER = re.compile(r"<[|｜]\S{1,60}?[|｜]>")  # how most templates spell theirs
_ANSWER = "Gladly"


def stop_ids_of(table: TokenTable) -> frozenset[int]:
    """The recorded ones; failing those, or where the template writes them, the well-known ones."""
    ids = set(table.end_ids)
    recorded = table.recorded_stop_ids
    if recorded is not None:
        ids.update(recorded.tolist())
    added = table.added_ids()
    for token, id in added.items():
        is_html = token == "</s>" and table.types[id] == TokenType.USER_DEFINED  # Gemma's
        if _ends_only_a_part(token, added):
            ids -= {id} if recorded is None else set()
        elif (
            token in table.well_known_stops
            and not is_html
            and (recorded is None or token in table.chat_template)
        ):
            ids.add(id)
    return frozenset(ids)


def _ends_only_a_part(token: str, added: Container[str]) -> bool:
    """Phi ends its answer with <|end|>. gpt-oss ends its reasoning with it, and goes on."""
    return token == "<|end|>" and "<|return|>" in added and "<|call|>" in added


def turn_end_id(
    template: str, named_tokens: Mapping[str, str], added: Mapping[str, int], source: str
) -> int | None:
    """The added token, if any, that the template writes straight after an answer."""
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _ANSWER}]
    try:
        text = render_template(template, chat, named_tokens, False, source)
    except Error as error:
        warn(f"{error}; any token that only the template uses to end a turn will not stop a chat")
        return None
    _, answer, rest = text.rpartition(_ANSWER)
    rest = rest.lstrip() if answer else ""
    following = [token for token in added if rest.startswith(token)]
    if following:
        token = max(following, key=len)
        return added["<|return|>" if _ends_only_a_part(token, added) else token]
    if marker := MARKER.match(rest):
        warn(
            f"{source}: the chat template ends a turn with {marker[0]!r}, which is not a token of "
            "this model; pass it as a stop string, or chats may not stop"
        )
    return None

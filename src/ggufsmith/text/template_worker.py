"""The process that renders chat templates: a line of JSON in, a line of JSON out.

Jinja's sandbox keeps a template from Python's insides, but not from looping for ever or asking
for gigabytes, and it has too many ways to do either to guard them one by one. The operating
system bounds them all. This file runs as a script and imports nothing of ours.
"""

import contextlib
import functools
import json
import resource
import signal
import sys
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

MOST_SECONDS = 2  # of processor time, for one rendering
MOST_BYTES = 384 << 20
MOST_ADDED_CHARACTERS = 1 << 20  # beyond four times what was sent
NOW = "ggufsmith.now"  # a variable that stops the template's clock at an ISO date


def _raise_exception(message: str) -> NoReturn:
    raise PermissionError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@functools.lru_cache(maxsize=16)
def _compiled(source: str) -> Any:
    """With the settings, tags, filters and functions that transformers gives a template."""
    from jinja2 import ext, nodes, parser, sandbox

    class GenerationTag(ext.Extension):
        """{% generation %} marks an answer for training, and prints what it holds."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: parser.Parser) -> nodes.Node:
            line = next(parser.stream).lineno
            body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
            return nodes.Scope(body, lineno=line)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    return environment.from_string(source)


def _reply(line: bytes) -> dict[str, str]:
    most = MOST_ADDED_CHARACTERS + 4 * len(line)
    try:
        source, variables = json.loads(line)
        now = datetime.fromisoformat(variables[NOW]) if NOW in variables else datetime.now()
        variables.setdefault("strftime_now", lambda format: now.strftime(format))
        parts, size = [], 0
        for part in _compiled(source).generate(variables):
            parts.append(part)
            size += len(part)
            if size > most:
                return {"fault": f"it writes more than {most:,} characters"}
        return {"text": "".join(parts)}
    except PermissionError as error:
        return {"refusal": str(error)[:300]}
    except MemoryError:
        return {"fault": f"it needs more than {MOST_BYTES >> 20} MiB"}
    except Exception as error:
        return {"fault": f"{type(error).__name__}: {str(error)[:300]}"}


def main() -> None:
    sys.path += sys.argv[1:]
    with contextlib.suppress(ValueError, OSError):  # not Linux, or already under a lower limit
        # On top of what is mapped already: a locale archive alone can be 200 MB.
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        most = pages * resource.getpagesize() + MOST_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
    # This signal's default action ends the process, even in the middle of native code.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    _compiled("")
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
        reply = _reply(line)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main()

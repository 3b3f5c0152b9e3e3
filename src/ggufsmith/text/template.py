"""Renders a chat template, which is untrusted code, in a process with bounds on time and memory."""

import atexit
import contextlib
import importlib.util
import json
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ggufsmith.errors import Error
from ggufsmith.forks import TurnLock, after_fork
from ggufsmith.text import template_worker

TOO_SLOW = f"it runs for more than {template_worker.MOST_SECONDS} s"
_BULK = 1 << 18  # characters; a larger chat has a process of its own, and holds up no other


def render_template(
    template: str,
    messages: list[dict[str, Any]],
    named_tokens: Mapping[str, str],
    add_generation_prompt: bool,
    source: str,
    extra: Mapping[str, Any] | None = None,
) -> str:
    """`named_tokens` has keys such as "bos_token"; `source` names the template's file."""
    variables = {"tools": None, "documents": None, **(extra or {}), **named_tokens}
    variables |= {"messages": messages, "add_generation_prompt": add_generation_prompt}
    request = json.dumps([template, variables])
    reply = (_bulk_worker if len(request) > _BULK else _worker).ask(request)
    if "refusal" in reply:
        raise Error(f"its chat template refuses these messages: {reply['refusal']}", file=source)
    if "fault" in reply:
        way_out = "check the messages, replace the template, or use a plain prompt"
        raise Error(f"its chat template failed ({reply['fault']})", way_out, file=source)
    return reply["text"]


def start_renderer() -> None:
    """Its process takes a tenth of a second to start, which can pass while other work goes on."""
    _worker.start()


class _Worker:
    """A process that serves any template. It starts on first use, and again if it has ended."""

    def __init__(self) -> None:
        self._lock = TurnLock()
        self._process: subprocess.Popen[bytes] | None = None
        after_fork(self, _Worker._leave_to_parent)

    def start(self) -> None:
        with self._lock.held(), contextlib.suppress(OSError):  # `ask` tries again, and reports it
            self._running()

    def ask(self, request: str) -> dict[str, str]:
        with self._lock.held():
            try:
                line = self._exchange(request.encode() + b"\n")
            except BaseException as error:  # after Ctrl-C, a late reply would answer the next call
                self.stop()
                if not isinstance(error, OSError):
                    raise
                return {"fault": f"the process that renders it is not running: {error}"}
            if line.endswith(b"\n"):
                return dict(json.loads(line))
            if self.stop() == -signal.SIGPROF:
                return {"fault": TOO_SLOW}
            return {"fault": "it ended the process that renders it"}

    def stop(self) -> int | None:
        """Returns the exit status."""
        process, self._process = self._process, None
        if process is None:
            return None
        with contextlib.suppress(OSError), process:
            process.kill()
        return process.wait()

    def _leave_to_parent(self) -> None:
        """Close this copy of the pipes, or the parent's worker would never see their end."""
        process, self._process = self._process, None
        if process:
            process.returncode = 0  # it is not ours to wait for
            with contextlib.suppress(OSError), process:
                pass

    def _running(self) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            self.stop()
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", template_worker.__file__, *_jinja_folders()],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )
        return self._process

    def _exchange(self, request: bytes) -> bytes:
        process = self._running()
        assert process.stdin and process.stdout
        process.stdin.write(request)
        process.stdin.flush()
        return process.stdout.readline()


def _jinja_folders() -> list[str]:
    specs = map(importlib.util.find_spec, ("jinja2", "markupsafe"))
    return [str(Path(spec.origin).parents[1]) for spec in specs if spec and spec.origin]


_worker, _bulk_worker = _Worker(), _Worker()
atexit.register(_worker.stop)
atexit.register(_bulk_worker.stop)

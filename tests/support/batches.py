"""Job files, and what a batch leaves behind."""

import hashlib
import json
from contextlib import suppress

from ggufsmith.jobs.runner import run_batch
from ggufsmith.jobs.spec import read_batch
from ggufsmith.jobs.work import work


def job_file(folder, *models, **settings):
    """A model is a source, or a table of settings."""

    def lines(table):
        return [f"{key} = {json.dumps(value, default=str)}" for key, value in table.items()]

    text = lines({"types": ["Q4_0", "Q8_0"]} | settings)
    for model in models:
        text += ["[[model]]", *lines(model if isinstance(model, dict) else {"source": model})]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "jobs.toml").write_text("\n".join(text) + "\n")
    return folder / "jobs.toml"


def published(output):
    """The SHA-256 of all that is in the models' folders, hidden files included."""
    files = sorted(output.glob("[!.]*/*"))
    return {str(f.relative_to(output)): hashlib.sha256(f.read_bytes()).hexdigest() for f in files}


def stamps(output):
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in output.glob("[!.]*/*")}


class Here:
    """An engine that works in the test's own process, and a watcher that keeps quiet."""

    def __init__(self):
        self.started = []

    def has_room(self, survey):
        return True

    def start(self, survey, last_user):
        from concurrent.futures import Future

        self.started.append(survey.order.job.name)
        future = Future()
        with suppress(Lost):
            future.set_result(self.work(survey.order, 1, last_user))
            return future
        future.set_exception(Lost())
        return future

    work = staticmethod(work)

    def close(self, *arguments):
        pass

    checking = progressed = estimated = will_retry = ended = close


class Lost(Exception):
    pass


def run_here(path, engine=None):
    """The results by name."""
    engine = engine or Here()
    return {r.job.name: r for r in run_batch(read_batch(path), lambda: engine, engine)}

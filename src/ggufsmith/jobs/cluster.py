"""The Ray executor. Jobs declare their CPUs and memory, and Ray places them."""

import logging
import re
import secrets
import socket
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ggufsmith.errors import Error, import_extra, listed
from ggufsmith.files import refusing_os_errors
from ggufsmith.jobs.hub_settings import hub_folders, hub_settings
from ggufsmith.jobs.names import SIDE_FOLDER
from ggufsmith.jobs.spec import Job
from ggufsmith.jobs.survey import Survey
from ggufsmith.jobs.work import Outcome, work

_MOST_THREADS_UNASKED = 16
_SECONDS_TO_CONNECT, _SECONDS_TO_ANSWER = 10, 120


class RayCluster:
    def __init__(self, address: str, jobs: list[Job], workers: int | None) -> None:
        self._ray = ray = import_extra("ray", extra="ray", purpose="--ray")
        self._address, self._workers = address, workers
        self._futures: list[Future[Outcome]] = []
        try:
            _knock(address)
            ray.init(address, log_to_driver=False, logging_level=logging.CRITICAL)
        except Exception as error:  # Ray has no one class for these
            if type(error).__name__ == "AuthenticationError":  # which has Ray's own way out
                raise Error(f"{' '.join(str(error).split()):.900}", file=address) from error
            cause = f"cannot join a Ray cluster there ({error!s:.150})"
            way_out = "start one with `ray start --head`, and give --ray its HOST:PORT"
            raise Error(cause, way_out, file=address) from error
        try:
            self._check_nodes(jobs)
            self._variables = hub_settings() | self._shared_hub_folders()
        except BaseException:
            self.close()
            raise

    def has_room(self, survey: Survey) -> bool:
        self._futures = [future for future in self._futures if not future.done()]
        return self._workers is None or len(self._futures) < self._workers

    def start(self, survey: Survey, last_user: bool) -> Future[Outcome]:
        nodes, job = [node["Resources"] for node in self._live_nodes()], survey.order.job
        smallest = int(min((node["CPU"] for node in nodes), default=1))
        threads = job.threads or max(1, min(_MOST_THREADS_UNASKED, smallest))
        takes_any = job.backend == "ggml" and any(node.get("GPU") for node in nodes)
        gpus = int(
            job.runs_the_model and (job.device.lower() != "cpu" if job.device else takes_any)
        )
        needs = {"CPU": threads, "GPU": gpus, "memory": survey.memory}
        if not any(all(node.get(kind, 0) >= needs[kind] for kind in needs) for node in nodes):
            raise Error(  # Ray would wait for such a node for ever
                f"it needs {'a GPU, ' * gpus}{threads} CPUs and {survey.memory:,} bytes of "
                f"memory, which no node of {self._address} has",
                f"add one, {'declare a GPU with `ray start --num-gpus`, ' * gpus}or ask for less",
                file=job.source,
            )
        # A worker that has used one GPU cannot be given another, so it ends with its job.
        declare = self._ray.remote(
            num_cpus=threads, num_gpus=gpus, memory=survey.memory, max_retries=0, max_calls=gpus
        )
        task = declare(work).options(runtime_env={"env_vars": self._variables})
        # Of these families, the worker sees only the GPU that Ray picked.
        family = re.fullmatch(r"(cuda|rocm|sycl):?\d+", job.device.lower())
        device = family[1] if family else ""
        self._futures.append(task.remote(survey.order, threads, last_user, device).future())
        return self._futures[-1]

    def close(self) -> None:
        self._ray.shutdown()

    def _live_nodes(self) -> list[dict[str, Any]]:
        return [n for n in self._ray.nodes() if n["Alive"] and n["Resources"].get("CPU")]

    def _check_nodes(self, jobs: list[Job]) -> None:
        if not (nodes := self._live_nodes()):
            raise Error(
                "no node of this cluster has a CPU", "add a worker node", file=self._address
            )
        inputs = sorted({name for job in jobs for name in job.local_inputs if Path(name).exists()})
        folders = sorted({Path(job.output, SIDE_FOLDER) for job in jobs})
        with ExitStack() as stack:
            probes = [stack.enter_context(_probe(folder)) for folder in folders]
            asked = [self._ask(node, probes, inputs) for node in nodes]
            for node, answer in zip(nodes, asked, strict=True):
                try:
                    fault = self._ray.get(answer, timeout=_SECONDS_TO_ANSWER)
                except Exception as error:
                    last_line = str(error).strip().rpartition("\n")[2]
                    fault = f"cannot run ggufsmith ({last_line:.150})", "install it there"
                if fault:
                    cause = f"the node {node['NodeManagerAddress']} {fault[0]}"
                    raise Error(cause, fault[1], file=self._address)

    def _shared_hub_folders(self) -> dict[str, str]:
        """A node keeps its own cache, unless all of them mount the one that is set here."""
        shared, nodes = {}, self._live_nodes()
        for name, folder in hub_folders().items():
            with suppress(Exception), _probe(folder) as probe:  # Ray has no one class of errors
                asked = [self._ask(node, [probe], []) for node in nodes]
                if not any(self._ray.get(asked, timeout=_SECONDS_TO_ANSWER)):
                    shared[name] = str(folder)
        return shared

    def _ask(self, node: dict[str, Any], probes: list[Path], inputs: list[str]) -> Any:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        check = self._ray.remote(node_fault).options(num_cpus=0, scheduling_strategy=there)
        return check.remote(probes, inputs, version("ggufsmith"))


@contextmanager
def _probe(folder: Path) -> Iterator[Path]:
    """A new file, which a node sees only if it shares the folder."""
    path = folder / f"{secrets.token_hex(8)}.probe"
    with refusing_os_errors(folder, "write"):
        folder.mkdir(parents=True, exist_ok=True)
        path.touch()
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


def node_fault(probes: list[Path], inputs: list[str], wanted: str) -> tuple[str, str] | None:
    """Runs on a node: a cause and a way out. The batch has just made `probes` in its outputs."""
    if version("ggufsmith") != wanted:
        return f"has ggufsmith {version('ggufsmith')}", f"install {wanted} there"
    for path in probes:
        with suppress(OSError), path.open("r+b"):
            continue
        return (
            f"does not share {path.parents[1]}, or may not write to it",
            "put the output on storage that every node mounts at the same path",
        )
    if missing := [name for name in inputs if not Path(name).exists()]:
        return f"does not see {listed(missing)}", "put the inputs on storage that every node mounts"
    return None


def _knock(address: str) -> None:
    """Ray itself would go on trying a wrong address for many minutes."""
    if address == "auto":
        return
    parts = urlsplit(address if "://" in address else f"//{address}")
    if not parts.hostname or not parts.port:
        raise ValueError("it is not HOST:PORT")
    socket.create_connection((parts.hostname, parts.port), _SECONDS_TO_CONNECT).close()

"""A real Ray cluster of two nodes, on loopback."""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest

from ggufsmith.jobs.cluster import node_fault
from ggufsmith.jobs.hub_settings import hub_settings
from ggufsmith.jobs.spec import read_batch
from ggufsmith.jobs.state import locked
from support.batches import job_file, published, run_here
from support.command import refusal
from support.mock_hub import mock_hub
from support.tiny import PROSE, tiny
from support.waiting import wait_for

HOST = "127.0.0.1"
KEEPER = """
from ray.cluster_utils import Cluster

cluster = Cluster()
settings = dict(num_cpus=1, object_store_memory=80_000_000, include_dashboard=False)
nodes = [cluster.add_node(**settings) for _ in range(2)]
raylets = [node.all_processes["raylet"][0].process.pid for node in nodes]
print("up", cluster.address, *raylets, flush=True)
input()
"""


class Cluster:
    def __init__(self, home):
        # Without this file, Ray's head asks cloud metadata addresses which cloud it is in.
        (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        self.environment = os.environ | {
            "HOME": str(home),
            "HF_HUB_OFFLINE": "1",  # so a worker that is told nothing asks no real Hub
            "RAY_TMPDIR": str(home),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which keeps Ray to loopback
            "RAY_health_check_period_ms": "500",
            "RAY_health_check_initial_delay_ms": "0",
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.keeper = psutil.Popen([sys.executable, "-c", KEEPER], env=self.environment, **pipes)

    def wait_until_up(self):
        line = next(line for line in self.keeper.stdout if line.startswith("up "))
        _, self.address, *raylets = line.split()
        assert self.address.startswith(HOST)
        self.nodes = [psutil.Process(int(pid)) for pid in raylets]


def kill(parent):
    for process in [*processes_of(parent), parent]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def processes_of(node):
    with suppress(psutil.NoSuchProcess):
        return node.children(recursive=True)
    return []


def waits_for_a_lock(node):
    for process in processes_of(node):
        with suppress(psutil.Error):
            if any(Path(file.path).match(".ggufsmith/*.lock") for file in process.open_files()):
                return True
    return False


@pytest.fixture
def cluster():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:  # short, for sockets
        cluster = Cluster(Path(home))
        try:
            cluster.wait_until_up()
            yield cluster
        finally:
            kill(cluster.keeper)
            cluster.keeper.communicate()


def test_with_a_node_killed_mid_job_the_bytes_are_those_of_one_machine(tmp_path, cluster):
    sources = [tiny(name).folder for name in ("llama", "gemma2")]
    run_here(job_file(tmp_path / "local", *sources))
    path = job_file(tmp_path / "ray", *sources)
    command = [sys.executable, "-m", "ggufsmith", "batch", path, "--ray", cluster.address, "--json"]
    first, second = read_batch(path).jobs
    with locked(first), locked(second):  # which holds each node in the middle of a job
        batch = subprocess.Popen(command, env=cluster.environment, stdout=subprocess.PIPE)
        wait_for(lambda: all(map(waits_for_a_lock, cluster.nodes)) or batch.poll() is not None)
        kill(cluster.nodes[1])
    try:
        report = json.loads(batch.communicate(timeout=180)[0])
    finally:
        batch.kill()
    assert sorted((m["status"], m["tries"]) for m in report["models"]) == [("done", 1), ("done", 2)]
    assert published(tmp_path / "ray" / "out") == published(tmp_path / "local" / "out")

    models = [{"source": sources[0], "name": d, "device": d} for d in ("cuda", "gpu", "CUDA0")]
    command[4] = job_file(tmp_path / "gpu", *models, evaluation_text=PROSE)
    done = subprocess.run(command, env=cluster.environment, capture_output=True, timeout=180)
    errors = [model["error"] for model in json.loads(done.stdout)["models"]]
    assert ["it needs a GPU" in error for error in errors] == [True] * 3


def test_workers_reach_the_hub_as_the_command_does(tmp_path, cluster):
    with mock_hub(tmp_path / "unused") as hub:
        hub.add("owner/gated", tiny().folder)
        hub.token = "hf_for_this_test"
        settings = {"HF_ENDPOINT": f"http://{HOST}:{hub.server_port}", "HF_TOKEN": hub.token}
        settings |= {"HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path / "home")}
        path = job_file(tmp_path, "owner/gated")
        command = [sys.executable, "-m", "ggufsmith", "batch", path, "--ray", cluster.address]
        subprocess.run(command, env=cluster.environment | settings, check=True, timeout=180)
    assert "model.safetensors" in hub.downloads
    written = (tmp_path / "out").rglob("*")
    assert not any(hub.token.encode() in f.read_bytes() for f in written if f.is_file())


def test_a_node_that_shares_no_storage_is_found(tmp_path):
    probe, ours = tmp_path / "out" / ".ggufsmith" / "x.probe", version("ggufsmith")
    assert f"does not share {tmp_path / 'out'}" in node_fault([probe], [], ours)[0]
    probe.parent.mkdir(parents=True)
    probe.touch()
    assert node_fault([probe], [str(tmp_path)], ours) is None
    assert "does not see" in node_fault([probe], [str(tmp_path / "absent")], ours)[0]
    assert "install 99 there" in node_fault([probe], [], "99")


def test_an_address_with_no_cluster_is_refused_at_once(tmp_path, llama):
    with socket.socket() as bound:  # ours, and not listening
        bound.bind((HOST, 0))
        address = f"{HOST}:{bound.getsockname()[1]}"
        line = refusal("batch", job_file(tmp_path, llama), "--ray", address)
    assert f"{address}: cannot join a Ray cluster" in line


def test_workers_are_offline_if_the_command_is(monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert hub_settings()["HF_HUB_OFFLINE"] == "1"

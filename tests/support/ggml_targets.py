"""The builds and devices of ggml that tests run on, each in a process of its own.

A process holds one version of ggml, and ggml ends it on a bad argument.
"""

import faulthandler
import multiprocessing
import os
import runpy
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

from ggufsmith.runtime.backends import Placement, open_backend
from support import peers

_workers = {}


@dataclass(frozen=True)
class Target:
    name: str
    device: str = "cpu"
    peer: str | None = None  # whose lib folder has this build
    mesa: str | None = None  # the peer that has its Vulkan driver, if not the system

    def options(self, **changes):
        return {"backend": "ggml", "device": self.device, "threads": 2} | changes

    def open(self, graph, **changes):
        return open_backend(graph, Placement(**self.options(**changes)))

    def environment(self):
        if self is CHOSEN:
            return {}
        if self.peer is None:
            if not find_spec("ggml"):
                peers.missing("needs the extra '.[ggml]'")
            return {"GGUFSMITH_GGML": ""}
        variables = {"GGUFSMITH_GGML": str(peers.folder(self.peer) / "lib")}
        if self.device == "cpu":
            return variables | {"GGML_DISABLE_VULKAN": "1"}
        folder = (peers.folder(self.mesa) if self.mesa else Path("/usr")) / "share/vulkan/icd.d"
        drivers = list(folder.glob(f"lvp_icd.{os.uname().machine}.json"))
        drivers += folder.glob("lvp_icd.json")
        if not drivers:
            peers.missing("needs Mesa's software Vulkan device (Debian: mesa-vulkan-drivers)")
        return variables | {
            "VK_ICD_FILENAMES": str(drivers[0]),
            "GGML_VK_VISIBLE_DEVICES": "0",  # or ggml passes over a software device
            "GGML_VK_DISABLE_COOPMAT": "1",  # or ggml 0.12's products are wrong on Mesa 26
        }


# scripts/check-gpu names a device of the build in GGUFSMITH_GGML, which then stands for all others.
_device = os.environ.get("GGUFSMITH_TEST_DEVICE")
CHOSEN = Target(_device, _device) if _device else None
VERSIONS = [Target("0.12", peer="stock"), Target("extra"), Target("1.0", peer="ggml")]
# Mesa 22 uses an earlier step's buffers after they are freed, so models run on Mesa 26. That one
# crashes when memory runs out, where Mesa 22 reports it.
SOFTWARE_GPU = Target("vulkan", "vulkan", "stock", mesa="mesa")
FILLABLE_GPU = Target("old-vulkan", "vulkan", "stock")


def call(target, function, arguments):
    """Run a top-level function in the target's process, and fail as it fails."""
    if target not in _workers:
        context = multiprocessing.get_context("spawn")
        _workers[target] = ProcessPoolExecutor(1, context, _enter, (target.environment(),))
    job = (function.__code__.co_filename, function.__name__, arguments)
    try:
        failure = _workers[target].submit(_attempt, *job).result()
    except BrokenProcessPool:
        del _workers[target]
        failure = f"the process of {target.name} died"
    if failure:
        pytest.fail(failure, pytrace=False)


def stop_workers():
    while _workers:
        _workers.popitem()[1].shutdown()


def _enter(environment):
    if not __debug__:
        raise RuntimeError("these tests use plain asserts; unset PYTHONOPTIMIZE")
    os.environ.update(environment)
    faulthandler.enable()


_globals_of = cache(runpy.run_path)


def _attempt(file, name, arguments):
    try:
        _globals_of(file)[name](**arguments)
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc()
    return None

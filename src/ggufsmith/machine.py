"""What this process may use of the machine that it runs on."""

import math
import os
import resource
from contextlib import suppress
from numbers import Integral
from pathlib import Path

from ggufsmith.errors import Error

MOST_THREADS = 512


def thread_count(requested: int | None = None) -> int:
    """`requested`, or else one thread for each physical core that affinity and quota allow."""
    if requested is None:
        return min(_physical_cores(), _quota_cores(), MOST_THREADS)
    if not isinstance(requested, Integral) or not 1 <= requested <= MOST_THREADS:
        raise Error(f"cannot use {requested!r} threads", f"choose from 1 to {MOST_THREADS}")
    return requested


def available_memory() -> int:
    """Bytes that can be allocated without swapping, and no more than a container's whole limit."""
    fields = _read("/proc/meminfo").partition("MemAvailable:")[2].split()
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    free = int(fields[0]) * 1024 if fields else total
    limit = _read("/sys/fs/cgroup/memory.max") or _read(
        "/sys/fs/cgroup/memory/memory.limit_in_bytes"
    )
    return min(free, int(limit)) if limit.isdigit() else free


def keep_descriptors_spare(newest: int) -> None:
    """Each shard stays open, and the usual soft limit of 1,024 files is only a default."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and newest > soft // 2:
        wanted = 2 * soft if hard == resource.RLIM_INFINITY else min(2 * soft, hard)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ggufsmith")
    try:
        return Path(os.environ.get("GGUFSMITH_CACHE") or usual).expanduser()
    except RuntimeError as error:  # as in a container that runs under a bare user id
        raise Error("there is no home folder for the cache", "set GGUFSMITH_CACHE") from error


def _physical_cores() -> int:
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len({_read(siblings.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})


def _quota_cores() -> int:
    quota, _, period = _read("/sys/fs/cgroup/cpu.max").partition(" ")
    if not quota:
        quota = _read("/sys/fs/cgroup/cpu/cpu.cfs_quota_us")
        period = _read("/sys/fs/cgroup/cpu/cpu.cfs_period_us")
    if quota.isdigit() and period.isdigit():
        return max(1, math.ceil(int(quota) / int(period)))
    return MOST_THREADS


def _read(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""

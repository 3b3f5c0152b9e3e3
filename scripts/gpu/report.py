"""For scripts/check-gpu and its bundle: report.py DEVICE [OPTION...]

Runs the ggml back end's tests on that device, then benchmarks/gpu_speed.py with the OPTIONs, and
writes gpu-report.md in the current folder. It fails if either does.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parents[2]
REPORT = Path("gpu-report.md").absolute()
TEST_SECONDS, ALL_SECONDS = 390, 460  # after which what is still running has failed
MOST_WORKERS, BYTES_A_WORKER = 8, 2 << 30  # each starts the GPU's driver
SECONDS_TO_WIND_UP = 15  # pytest gives its workers 10, and then reports the failures so far
# A device in software is only good for tiny sizes, and takes seconds to compile each shader.
SOFTWARE_TESTS = " and (an_architecture or experts_can_stay or one_and_many)"
SOFTWARE_RACE = "--model", "tiny", "--prompt", "32", "--decode", "8", "--rounds", "1"


def python(*arguments, seconds, **variables):
    """Its exit status and all that it printed, also if it had to be stopped."""
    command = [sys.executable, "-u", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    environment = os.environ | {"HF_HUB_OFFLINE": "1"} | variables
    with subprocess.Popen(command, cwd=ROOT, env=environment, process_group=0, **pipes) as child:
        try:
            printed = child.communicate(timeout=seconds)[0]
            return child.returncode, printed
        except subprocess.TimeoutExpired:
            child.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                child.communicate(timeout=SECONDS_TO_WIND_UP)
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            return 1, f"{child.communicate()[0]}\nStopped after {seconds:.0f} s.\n"
        except KeyboardInterrupt:
            os.killpg(child.pid, signal.SIGKILL)
            raise SystemExit(130) from None


def find(family):
    """What `ggufsmith devices` says of the first such device, if there is one."""
    status, printed = python("-m", "ggufsmith", "devices", "--json", seconds=60)
    devices = [] if status else json.loads(printed[printed.index("{") :])["ggml"]["devices"]
    prefix = {"metal": "mtl"}.get(family, family)
    return next((each for each in devices if each["name"].lower().startswith(prefix)), None)


def run_tests(family, device, is_software):
    """Whether all passed, and the report's section."""
    workers = max(1, min(os.cpu_count(), MOST_WORKERS, device["free_bytes"] // BYTES_A_WORKER))
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.xml")
        status, printed = python(
            *("-m", "pytest", "tests/runtime/backends/ggml", "-q", "-p", "no:cacheprovider"),
            *("-k", family + SOFTWARE_TESTS * is_software, "-n", workers, f"--junitxml={results}"),
            seconds=TEST_SECONDS,
            GGUFSMITH_TEST_DEVICE=family,
            OMP_NUM_THREADS="1",
            OPENBLAS_NUM_THREADS="1",
        )
        cases = ElementTree.parse(results).iter("testcase") if results.exists() else ()
    outcomes = defaultdict(Counter)
    for case in cases:
        if "name" not in case.attrib:  # it was running when pytest was stopped
            continue
        check = case.get("name").partition("[")[0].removeprefix("test_").replace("_", " ")
        marks = [each.tag for each in case if each.tag in ("failure", "error", "skipped")]
        outcomes[check][marks[0] if marks else "passed"] += 1
    rows = (
        f"| {check} | {n['passed']} | {n['failure'] + n['error'] or ''} | {n['skipped'] or ''} |\n"
        for check, n in sorted(outcomes.items())
    )
    table = f"| Check | Passed | Failed | Skipped |\n|---|---|---|---|\n{''.join(rows)}"
    return status == 0, f"{table}\n{quoted(printed)}"


def quoted(text):
    return f"```text\n{text.strip()}\n```\n"


def main(family, *options):
    began, sections = time.monotonic(), []

    def add(title, text):
        sections.append(f"## {title}\n\n{text}")
        print(sections[-1], flush=True)
        REPORT.write_text("\n".join([f"# ggufsmith on {family}\n", *sections]))

    commit = "".join(f"Commit {path.read_text()}\n" for path in ROOT.glob("COMMIT"))
    add("Devices", commit + quoted(python("-m", "ggufsmith", "devices", seconds=60)[1]))
    if not (device := find(family)):
        add("Result", f"Failed: there is no {family} device.\n")
        return 1
    is_software = "llvmpipe" in device["description"]
    if is_software:
        os.environ["GGML_VK_DISABLE_COOPMAT"] = "1"  # with which Mesa 26's products are wrong
    passed, section = run_tests(family, device, is_software)
    add("Tests", section)
    status, printed = python(
        *("benchmarks/gpu_speed.py", "--device", family, *SOFTWARE_RACE * is_software, *options),
        seconds=ALL_SECONDS - (time.monotonic() - began),
    )
    add("Speed", quoted(printed) if status else printed)
    failed = ["the tests"] * (not passed) + ["the race"] * bool(status)
    verdict = f"Failed in {' and '.join(failed)}" if failed else "Passed"
    add("Result", f"{verdict}, after {time.monotonic() - began:.0f} s.\n")
    print(f"Wrote {REPORT}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

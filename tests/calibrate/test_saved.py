"""An interrupted calibration goes on where it stopped, to the same bytes."""

import filecmp
from itertools import product

import pytest

from ggufsmith.calibrate.calibration import Calibration
from ggufsmith.checkpoint.sources import open_weights
from ggufsmith.convert import convert
from ggufsmith.errors import Error, notices
from ggufsmith.runtime.backends import Placement
from support.edits import load_state, with_state
from support.tiny import PROSE, tiny


def calibrated(source, path, stop_at=None, **changes):
    """The total of its progress. `stop_at` is the share of that at which it is interrupted."""
    seen = []

    def progress(phase, done, total):
        if phase == "Calibrating":
            seen.append((done, total))
            if stop_at is not None and done >= stop_at * total:
                raise KeyboardInterrupt

    options = {"size": tiny().gguf("Q5_1").stat().st_size, "calibrate": PROSE} | changes
    convert(source, path, progress=progress, **options)
    assert seen == sorted(seen) and seen[-1][0] == seen[-1][1]
    return seen[-1][1]


def interrupt(*arguments, **options):
    with pytest.raises(KeyboardInterrupt):
        calibrated(*arguments, **options)


@pytest.mark.parametrize(
    ("name", "stop_at"),
    # A head of its own, a tied one, and values and a table that several layers read.
    [*product(["llama", "granitemoe"], [0.02, 0.45, 0.9]), ("gemma4", 0.35)],
)
def test_it_goes_on_to_the_same_bytes_and_leaves_nothing(name, stop_at, tmp_path):
    source, size = tiny(name).folder, tiny(name).gguf("Q5_1").stat().st_size
    whole = calibrated(source, tmp_path / "whole.gguf", size=size)
    interrupt(source, tmp_path / "resumed.gguf", stop_at, size=size)
    with notices() as said:
        rest = calibrated(source, tmp_path / "resumed.gguf", size=size)
    assert any("going on" in line for line in said)
    assert rest < (1.5 - stop_at) * whole
    assert filecmp.cmp(tmp_path / "whole.gguf", tmp_path / "resumed.gguf", shallow=False)
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("changed", ["weights", "text", "size", "backend"])
def test_work_for_something_else_is_not_used(changed, tmp_path):
    source, changes = with_state(tiny(), tmp_path / "model", load_state(tiny().folder)), {}
    interrupt(source, tmp_path / "resumed.gguf", 0.9)
    if changed == "weights":
        state = load_state(source)
        state["model.norm.weight"][:8] *= 3
        source = with_state(tiny(), tmp_path / "other" / "model", state)
    elif changed == "text":
        changes = {"calibration_tokens": 256}
    elif changed == "backend":
        changes = {"backend": "numpy"}
    else:
        changes = {"size": tiny().gguf("Q4_1").stat().st_size}
    for name in ("resumed.gguf", "whole.gguf"):
        calibrated(source, tmp_path / name, **changes)
    assert filecmp.cmp(tmp_path / "whole.gguf", tmp_path / "resumed.gguf", shallow=False)


def test_damaged_work_is_refused_and_dropped(tmp_path):
    interrupt(tiny().folder, tmp_path / "out.gguf", 0.9)
    for path in tmp_path.glob(".*/*-Q?_?"):
        path.write_bytes(path.read_bytes()[:-40] + bytes(40))
    with pytest.raises(Error, match="saved here is damaged"):
        calibrated(tiny().folder, tmp_path / "out.gguf")
    assert not list(tmp_path.iterdir())


def test_two_runs_do_not_share_a_folder(tmp_path):
    options = {"type": "Q4_0", "calibrate": PROSE}

    def meanwhile(_):
        with pytest.raises(Error, match="another calibration"):
            convert(tiny().folder, tmp_path / "out.gguf", **options)

    convert(tiny().folder, tmp_path / "out.gguf", on_plan=meanwhile, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["out.gguf"]


def test_a_mistake_another_name_and_a_new_folder_lose_no_work(tmp_path):
    source, path = tiny().folder, tmp_path / "new" / "out.gguf"
    with notices() as said:
        interrupt(source, path, 0.9)
        with pytest.raises(Error, match="unknown back end"):
            calibrated(source, path, backend="cpuu")
        path.parent.mkdir()
        calibrated(source, path, name="other")
    assert any("holds the work so far" in line for line in said)
    assert any("going on" in line for line in said)
    assert list(tmp_path.iterdir()) == [path.parent]


def test_saved_work_counts_toward_the_room_that_it_needs(tmp_path):
    weights = open_weights(tiny().folder)
    calibration = Calibration(weights, PROSE, None, "normal", Placement(), tmp_path / "out.gguf")
    whole = calibration.scratch_bytes(10**7)
    interrupt(tiny().folder, tmp_path / "out.gguf", 0.9)
    held = sum(path.stat().st_size for path in tmp_path.glob(".*/*"))
    assert 0 < held == whole - calibration.scratch_bytes(10**7)

"""An interrupted calibration goes on where it stopped, to the same bytes."""

import filecmp

import pytest

from ggufsmith.convert import convert
from ggufsmith.errors import Error, notices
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


@pytest.mark.parametrize("name", ["llama", "granitemoe"], ids=["own head", "tied head"])
@pytest.mark.parametrize("stop_at", [0.02, 0.45, 0.9])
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


@pytest.mark.parametrize("changed", ["weights", "text", "size"])
def test_work_for_something_else_is_not_used(changed, tmp_path):
    source, changes = with_state(tiny(), tmp_path / "model", load_state(tiny().folder)), {}
    interrupt(source, tmp_path / "resumed.gguf", 0.9)
    if changed == "weights":
        state = load_state(source)
        state["model.norm.weight"][:8] *= 3
        source = with_state(tiny(), tmp_path / "other" / "model", state)
    elif changed == "text":
        changes = {"calibration_tokens": 256}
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

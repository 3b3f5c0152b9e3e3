"""Finding ggml, refusing a version, and choosing a device."""

import json
import os
import sys

import pytest

from ggufsmith.errors import Error
from ggufsmith.runtime.backends import Placement, open_backend
from ggufsmith.runtime.backends.ggml import devices, search
from ggufsmith.runtime.backends.ggml.advice import why_idle
from ggufsmith.runtime.backends.ggml.library import Library
from support import peers
from support.command import refusal, succeed
from support.graphs import random_graph


@pytest.fixture
def empty_machine(tmp_path, monkeypatch):
    """A folder that is the only place for packages, programs and libraries."""
    monkeypatch.delenv(search.VARIABLE, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "llama" / "bin"))
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "prefix"))
    monkeypatch.setattr(search, "_SYSTEM_PREFIXES", ())
    return tmp_path.resolve()


def place(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(0o755)
    return path


def test_each_place_goes_before_those_after_it(empty_machine, monkeypatch):
    assert search.find_library() is None
    place(empty_machine / "llama/bin/llama-cli")
    monkeypatch.setenv(search.VARIABLE, "")
    for name in [
        "site/llama_cpp/lib/libggml.so",
        "prefix/lib/libggml.so.0",
        "llama/lib/libggml.dylib",
        "llama/bin/libggml.so",
        "site/ggml/lib/libggml.so",
    ]:
        assert place(empty_machine / name) == search.find_library()
    monkeypatch.setenv(search.VARIABLE, str(empty_machine / "mine"))
    with pytest.raises(Error, match=r"GGUFSMITH_GGML=.*mine: no libggml there"):
        search.find_library()
    assert place(empty_machine / "mine/libggml.so") == search.find_library()


def test_the_current_directory_is_never_searched(empty_machine, monkeypatch):
    here = empty_machine / "download"
    for name in ["libggml.so", "llama-cli", "ggml/lib/libggml.so", "llama_cpp/lib/libggml.so"]:
        place(here / name)
    monkeypatch.chdir(here)
    monkeypatch.setattr(sys, "path", ["", ".", str(here)])
    monkeypatch.setenv("PATH", os.pathsep.join(["", ".", str(here)]))
    assert search.find_library() is None


@pytest.mark.parametrize(
    ("version", "message"),
    [
        ("0.9.4", "cannot use ggml 0.9.4"),
        ("2.0.0", "cannot use ggml 2.0.0"),
        ("1.7.0", "ggml 1.7.0 lacks ggml_log_set"),
        (None, "too old to state its version"),
    ],
)
def test_an_unusable_version_is_refused_by_name(tmp_path, version, message):
    code = f'const char *ggml_version(void) {{ return "{version}"; }}' if version else "int x;"
    peers.run("cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libggml.so", input=code)
    with pytest.raises(Error, match=f"libggml.so: .*{message}; point GGUFSMITH_GGML"):
        Library(tmp_path / "libggml.so")


def test_a_file_that_is_no_library_is_refused(tmp_path):
    with pytest.raises(Error, match="cannot be loaded"):
        Library(place(tmp_path / "libggml.so"))


@pytest.mark.parametrize(
    ("needed", "way_out"),
    [("libcuda.so.99", "install NVIDIA's driver"), ("libcublas.so.99", "LD_LIBRARY_PATH")],
)
def test_a_missing_driver_or_toolkit_is_named(tmp_path, needed, way_out):
    """Of a build that is linked to its GPU code, and of one that has it as a plug-in."""
    compile, gone = ("cc", "-shared", "-xc", "-", "-o"), tmp_path / needed
    peers.run(*compile, gone, f"-Wl,-soname,{needed}", input="int x;")
    for name in ("libggml.so", "libggml-cuda.so"):
        peers.run(*compile, tmp_path / name, "-xnone", "-Wl,--no-as-needed", gone, input="int y;")
    gone.unlink()
    with pytest.raises(Error, match=f"cannot be loaded: {needed}.*{way_out}"):
        Library(tmp_path / "libggml.so")
    cause, way = why_idle(tmp_path / "libggml.so", "cuda", [])
    assert cause.startswith(f"libggml-cuda.so cannot be loaded: {needed}") and way_out in way
    assert why_idle(tmp_path / "libggml.so", "metal", []) is None


def test_without_ggml_the_way_to_install_it_is_given(monkeypatch, path):
    monkeypatch.setattr(devices, "load_library", lambda: None)
    assert "pip install '.[ggml]'" in refusal("run", path, "Hi", "--backend", "ggml")
    assert "-DGGML_CUDA=ON pip install" in refusal("run", path, "Hi", "--device", "cuda")
    assert "ggml is not installed" in succeed("devices")


def test_devices_lists_the_build_that_a_target_means(target):
    report = json.loads(succeed("devices", "--json"))
    assert "scalar" in report["cpu"]["instruction_sets"]
    assert report["ggml"]["devices"][-1]["name"] == "CPU"
    if target.peer:
        assert report["ggml"]["version"].startswith(target.name)
    elif target.name == "extra":
        assert "/ggml/lib/" in report["ggml"]["library"]


def test_a_gpu_is_listed_and_answers_to_its_names(gpu):
    listed = json.loads(succeed("devices", "--json"))["ggml"]["devices"][0]
    assert listed["gpu"] and 0 < listed["free_bytes"] <= listed["total_bytes"]
    assert listed["description"] in succeed("devices")
    name = listed["name"]
    for spelling in (None, "gpu", name, name.upper(), name[:-1], f"{name[:-1].lower()}:0"):
        assert devices.choose_device(spelling).name == name
    with pytest.raises(Error, match=f"no device {name}9: .* has only {name}, .*choose one"):
        devices.choose_device(f"{name}9")


def test_a_missing_gpu_is_an_error_with_its_install_line(without_gpu, path):
    for options, advice in [
        (["--device", "CUDA0"], "CMAKE_ARGS=-DGGML_CUDA=ON pip install"),
        (["--device", "metal"], "CMAKE_ARGS=-DGGML_METAL=ON pip install"),
        (["--device", "vulkan", "--backend", "ggml"], "libggml-vulkan.so finds no GPU; check the"),
        (["--gpu-layers", 1], "there is no GPU"),
        (["--gpu-layers", 1, "--device", "cpu"], "needs a GPU"),
        (["--gpu-layers", -1, "--backend", "ggml"], "a whole number from 0 up"),
    ]:
        assert advice in (line := refusal("run", path, "Hi", *options)), line
    assert "No vulkan device: libggml-vulkan.so finds no GPU" in succeed("devices")


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
def test_the_other_back_ends_refuse_a_gpu(backend):
    for request in ({"device": "cuda"}, {"gpu_layers": 1}):
        with pytest.raises(Error, match="cannot use a GPU"):
            open_backend(random_graph(), Placement(backend, **request))
    open_backend(random_graph(), Placement(backend, device="CPU", gpu_layers=0)).close()

"""The way out when ggml, or its code for a kind of GPU, is missing or does not start."""

import ctypes
from collections.abc import Iterable
from pathlib import Path

from ggufsmith.errors import way_to_install
from ggufsmith.runtime.backends.ggml.search import VARIABLE, plugin_folders

GPU_FAMILIES = ("cuda", "metal", "vulkan")
_CUDA_RUNTIME = "install that CUDA toolkit, or add the folder of its libraries to LD_LIBRARY_PATH"
# By the start of a library's name. No build of ggml brings these along.
_WAYS_TO_LOAD = {
    "libcuda.so": "install NVIDIA's driver, or in a container, pass the GPU through",
    "libcudart": _CUDA_RUNTIME,
    "libcublas": _CUDA_RUNTIME,
    "libvulkan.so": "install the Vulkan loader (libvulkan1 on Debian) and the GPU's driver",
}


def way_to_load(error: OSError) -> str | None:
    """If the loader's error names a library of a GPU's driver or toolkit."""
    return next((way for name, way in _WAYS_TO_LOAD.items() if name in str(error)), None)


def way_to_build(family: str | None) -> str:
    """How to get a ggml that has this kind of device."""
    if family in (None, "cpu"):
        line = way_to_install("ggml")
    else:
        known = family in GPU_FAMILIES
        option = str(family).upper() if known else "CUDA"
        line = (
            f"with the GPU's driver and toolkit in place, run: CMAKE_ARGS=-DGGML_{option}"
            "=ON pip install --force-reinstall --no-deps --no-cache-dir --no-binary ggml-python "
            f"ggml-python{'' if known else ' (or GGML_METAL, or GGML_VULKAN)'}"
        )
    return f"if you have a build of ggml, point {VARIABLE} at its libraries; otherwise, {line}"


def why_idle(library: Path, family: str, complaints: Iterable[str]) -> tuple[str, str] | None:
    """The cause and the way out, if a build without a device of this kind has the code for one.

    ggml passes over a plug-in that does not load without a word, so this loads it again.
    """
    parts = (folder.glob(f"libggml-{family}.*") for folder in plugin_folders(library))
    part = next((path for paths in parts for path in sorted(paths)), None)
    if part is None:
        return None
    try:
        ctypes.CDLL(str(part))
    except OSError as error:
        return f"{part.name} cannot be loaded: {error}", way_to_load(error) or way_to_build(family)
    said = "".join(f" ({line})" for line in complaints if family in line.lower())
    return f"{part.name} finds no GPU{said}", "check the GPU's driver"

"""Where the ggml libraries are. The current directory may be a download, so it never counts."""

import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

from ggufsmith.errors import Error
from ggufsmith.files import expanded_path, real_path

VARIABLE = "GGUFSMITH_GGML"
_FILE_NAMES = ("libggml.so", "libggml.dylib", "libggml.so.[0-9]", "libggml.[0-9].dylib")
_LLAMA_PROGRAMS = ("llama-cli", "llama-server")
_SYSTEM_PREFIXES = ("/usr/local", "/opt/homebrew", "/usr")


def find_library() -> Path | None:
    if chosen := os.environ.get(VARIABLE):
        if found := _library_in(real_path(expanded_path(chosen))):
            return found
        raise Error(f"{VARIABLE}={chosen}: no libggml there", "name the folder that holds it")
    return next(filter(None, map(_library_in, _elsewhere(_usual_folders()))), None)


def plugin_folders(library: Path) -> list[Path]:
    """Where a build that loads its devices as plug-ins may keep them, the likeliest first."""
    folder = library.parent
    installed = [folder.parent / "libexec", folder.parent / "bin", *folder.glob("ggml/backends*")]
    return [folder, *_elsewhere(installed)]


def _usual_folders() -> Iterator[Path]:
    packages = _elsewhere(map(Path, sys.path))
    yield from (folder / "ggml" / "lib" for folder in packages)
    for folder in _elsewhere(map(Path, os.get_exec_path())):
        for program in (folder / name for name in _LLAMA_PROGRAMS):
            if os.access(program, os.X_OK):
                yield from (program.resolve().parent, program.resolve().parent.parent / "lib")
    multiarch = sysconfig.get_config_var("MULTIARCH") or ""
    for prefix in (sys.prefix, *_SYSTEM_PREFIXES):
        yield from (Path(prefix, name) for name in ("lib", "lib64", f"lib/{multiarch}"))
    yield from (folder / "llama_cpp" / "lib" for folder in packages)


def _elsewhere(folders: Iterable[Path]) -> list[Path]:
    here = Path.cwd()
    return [folder for folder in folders if folder.is_absolute() and folder.resolve() != here]


def _library_in(folder: Path) -> Path | None:
    if not os.access(folder, os.R_OK | os.X_OK):
        return None
    return next((path for name in _FILE_NAMES for path in sorted(folder.glob(name))), None)

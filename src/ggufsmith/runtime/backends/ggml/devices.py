"""The devices that ggml found, and which of them a request means."""

from ctypes import byref, c_size_t
from dataclasses import dataclass, field
from functools import cache

from ggufsmith.errors import Error
from ggufsmith.runtime.backends.ggml import library
from ggufsmith.runtime.backends.ggml.advice import GPU_FAMILIES, way_to_build, why_idle
from ggufsmith.runtime.backends.ggml.library import Handle, Library, load_library

_FAMILY_NAMES = {"mtl": "metal"}  # where ggml's name is not the one that people know


@dataclass(frozen=True)
class Device:
    ggml: Library = field(repr=False)
    handle: Handle
    name: str  # CPU, CUDA0, MTL0, Vulkan1
    family: str  # cpu, cuda, metal, vulkan
    description: str
    is_gpu: bool

    @property
    def buffer_type(self) -> Handle:
        return Handle(self.ggml.backend_dev_buffer_type(self.handle))

    def memory(self) -> tuple[int, int]:
        """Free and total bytes."""
        free, total = c_size_t(), c_size_t()
        self.ggml.backend_dev_memory(self.handle, byref(free), byref(total))
        return free.value, total.value

    def refuse_if_inherited(self) -> None:
        if self.is_gpu and self.ggml.inherited:
            raise Error(
                f"{self.name} cannot be used after fork(), since the parent process started it",
                "use multiprocessing's spawn method, or fork before loading any model with ggml",
            )

    def supports(self, node: Handle) -> bool:
        return bool(self.ggml.backend_dev_supports_op(self.handle, node))


def require_library(device: str | None = None) -> Library:
    if ggml := load_library():
        return ggml
    raise Error("ggml is not installed", way_to_build(device and _family(device)))


@cache  # a forked child must not ask a GPU's driver
def list_devices(ggml: Library) -> list[Device]:
    """The best first: GPUs with their own memory, then integrated ones, then the CPU."""
    handles = [ggml.backend_dev_get(i) for i in range(ggml.backend_dev_count())]
    kinds = (library.GPU_DEVICE, library.INTEGRATED_GPU_DEVICE, library.CPU_DEVICE)
    devices = []
    for kind in kinds:
        for handle in (h for h in handles if ggml.backend_dev_type(h) == kind):
            name = ggml.backend_dev_name(handle).decode()
            family = ggml.backend_reg_name(ggml.backend_dev_backend_reg(handle)).decode().lower()
            family = _FAMILY_NAMES.get(family, family)
            description = ggml.backend_dev_description(handle).decode(errors="replace").strip()
            is_gpu = kind != library.CPU_DEVICE
            devices.append(Device(ggml, handle, name, family, description, is_gpu))
    return devices


def choose_device(wanted: str | None) -> Device:
    """By name (CUDA1, or cuda:1), the first of a family (cuda), any GPU (gpu), or the best."""
    name = wanted and wanted.lower().replace(":", "")
    ggml = require_library(name)
    devices = list_devices(ggml)
    for device in devices:
        if name in (None, device.name.lower(), device.family) or (name == "gpu" and device.is_gpu):
            return device
    found = f"ggml {ggml.version} in {ggml.path.parent} has only"
    found += f" {', '.join(device.name for device in devices)}"
    if any(device.family == _family(name) for device in devices):
        raise Error(f"there is no device {wanted}: {found}", "choose one of those")
    missing = "no GPU" if name == "gpu" else f"no device {wanted}"
    for family, (cause, way_out) in idle_families(ggml).items():
        if _family(name) in (family, "gpu"):
            raise Error(f"there is {missing}: {cause}", way_out)
    raise Error(f"there is {missing}: {found}", way_to_build(_family(name)))


def idle_families(ggml: Library) -> dict[str, tuple[str, str]]:
    """The kinds of GPU that this build has code for and no device of, with cause and way out."""
    absent = set(GPU_FAMILIES) - {device.family for device in list_devices(ggml)}
    reasons = {family: why_idle(ggml.path, family, ggml.complaints) for family in sorted(absent)}
    return {family: reason for family, reason in reasons.items() if reason}


def _family(name: str | None) -> str:
    family = (name or "").rstrip("0123456789")
    return _FAMILY_NAMES.get(family, family)

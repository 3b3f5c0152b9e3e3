"""`devices`."""

from typing import Any

from ggufsmith.cli.options import Json
from ggufsmith.cli.output import print_json, print_table
from ggufsmith.errors import Error, error_line
from ggufsmith.quantities import human_bytes


def devices(json: Json = False) -> None:
    """List the back ends, instruction sets and GPUs found."""
    import numpy

    from ggufsmith.machine import thread_count
    from ggufsmith.runtime.backends.cpu import instruction_sets

    cpu: dict[str, Any] = {"instruction_sets": instruction_sets(), "threads": thread_count()}
    ggml = _ggml_report()
    if json:
        print_json({"cpu": cpu, "numpy": {"version": numpy.__version__}, "ggml": ggml})
        return
    print("Back ends")
    rows = [
        ("cpu", f"{cpu['threads']} threads; {', '.join(cpu['instruction_sets'])}"),
        ("numpy", numpy.__version__),
        ("ggml", ggml.get("error") or f"{ggml['version']}, {ggml['library']}"),
    ]
    print_table(rows, "  ")
    if ggml["devices"]:
        print("\nDevices of ggml")
        print_table([_device_row(device) for device in ggml["devices"]], "  ")
    for family, reason in ggml.get("idle", {}).items():
        print(f"\nNo {family} device: {reason}")


def _ggml_report() -> dict[str, Any]:
    from ggufsmith.runtime.backends.ggml.devices import idle_families, list_devices, require_library

    try:
        ggml = require_library()
    except Error as error:
        return {"error": str(error), "devices": []}
    found = [
        {"name": device.name, "description": device.description, "gpu": device.is_gpu}
        | dict(zip(("free_bytes", "total_bytes"), device.memory(), strict=True))
        for device in list_devices(ggml)
    ]
    idle = {family: error_line(*reason) for family, reason in idle_families(ggml).items()}
    return {"version": ggml.version, "library": str(ggml.path), "devices": found, "idle": idle}


def _device_row(device: dict[str, Any]) -> tuple[str, str, str]:
    memory = human_bytes(device["total_bytes"])
    if device["gpu"]:  # ggml does not know how much of the host's memory is free
        memory = f"{human_bytes(device['free_bytes'])} free of {memory}"
    return device["name"], device["description"], memory

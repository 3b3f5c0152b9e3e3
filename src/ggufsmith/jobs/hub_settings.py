"""How this machine reaches Hugging Face, as variables for workers on other machines."""

import os
from pathlib import Path

from ggufsmith.files import expanded_path

_PREFIXES = ("HF_", "HUGGINGFACE_", "HUGGING_FACE_")
_FOLDERS = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_XET_CACHE")
_PATH_ENDINGS = ("_HOME", "_CACHE", "_PATH", "_DIR")


def hub_settings() -> dict[str, str]:
    """All that name no path. The token may come from `hf auth login`."""
    from huggingface_hub import constants, get_token

    settings = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_PREFIXES) and not name.endswith(_PATH_ENDINGS)
    }
    if constants.HF_HUB_OFFLINE:  # which TRANSFORMERS_OFFLINE sets too
        settings["HF_HUB_OFFLINE"] = "1"
    return settings | ({"HF_TOKEN": token} if (token := get_token()) else {})


def hub_folders() -> dict[str, Path]:
    return {n: expanded_path(os.environ[n]).absolute() for n in _FOLDERS if os.environ.get(n)}

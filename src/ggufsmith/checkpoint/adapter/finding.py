"""Which folders are adapters, and where an adapter's base is."""

from contextlib import suppress
from pathlib import Path

from ggufsmith.checkpoint.adapter.saved import read_settings
from ggufsmith.checkpoint.adapter.settings import CONFIG_FILE
from ggufsmith.checkpoint.hub import cached_commit, locate, origin, snapshots_folder
from ggufsmith.checkpoint.model_names import repo_id
from ggufsmith.checkpoint.weight_files import adapter_files, model_files, names_in
from ggufsmith.errors import Error, TransientError, error_line, listed, warn
from ggufsmith.files import StrPath


def is_adapter(folder: Path) -> bool:
    """Some trainers save the base's config.json beside an adapter."""
    names = names_in(folder)
    if "config.json" not in names:
        return bool(adapter_files(names)) or CONFIG_FILE in names
    return bool(adapter_files(names)) and not model_files(folder, names)


def locate_base(adapter: Path) -> tuple[StrPath, str | None, Path]:
    """The base as the adapter names it, its revision, and its folder."""
    settings = read_settings(adapter)
    name = settings.get("base_model_name_or_path", str, "")
    try:
        if path := _base_folder(name, adapter):
            return path, None, path
        revision = settings.optional("revision", str) if repo_id(name) else None
        return name, *_revision_or_main(name, revision, adapter)
    except (Error, OSError) as error:
        inner = error if isinstance(error, Error) else Error(str(error))
        raise type(inner)(
            f"cannot open the adapter's base ({error_line(inner.cause, file=inner.file)})",
            f"name it yourself: ggufsmith convert BASE --lora {adapter}",
            file=adapter,
        ) from error


def base_at_hand(adapter: Path) -> Path | None:
    """Its base's folder, if that is here or in the Hugging Face cache. The Hub is not asked."""
    name = read_settings(adapter).get("base_model_name_or_path", str, "")
    with suppress(Error, OSError):
        if path := _base_folder(name, adapter):
            return path
        if (repo := repo_id(name)) and (commit := cached_commit(repo)):
            return snapshots_folder(repo) / commit
    return None


def _base_folder(name: str, adapter: Path) -> Path | None:
    if not name.isprintable() or not 0 < len(name) < 250:
        raise Error("base_model_name_or_path is not set")
    # The path is the training machine's, and the two folders are often copied side by side.
    last = name.replace("\\", "/").rstrip("/").rpartition("/")[2]
    nearby = [Path(name), adapter / name, adapter.absolute().parent / last]
    tried = nearby[: 1 if repo_id(name) and "/" in name else 3]
    return next((p for p in tried if (p / "config.json").exists() and not is_adapter(p)), None)


def _revision_or_main(name: str, revision: str | None, adapter: Path) -> tuple[str | None, Path]:
    """Some trainers put their own name where the base's revision belongs."""
    try:
        return revision, locate(name, revision, weights=False)
    except Error as error:
        if not revision or isinstance(error, TransientError):
            raise
    folder = locate(name, weights=False)
    warn(f"{adapter}: cannot find its base's revision {revision:.60}; using {name}'s main branch")
    return None, folder


def warn_of_unused_adapters(folder: Path, used: Path | None, source: str) -> None:
    """Nothing says whether a full model has the adapters that lie with it merged already."""
    found = [folder / CONFIG_FILE, *sorted(folder.glob(f"*/{CONFIG_FILE}"))]
    homes = [path.parent for path in found if path.exists()]
    homes += [folder] * (folder not in homes and bool(adapter_files(names_in(folder))))
    if not homes or (used and any(map(used.samefile, homes))):
        return
    places = listed([home.name + "/" for home in homes if home != folder])
    where, way_out = "beside it", f"add --lora {source if origin(folder) else folder}"
    if folder not in homes:
        where, way_out = f"in {places}", f"add --lora {homes[-1]}"
        way_out = "download that folder, and name it with --lora" if origin(folder) else way_out
    warn(
        f"{source}: holds a full model and an adapter {where}, which is taken to be merged "
        f"already; if it is not, {way_out}"
    )

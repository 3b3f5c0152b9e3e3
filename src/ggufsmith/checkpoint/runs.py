"""What a folder's model is called. A trainer's `my-run/checkpoint-16` is `my-run-step16`.

The step stays in the name, or the files of a run's checkpoints would all have the same one.
"""

import re
from pathlib import Path

from ggufsmith.checkpoint.hub import origin
from ggufsmith.files import expanded_path, real_path

# Of transformers, Ray, DeepSpeed, verl, torchtune, Megatron and others.
_NUMBERED = re.compile(
    r"(?:(?:checkpoint|ckpt|(?:global[-_])?step|iter)|(?P<epoch>epoch))[-_]?(?P<count>[0-9]{1,12})",
    re.IGNORECASE,
)
# These say what was saved, and not of which model.
_STAGE = re.compile(
    r"(?:checkpoint[-_])?(?:final|last|latest|best|merged)"
    r"(?:[-_](?:merged|model|checkpoint|adapter|16bit))*"
    r"|checkpoints?|ckpts?|actor|huggingface|hf|hf_model",
    re.IGNORECASE,
)
# Where people put a checkpoint that they have copied away from its run.
_NO_RUN = re.compile(
    r"|downloads|desktop|documents|models?|adapters|loras|tmp|data|mnt|content|workspace|working",
    re.IGNORECASE,
)


def folder_name(folder: Path) -> str:
    """A link keeps its own name; `.` and `..` have their folder's."""
    if found := origin(folder):
        return found.repo.rpartition("/")[2]
    whole = folder.absolute()
    if ".." in whole.parts:
        whole = real_path(whole) if whole.name == ".." else real_path(whole.parent) / whole.name
    run = whole
    steps = []
    while (numbered := _NUMBERED.fullmatch(run.name)) or _STAGE.fullmatch(run.name):
        if numbered:
            steps.append(f"-{'epoch' if numbered['epoch'] else 'step'}{int(numbered['count'])}")
        run = run.parent
    # A home folder's name is its owner's, which a published file should not give away.
    is_home = run.parent.name in ("home", "Users") or run == expanded_path("~")
    if run == whole or is_home or _NO_RUN.fullmatch(run.name):
        return whole.name
    return folder_name(run) + "".join(steps[:1])

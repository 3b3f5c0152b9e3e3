"""Which family a config.json means, going by `model_type`, `architectures` and `auto_map`."""

import re
from collections.abc import Sequence

from ggufsmith.arch.base import Architecture
from ggufsmith.arch.config import Config
from ggufsmith.arch.wrappers import WRAPPERS
from ggufsmith.errors import Error

# Saving writes the name of whatever class held the model.
_WRAPPING = re.compile(r"^(?:FSDP|DDP|Peft|DeepSpeed)+|WithValueHead$")
_ANY_FAMILY = re.compile(r"(?:Auto)?Model(?:ForCausalLM)?|OptimizedModule|\w*DataParallel")
_OTHER_HEAD = re.compile(r"For(?!Causal)[A-Z]|Classif|Reward|DoubleHeads")


def identify(
    config: Config, families: Sequence[type[Architecture]]
) -> tuple[type[Architecture], str | None]:
    """As in transformers, `model_type` decides. Also what that passes over, if anything."""
    classes = config.typed("architectures", (str, [(str, None)]))
    model_type = config.optional("model_type", str)
    saved = ((classes[0] if isinstance(classes, list) and classes else classes) or "")[:200]
    named = _WRAPPING.sub("", saved)
    if (named, model_type) in (
        (x.checkpoint_class, x.defaults["model_type"]) for x in WRAPPERS.values()
    ):
        named = ""  # the text model was taken out of its wrapper, and kept that name
    by_class = next((cls for cls in families if named in cls.checkpoint_classes), None)
    by_type = next((cls for cls in families if model_type in cls.model_types), None)
    if by_class and by_class.own_code:
        return by_class, None
    if (family := by_type or by_class) is None:
        wrappers = (wrapper.checkpoint_class for wrapper in WRAPPERS.values())
        known = ", ".join(sorted({*(cls.checkpoint_classes[0] for cls in families), *wrappers}))
        cause = f"unknown architecture {saved or model_type}"
        raise Error(cause, f"the known ones are {known}", file=config.source)
    usual = family.checkpoint_classes[0]
    if model_type and not by_type:
        raise Error(
            f"model_type is {model_type!r:.60}, which is not implemented, and is no {usual}",
            f'if the model is one, set model_type to "{family.model_types[0]}"',
            file=config.source,
        )
    way_out = f'if the folder holds a plain {family.name}, set architectures to ["{usual}"]'
    if _OTHER_HEAD.search(named) and by_class is not family:
        raise Error(
            f"{saved} has a head for classes, rewards or another task, which is not implemented",
            f"convert the language model that it was trained from; or, {way_out}",
            file=config.source,
        )
    code = config.typed("auto_map", (dict, list))  # an old list names only a tokenizer's
    has_code = isinstance(code, dict) and any(name.startswith("AutoModel") for name in code)
    if by_class is family or not named or _ANY_FAMILY.fullmatch(named):
        unrun = f"the code that auto_map names, which is never run: the model is a plain {usual}"
        return family, unrun if has_code and not family.own_code else None
    if has_code:
        cause = f"{saved} is the checkpoint's own code, named in auto_map, which is never run"
        raise Error(cause, way_out, file=config.source)
    # A bare model, saved without its head, is the same checkpoint when the head is tied.
    if named.endswith("Model") and usual.startswith(named.removesuffix("Model")):
        return family, None
    return family, f"whatever {saved} would change: model_type decides, and makes it a {usual}"

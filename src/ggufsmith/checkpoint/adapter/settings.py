"""A PEFT adapter's adapter_config.json. Each field is honoured, harmless, or refused by name."""

import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ggufsmith.arch.config import Config
from ggufsmith.arch.schema import meant
from ggufsmith.errors import Error, listed
from ggufsmith.quantities import release_of

CONFIG_FILE = "adapter_config.json"
MERGE_WITH_PEFT = "merge it with PEFT's merge_and_unload(), and convert what that saves"

HONOURED = frozenset({
    "alpha_pattern", "base_model_name_or_path", "ensure_weight_tying", "exclude_modules",
    "init_lora_weights", "layers_pattern", "layers_to_transform", "lora_alpha", "lora_bias",
    "modules_to_save", "peft_type", "peft_version", "r", "rank_pattern", "revision",
    "target_modules", "target_parameters", "task_type", "trainable_token_indices", "use_dora",
    "use_rslora",
})  # fmt: skip
# These shape the training, or say what the saved tensors show anyway. The last two lines are
# from early PEFT releases, ms-swift and Unsloth.
HARMLESS = frozenset({
    "astra_config", "auto_mapping", "bias", "corda_config", "eva_config", "fan_in_fan_out",
    "inference_mode", "loftq_config", "lora_dropout", "lora_ga_config", "megatron_config",
    "megatron_core", "monteclora_config", "qalora_group_size", "runtime_config", "velora_config",
    "merge_weights", "modules_to_tie", "target_modules_to_tie",
    "lora_dtype", "lorap_emb_lr", "lorap_lr_ratio", "swift_type", "unsloth_fixed",
})  # fmt: skip
PEFT_MERGES = ("kasa_config", "use_bdlora", "use_qalora")
# These depend on the prompt or add layers, so they amount to no change of the base's weights.
NOTHING_MERGES = ("alora_invocation_tokens", "arrow_config", "layer_replication")
_TYPES_THAT_NOTHING_MERGES = (
    "ADAPTION_PROMPT", "CARTRIDGE", "CPT", "MULTITASK_PROMPT_TUNING", "P_TUNING", "POLY",
    "PREFIX_TUNING", "PROMPT_TUNING", "XLORA",
)  # fmt: skip
_TASKS_WITH_ANOTHER_HEAD = ("QUESTION_ANS", "SEQ_CLS", "TOKEN_CLS")
# Other starts, such as PiSSA's, change the base as well, in a way that the adapter does not record.
_PLAIN_STARTS = ("none", "gaussian", "eva", "orthogonal", "mica", "nora")
_SWITCHES = ("ensure_weight_tying", "lora_bias", "use_dora", "use_qalora", "use_rslora")
_NAMES = ("exclude_modules", "layers_pattern", "modules_to_save", "target_modules")
_NUMBERS = (int, [int], None)
SCHEMA = {
    **dict.fromkeys(_SWITCHES, (bool, None)),
    **dict.fromkeys(_NAMES, (str, [str], None)),
    **dict.fromkeys(("base_model_name_or_path", "revision"), (str, None)),
    "target_parameters": ([str], None),
    "r": int,
    "lora_alpha": (int, float),
    "rank_pattern": ({"*": int}, None),
    "alpha_pattern": ({"*": (int, float)}, None),
    "init_lora_weights": (bool, str, None),
    "layers_to_transform": _NUMBERS,
    "trainable_token_indices": (*_NUMBERS, {"*": _NUMBERS}),
}
_MOST_SECONDS = 10  # for all patterns; a rank for each matrix of a 70B takes one


class AdapterSettings(Config):
    """Modules are named as in the model, such as `model.layers.0.self_attn.q_proj`."""

    def __init__(self, source: str, values: Mapping[str, Any]) -> None:
        super().__init__(source, values)
        self._compiled: dict[str, Any] = {}
        self._seconds = 0.0
        self._fault: Error | None = None

    @property
    def folder(self) -> Path:
        return Path(self.source).parent

    @property
    def start(self) -> bool | str:
        """How the factors were initialized. With False, at random."""
        start = self.values.get("init_lora_weights")
        return str(start).lower() if (switch := meant(start, bool)) is None else switch

    @property
    def is_from_peft_0_18(self) -> bool:
        """The first to record its version. It ties less than later ones, and turns some stacks."""
        return () < release_of(str(self.values.get("peft_version"))) <= (0, 18, 1)

    def check(self) -> None:
        def refuse(what: str, way_out: str) -> Error:
            return Error(f"an adapter with {what} cannot be merged here", way_out, file=self.source)

        kind, task = self.get("peft_type", str, "LORA").upper(), self.get("task_type", str, "")
        used = [name for name, value in self.values.items() if value]
        no_file = "no GGUF model can hold it, so run it with PEFT"
        if kind != "LORA":
            way_out = no_file if kind in _TYPES_THAT_NOTHING_MERGES else MERGE_WITH_PEFT
            raise refuse(f"peft_type {kind:.40}", way_out)
        if task in _TASKS_WITH_ANOTHER_HEAD:
            raise refuse(f"task_type {task}", "it classifies and writes no text; run it with PEFT")
        for name in used:
            if name in NOTHING_MERGES + PEFT_MERGES:
                raise refuse(name, MERGE_WITH_PEFT if name in PEFT_MERGES else no_file)
        if self.start not in (True, False, *_PLAIN_STARTS):
            start = self.values["init_lora_weights"]
            raise refuse(f"init_lora_weights {start:.40}", MERGE_WITH_PEFT)
        if unknown := [f"{name:.60}" for name in used if name not in HONOURED | HARMLESS]:
            way_out = f"delete what concerns only the training, or else {MERGE_WITH_PEFT}"
            raise refuse(f"the unknown {listed(unknown)}", way_out)

    def switch(self, name: str) -> bool:
        return self.get(name, bool, False)

    def rank(self, module: str) -> int:
        if (rank := int(self._patterned("r", "rank_pattern", module))) < 1:
            raise Error(f"the rank of {module} is {rank}", "fix it", file=self.source)
        return rank

    def scale(self, module: str) -> float:
        """What the product of a module's two factors is multiplied by."""
        rank, alpha = self.rank(module), self._patterned("lora_alpha", "alpha_pattern", module)
        return alpha / (math.sqrt(rank) if self.switch("use_rslora") else rank)

    def targets(self, module: str, is_linear: bool) -> bool:
        """Whether PEFT gives it a LoRA on loading. `is_linear` is not true of the head."""
        wanted = self.values.get("target_modules")
        if self._names("exclude_modules", module) or self.saves(module):
            return False
        if isinstance(wanted, str) and wanted.lower() == "all-linear":
            return is_linear
        if not self._names("target_modules", module):
            return False
        return isinstance(wanted, str) or module in (wanted or ()) or self._in_chosen_layer(module)

    def targets_parameter(self, name: str) -> bool:
        return self._names("target_parameters", name)

    def saves(self, module: str) -> bool:
        """Whether the adapter has a trained copy of it, or of a module that holds it."""
        return any(f".{name}." in f".{module}." for name in self._list("modules_to_save", str))

    def shares_with_head(self, field: str) -> bool:
        """Whether `ensure_weight_tying` takes effect for this field. PEFT goes by two names, so it
        leaves GPT-2's `wte` alone."""
        ends = ("embed_tokens", "lm_head")
        if not self.switch("ensure_weight_tying"):
            return False
        if self.is_from_peft_0_18:  # which ties no LoRA, and no head that is saved by its own name
            return field == "modules_to_save" and {*self._list(field, str)} & {*ends} == {ends[0]}
        if isinstance(self.values.get(field), str):
            return any(self._names(field, end) for end in ends)
        return any(name.rpartition(".")[2] in ends for name in self._list(field, str))

    def trained_tokens(self, module: str, is_embedding: bool) -> list[int]:
        field = "trainable_token_indices"
        ids = self.values.get(field)
        if not isinstance(ids, dict):
            return self._list(field, int) if is_embedding else []
        named = (name for name in ids if f".{module}".endswith(f".{name}"))
        return AdapterSettings(self.source, ids)._list(next(named, ""), int)

    def _names(self, field: str, module: str) -> bool:
        """A string is a pattern for the whole name, and a list holds endings."""
        if isinstance(pattern := self.values.get(field), str):
            return bool(self._match(field, pattern, "(?:{})$", module))
        return any(f".{module}".endswith(f".{name}") for name in self._list(field, str))

    def _in_chosen_layer(self, module: str) -> bool:
        if not (layers := self._list("layers_to_transform", int)):
            return True
        for pattern in self._list("layers_pattern", str) or ["[^.]*"]:
            form = r"(?:^|.*?\.)(?:{})\.(?P<layer>\d+)\."
            if found := self._match("layers_pattern", pattern, form, module):
                return int(found["layer"]) in layers
        return False

    def _patterned(self, name: str, patterns_name: str, module: str) -> float:
        """That of the first pattern that the module's name ends in."""
        patterns = self.section(patterns_name)
        form = r"(.*\.)?({})$"
        fitting = (p for p in patterns.values if self._match(patterns_name, p, form, module))
        pattern = next(fitting, None)
        value = self.get(name, float) if pattern is None else patterns.get(pattern, float)
        if not abs(value) < 1e9:
            raise Error(f"{pattern or name} is {value}", "fix it", file=self.source)
        return value

    def _match(self, field: str, pattern: str, form: str, module: str) -> Any:
        """A pattern is untrusted, and `re` has no way to stop one that backtracks for hours."""
        import regex

        if self._fault:  # the next module would wait as long for it
            raise self._fault
        started = time.thread_time()
        try:
            if (full := form.format(pattern)) not in self._compiled:
                counts = regex.findall(r"\{(\d{1,9})", pattern)  # these are unrolled
                if math.prod(max(1, int(count)) for count in counts) > 1000:
                    raise regex.error("too many repeats")
                self._compiled[full] = regex.compile(full)
            if self._seconds > _MOST_SECONDS:
                raise TimeoutError("the patterns take too long")
            return self._compiled[full].match(module, timeout=1)
        except (regex.error, TimeoutError, RecursionError, OverflowError, ValueError) as error:
            cause = f"cannot use {pattern:.80} in {field} ({error})"
            self._fault = Error(cause, "write the modules' names out", file=self.source)
            raise self._fault from error
        finally:
            self._seconds += time.thread_time() - started

    def _list(self, field: str, kind: type) -> list[Any]:
        """One item may stand for a list of it."""
        value = self.values.get(field)
        items = [] if value is None else value if isinstance(value, list) else [value]
        if any(type(item) is not kind for item in items):
            cause = f"{field} is {value!r:.60}, which is no list of {kind.__name__}"
            raise Error(cause, "fix it", file=self.source)
        return items

"""A checkpoint seen through its architecture's table, which makes it `Weights`."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from ggufsmith import arch
from ggufsmith.arch.base import Architecture
from ggufsmith.arch.registry import LAYOUTS
from ggufsmith.arch.table import Row
from ggufsmith.checkpoint.folder import Checkpoint
from ggufsmith.checkpoint.general import general_keys, generation_config, sampling_keys
from ggufsmith.checkpoint.names import bare, by_bare_name
from ggufsmith.checkpoint.packed.settings import method_of
from ggufsmith.checkpoint.tokenizer.pieces import MOST_TOKENS
from ggufsmith.checkpoint.tokenizer.source import read_source
from ggufsmith.checkpoint.tokenizer.vocabulary import configured_ids, read_vocabulary
from ggufsmith.container import BF16, F16, F32, FLOAT_TYPES, Bytes, Metadata, Tensor, Weights
from ggufsmith.container.types import MXFP4
from ggufsmith.errors import Error, Problems, listed
from ggufsmith.quantities import checked
from ggufsmith.text.keys import TOKENS, TYPE_COUNT


def as_weights(checkpoint: Checkpoint, layout: str = "stock") -> Weights:
    """Checks every name and shape, the tokenizer and the settings, and reports all it finds."""
    return _view(checkpoint, layout, map_tensors)


def as_outline(checkpoint: Checkpoint, layout: str = "stock") -> Weights:
    """The keys and shapes that the config and the tokenizer promise: for planning, not reading."""
    return _view(checkpoint, layout, expected_tensors)


def layout_of(file: Weights, checkpoint: Checkpoint) -> str:
    """The one whose name, and then whose tensors, the file shares."""

    def likeness(layout: str) -> tuple[bool, int]:
        architecture = arch.from_config(checkpoint.config, layout)
        named_alike = architecture.name == str(file.metadata.get("general.architecture"))
        return named_alike, -len(architecture.written_rows().keys() ^ file.tensors.keys())

    return max(LAYOUTS, key=likeness)


def _view(
    checkpoint: Checkpoint,
    layout: str,
    tensors_of: Callable[[Architecture, Checkpoint], dict[str, Tensor]],
) -> Weights:
    architecture = arch.from_config(checkpoint.config, layout)
    problems, tensors = Problems(), {}
    with problems:
        tensors = tensors_of(architecture, checkpoint)
    config = dict(checkpoint.config.values)
    with problems:
        sampling = sampling_keys(checkpoint)
        # An adapter's tokenizer comes without the base's generation settings beside it.
        generation = generation_config(checkpoint)
        if stop_ids := configured_ids(generation.values, "eos_token_id", generation.source):
            config |= {"eos_token_id": stop_ids} if checkpoint.adapter else {}
    with problems:
        if tensors:
            rows = tensors["token_embd.weight"].rows
            vocabulary = read_vocabulary(checkpoint.tokenizer_folder, config, rows)
        else:
            read_source(checkpoint.tokenizer_folder, config)
    problems.raise_any()
    metadata: Metadata = architecture.metadata() | {f"{architecture.name}.vocab_size": rows}
    metadata |= general_keys(checkpoint, tensors, vocabulary[TOKENS]) | sampling | vocabulary
    if token_types := tensors.get("token_types.weight"):
        metadata[TYPE_COUNT] = token_types.rows
    if checkpoint.embedder:
        metadata |= checkpoint.embedder.metadata()
    return Weights(checkpoint.source, metadata, tensors)


def map_tensors(architecture: Architecture, checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The tensors under their GGUF names; or one error with all that does not fit the table."""
    held = by_bare_name(checkpoint.tensors)
    rows = architecture.written_rows().values()
    problems: list[str] = []
    tensors: dict[str, Tensor] = {}
    for row in rows:
        if missing := [name for name in row.sources if bare(name) not in held]:
            problems += [f"{name} is missing" for name in missing]
            continue
        sources = [held[bare(name)] for name in row.sources]
        try:
            if other := {source.type for source in sources} - set(FLOAT_TYPES):
                raise ValueError(f"is stored as {other.pop()}")
            if any(0 in source.shape for source in sources):
                raise ValueError("is empty, as when DeepSpeed or FSDP saves without gathering")
            made = row.transform(*sources) if row.transform else sources[0]
            tensors[row.name] = replace(made, name=row.name)
            embedding = tensors.get("token_embd.weight", made)
            if mismatch := row.mismatch(made, embedding.shape[0]):
                raise ValueError(mismatch)
        except ValueError as error:
            problems.append(f"{' with '.join(row.sources)} {error}")

    claimed = {bare(name) for row in rows for name in row.sources}
    for name, tensor in held.items():
        if name not in claimed and not architecture.passes_over(name) and not _idle(tensor):
            problems.append(f"{tensor.name} is no part of {architecture.name}")
    if problems:
        raise Error(
            "the tensors do not fit config.json: "
            f"{listed(_one_of_each_kind_first(problems), 6, '; ')}",
            "use the config that they were saved with",
            file=checkpoint.source,
        )
    return dict(architecture.settled(tensors))


def expected_tensors(architecture: Architecture, checkpoint: Checkpoint) -> dict[str, Tensor]:
    config = checkpoint.config
    saved_as = config.get("dtype", str, config.get("torch_dtype", str, "float32"))
    type = {"float16": F16, "bfloat16": BF16}.get(saved_as, F32)
    vocabulary = checked(
        f"{config.source}: vocab_size", config.get("vocab_size", int), int, 1, MOST_TOKENS
    )

    def read(start: int, stop: int) -> Bytes:
        raise NotImplementedError("an outline has no weights")

    def outlined(row: Row) -> Tensor:
        if row.transform and not row.sources:  # it follows from the config, and tracing reads it
            return replace(row.transform(), name=row.name)
        is_packed = (
            len(row.shape) == 3 and method_of(config.section("quantization_config")) == "mxfp4"
        )
        return Tensor(row.name, row.shape_for(vocabulary), MXFP4 if is_packed else type, read)

    return {name: outlined(row) for name, row in architecture.written_rows().items()}


def _idle(tensor: Tensor) -> bool:
    """GPTQ's kernels save a bias of zeros for a layer that has none."""
    is_bias = tensor.name.endswith(".bias") and tensor.rows == 1
    return is_bias and not tensor.read(0, 1).any()


def _one_of_each_kind_first(problems: Iterable[str]) -> list[str]:
    """A fault that every layer has must not crowd out the others."""
    seen: dict[str, int] = {}
    ranked = []
    for problem in dict.fromkeys(problems):
        kind = "".join(c for c in problem.partition(" ")[2] if c.isalpha())
        seen[kind] = seen.get(kind, 0) + 1
        ranked.append((seen[kind], problem))
    return [problem for _, problem in sorted(ranked, key=lambda pair: pair[0])]

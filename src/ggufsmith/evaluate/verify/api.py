"""`verify`: the checks, from the cheapest to the dearest."""

from functools import partial
from typing import Any

from ggufsmith import arch
from ggufsmith.arch.adapted import ADAPTER
from ggufsmith.checkpoint.folder import open_checkpoint
from ggufsmith.checkpoint.gguf_files import find_gguf, require_gguf
from ggufsmith.checkpoint.tokenizer.check import PROBE_TEXTS
from ggufsmith.checkpoint.view import as_weights, layout_of
from ggufsmith.container import Weights, read_gguf, scalar
from ggufsmith.errors import Error, import_extra
from ggufsmith.evaluate.verify.embedding import check_embedder
from ggufsmith.evaluate.verify.identity import identify
from ggufsmith.evaluate.verify.keys import key_problems
from ggufsmith.evaluate.verify.releases import UPGRADE, is_early
from ggufsmith.evaluate.verify.report import Check, Report
from ggufsmith.evaluate.verify.text import check_text
from ggufsmith.files import StrPath
from ggufsmith.inputs import check_inputs_unchanged, tracking_inputs
from ggufsmith.progress import Progress, unwatched
from ggufsmith.runtime.backends import Placement

DEFAULT_TOKENS = 256
_TEXT = (
    "The ferry left at dawn, when the river was still grey and the gulls had not yet found it. "
    "Most of the passengers had made the crossing a thousand times, and they read or slept; only "
    "a child at the rail watched the far bank grow. Her grandfather explained that the bridge, "
    "begun in 1931 and abandoned four years later, would have made the trip in six minutes. "
    '"Then why did they stop?" she asked. He said that the money had run out, which was true, '
    "and that nobody had been in a hurry, which was not.\n\n"
) + "\n".join(PROBE_TEXTS)


@tracking_inputs()
def verify(
    model: StrPath,
    against: StrPath,
    *,
    revision: str | None = None,
    lora: StrPath | None = None,
    text: str | None = None,
    context: int | None = None,
    backend: str | None = None,
    threads: int | None = None,
    device: str | None = None,
    progress: Progress | None = None,
) -> Report:
    """Compare a GGUF file with a checkpoint as transformers runs it.

    The layers run on the first `context` tokens of `text`, which is repeated if it is too short,
    and on the numpy back end unless another is named. A difference is reported, not raised.
    """
    file = read_gguf(require_gguf(model))
    if scalar(file, "general.type", str) == ADAPTER:
        way_out = "merge it with `ggufsmith quantize BASE --lora`, and verify what that writes"
        raise Error("is an adapter, and verify needs a whole model", way_out, file=model)
    if lora is not None and find_gguf(lora):
        cause = "is a GGUF file, and verify compares with an adapter as PEFT runs it"
        raise Error(cause, "name the PEFT adapter that it was made from", file=lora)
    if context is not None and context < 1:
        raise Error(f"cannot compare {context} tokens", "give a context of 1 or more")
    for module in ("torch", "transformers"):
        import_extra(module, extra="verify", purpose="verify")
    from ggufsmith.evaluate.verify.layers import check_layers
    from ggufsmith.evaluate.verify.reference import Reference
    from ggufsmith.evaluate.verify.tokenizer import load_tokenizer

    progress = progress or unwatched
    checkpoint = open_checkpoint(against, revision, lora)
    expected = as_weights(checkpoint, layout_of(file, checkpoint))
    tokenizer, text = load_tokenizer(checkpoint), _TEXT if text is None else text
    ids = _ids(tokenizer, text, context, expected)
    reference = Reference(checkpoint)
    identity = identify(file, expected, checkpoint, partial(progress, "Comparing tensors"))
    checks = [
        Check.of("keys", key_problems(file, expected), "all agree with config.json"),
        *check_embedder(file, expected),
        *check_text(file, expected, tokenizer, text),
        *reference.checks(),
        *identity.checks,
    ]
    if obstacle := _incomparable(file, expected, len(ids)):
        checks.append(Check("layers", False, f"not run: {obstacle}"))
    else:
        placement = Placement(backend or (None if device else "numpy"), threads, device)
        phase = partial(progress, "Running layers")
        checks += check_layers(file, expected, reference, ids, placement, phase)
    check_inputs_unchanged()
    passed = all(check.passed for check in checks)
    # That its weights are the right ones is no conclusion about a file that fails otherwise.
    is_told = passed or not all(check.passed for check in identity.checks)
    conclusion = identity.conclusion if is_told else ""
    libraries = reference.description
    if not is_told and is_early():
        libraries += f"; to rule out a fault of this early transformers, {UPGRADE}"
    return Report(tuple(checks), passed and identity.proved, conclusion, libraries)


def _ids(tokenizer: Any, text: str, count: int | None, expected: Weights) -> list[int]:
    trained, rows = arch.from_weights(expected).context, expected.tensors["token_embd.weight"].rows
    if count and count > trained:
        raise Error(f"has a context of {trained:,} tokens", "compare no more", file=expected.source)
    count = count or min(DEFAULT_TOKENS, trained)
    ids = [id for id in tokenizer(text, verbose=False)["input_ids"] if id < rows]
    if not text or not ids:
        raise Error("the text to compare on is empty", "give another, or none")
    return (ids * -(-count // len(ids)))[:count]


def _incomparable(file: Weights, expected: Weights, tokens: int) -> str | None:
    """Why the file's layers cannot be put beside the checkpoint's, if they cannot."""
    try:
        found, wanted = arch.from_weights(file), arch.from_weights(expected)
        arch.trace(file)
    except Error as error:
        return str(error)
    sizes = (found.layers, found.width, file.tensors["token_embd.weight"].rows)
    if sizes != (wanted.layers, wanted.width, expected.tensors["token_embd.weight"].rows):
        return "the file has another depth, width or vocabulary"
    if bool(found.pooling) != bool(wanted.pooling):
        return "only one of the two is an embedding model"
    return f"the file's context is under {tokens} tokens" if found.context < tokens else None

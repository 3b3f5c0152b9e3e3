"""A text as chunks of tokens, cut as llama.cpp's tools cut it, so that figures compare."""

from collections.abc import Sequence

import numpy as np

from ggufsmith import arch
from ggufsmith.container import Weights
from ggufsmith.errors import Error
from ggufsmith.files import StrPath, read_text
from ggufsmith.runtime.backends import Indices
from ggufsmith.text.tokenizer import Tokenizer, opening_bos

DEFAULT_CONTEXT = 512
LEAST_CONTEXT = 4  # the second half of a shorter chunk holds no token and its successor


def chunk_length(weights: Weights, context: int | None = None) -> int:
    """`context`, or by default 512 tokens, if the model was trained on as many."""
    trained = arch.from_weights(weights).context
    length = min(DEFAULT_CONTEXT, trained) if context is None else context
    if not LEAST_CONTEXT <= length <= trained:
        way_out = f"choose a --context from {LEAST_CONTEXT} to {trained}"
        raise Error(f"cannot take chunks of {length} tokens", way_out, file=weights.source)
    return length


def read_chunks(
    weights: Weights,
    text: StrPath,
    context: int | None = None,
    most: int | None = None,
    adjustable: bool = False,
) -> Indices:
    """[chunks, context]: the first `most` whole chunks of a text file.

    `adjustable` says that the user's --context is the length of a chunk.
    """
    if most is not None and most < 1:
        raise Error(f"cannot take {most} chunks of {text}", "choose 1 or more")
    length, tokenizer = chunk_length(weights, context), Tokenizer(weights)
    return as_chunks(tokenizer, read_ids(tokenizer, text, length, adjustable), length)[:most]


def read_ids(
    tokenizer: Tokenizer, text: StrPath, length: int, adjustable: bool = False
) -> list[int]:
    """Of a text file that fills at least one chunk."""
    ids = tokenizer.encode(read_text(text, watch=False).removesuffix("\n"), parse_special=False)
    if len(ids) < length:
        cause = f"its {len(ids)} tokens do not fill one chunk of {length}"
        can_shorten = adjustable and len(ids) >= LEAST_CONTEXT
        way_out = "use a longer text" + f", or a --context of at most {len(ids)}" * can_shorten
        raise Error(cause, way_out, file=text)
    return ids


def as_chunks(tokenizer: Tokenizer, ids: Sequence[int], length: int) -> Indices:
    """Whole chunks only. Where the model expects a BOS, it takes the place of each first token."""
    chunks = np.array(ids[: len(ids) // length * length], np.int32).reshape(-1, length)
    if (bos := opening_bos(tokenizer)) is not None:
        chunks[:, 0] = bos
    return chunks

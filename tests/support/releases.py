"""For tests whose reference is a later release than the lowest that ggufsmith allows."""

from importlib.metadata import version

import pytest

from ggufsmith.quantities import release_of


def since(library, release, what):
    """A mark that skips under an earlier release. `what` is what that one does."""
    installed = version(library)
    is_earlier = release_of(installed) < release_of(release)
    return pytest.mark.skipif(is_earlier, reason=f"{library} {installed} {what}")


def granite_stacks():
    return since("transformers", "5.27", "has other names for Granite's experts")


def same_tokenizers():
    return since("transformers", "5.27", "builds this tokenizer otherwise")

"""The ggml back end: a graph lowered to ggml's, for GPUs and for ggml's own CPU kernels."""

from ggufsmith.runtime.backends.ggml.backend import GgmlBackend

__all__ = ["GgmlBackend"]

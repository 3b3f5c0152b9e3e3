"""The cpu back end: threaded vector kernels that multiply quantized weights as they are."""

from ggufsmith.runtime.backends.cpu.backend import CpuBackend, instruction_sets

__all__ = ["CpuBackend", "instruction_sets"]

"""The encoders of the IQ1, IQ2 and IQ3 types and of MXFP4, beside llama-quantize's.

    python benchmarks/codebooks.py MODEL.gguf IMATRIX.gguf

Both encode the same rows of a 16-bit model with the same importance, on one thread. The error is
each matrix's importance-weighted squared one, over its weights' size.
"""

import argparse
import ctypes
import time

import numpy as np

from common import native_tool, print_header, print_row
from ggufsmith.calibrate.imatrix import read_imatrix
from ggufsmith.container import read_gguf
from ggufsmith.container.types import CODEBOOK_TYPES, MXFP4
from ggufsmith.quant.codec import decode, encode, floats

ROWS, MATRICES = 32, 24


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("imatrix")
    options = parser.parse_args()
    tensors, ggml = read_gguf(options.model).tensors, ctypes.CDLL(native_tool("libggml-base.so"))
    every = [(tensors[n], i) for n, i in read_imatrix(options.imatrix).items() if i.ndim == 1]
    chosen = np.random.default_rng(0).choice(len(every), MATRICES, replace=False)
    samples = [(floats(every[i][0], 0, ROWS), every[i][1]) for i in chosen]

    def theirs(values, type, importance):
        stored = np.empty((len(values), type.row_bytes(values.shape[1])), np.uint8)
        sizes = map(ctypes.c_int64, (0, *values.shape))
        ggml.ggml_quantize_chunk(type.id, values.ctypes, stored.ctypes, *sizes, importance.ctypes)
        return stored

    def measure(encoder, type):
        start = time.perf_counter()
        stored = [encoder(values, type, importance) for values, importance in samples]
        seconds = time.perf_counter() - start
        errors = [
            (np.square(decode(own, type) - x) @ importance).sum() / (x**2 @ importance).sum()
            for own, (x, importance) in zip(stored, samples, strict=True)
        ]
        return seconds, np.mean(errors)

    print_header("Type", "Our error over theirs", "Times as fast")
    for type in (*CODEBOOK_TYPES, MXFP4):
        ggml.ggml_quantize_init(type.id)
        rounds = [[measure(encoder, type) for encoder in (encode, theirs)] for _ in range(3)]
        (our_time, our_error), (their_time, their_error) = np.median(rounds, 0)
        print_row(type, f"{our_error / their_error:.2f}", f"{their_time / our_time:.1f}")


if __name__ == "__main__":
    main()

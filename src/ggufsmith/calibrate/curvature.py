"""What an error in a matrix does to a model's predictions, to second order."""

import numpy as np

from ggufsmith.calibrate.products import add_covariance
from ggufsmith.container import Floats, Tensor, TensorType

# llama.cpp and the cpu back end round a product's inputs to these many levels on either side of
# zero, in blocks as long as the matrix's own.
_INPUT_LEVELS = 127
_BLOCK_LENGTHS = (32, 256)
# For each of its columns, an expert is taken to have seen this many usual tokens as well.
_PRIOR_VISITS = 0.25


class Curvature:
    """An error E in the matrix adds a KL divergence of about trace(G E H E') / 2 for each token.

    H is `columns`: the inputs' covariance, in which a token counts by how much its output matters.
    G is `rows`, the covariance of the outputs' gradients, over its trace (Kronecker factors:
    Martens and Grosse, 2015). Of an expert, or a matrix that is taller than wide, only G's diagonal
    is kept.
    """

    def __init__(self, tensor: Tensor, tokens: int, is_expert: bool = False) -> None:
        self.tensor, self.tokens = tensor, tokens
        self.visits = 0  # the tokens that reached it
        self._keeps_rows = tensor.rows <= tensor.width and not is_expert
        self.columns: Floats = np.zeros((tensor.width, tensor.width), np.float32)
        self.rows: Floats | None = None
        self.row_squares: Floats = np.zeros(tensor.rows, np.float32)
        self._input_losses = {n: 0.0 for n in _BLOCK_LENGTHS if tensor.width % n == 0}

    def add_product(self, x: Floats, gradient: Floats, x_gradient: Floats) -> None:
        """Some tokens' inputs, the gradient of their outputs, and that of the inputs."""
        self._add_columns(x * np.sqrt(np.vecdot(gradient, gradient))[:, None])
        self.row_squares += np.einsum("ti,ti->i", gradient, gradient)
        self.visits += len(x)
        if self._keeps_rows:
            if self.rows is None:
                self.rows = np.zeros((self.tensor.rows, self.tensor.rows), np.float32)
            add_covariance(self.rows, gradient)
        sample = np.s_[::8]  # a sum of so many terms needs few tokens
        for length in self._input_losses:
            steps = np.abs(x[sample]).reshape(-1, length).max(-1) / _INPUT_LEVELS
            slopes = x_gradient[sample].reshape(-1, length)
            noise = np.vdot(steps * steps / 12, np.vecdot(slopes, slopes))
            self._input_losses[length] += noise / 2 * len(x) / len(x[sample]) / self.tokens

    def add_lookup(self, gradient: Floats) -> None:
        """The gradient of the rows that some tokens read from an embedding."""
        self._add_columns(gradient)

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(np.trace(self.columns) + self.row_squares.sum()))

    def input_loss(self, type: TensorType) -> float:
        """The divergence that comes from rounding the inputs when the matrix has this type."""
        return float(self._input_losses.get(type.block_weights, 0))

    def _add_columns(self, vectors: Floats) -> None:
        add_covariance(self.columns, vectors * self.tokens**-0.5)


def curvatures_of(tensor: Tensor, tokens: int) -> list[Curvature]:
    """One for a matrix, and one for each expert of a stack."""
    return [Curvature(matrix, tokens, matrix is not tensor) for matrix in tensor.matrices()]


def shrink(experts: list[Curvature], same_inputs: bool) -> None:
    """Pull each H toward the whole stack's, which decides for an expert that few tokens reached.

    Where the experts' inputs are their own hidden units, only the size of that carries over.
    """
    pooled = np.zeros_like(experts[0].columns)
    for expert in experts:
        pooled += expert.columns
    if not same_inputs:
        pooled = np.diag(np.full(len(pooled), np.median(np.diag(pooled))))
    pooled *= _PRIOR_VISITS * len(pooled) / max(1, sum(expert.visits for expert in experts))
    for expert in experts:
        expert.columns += pooled

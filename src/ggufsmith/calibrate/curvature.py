"""What an error in a matrix does to a model's predictions, to second order."""

import numpy as np

from ggufsmith.calibrate.products import Covariance
from ggufsmith.container import Floats, Tensor, TensorType

# llama.cpp and the cpu back end round a product's inputs to these many levels on either side of
# zero, in blocks as long as the matrix's own.
_INPUT_LEVELS = 127
_BLOCK_LENGTHS = (32, 256)
# For each of its columns, an expert is taken to have seen this many of the stack's tokens as well.
_PRIOR_VISITS = 2
# A text's first tokens are attention sinks, and one can outweigh all the others a thousand times.
# In whatever stands for usual text, a token counts as at most this many median ones.
_MOST_SHARE = 20
# H must still protect the sinks, since every text has them: there, the excess counts to this power.
_EXCESS_POWER = 0.7


class Curvature:
    """An error E in the matrix adds a KL divergence of about trace(G E H E') / 2 for each token.

    H is `columns`: the inputs' covariance, in which a token counts by how much its output matters.
    G is `rows`, the covariance of the outputs' gradients, over its trace (Kronecker factors:
    Martens and Grosse, 2015). Of an expert, or a matrix that is taller than wide, only G's diagonal
    is kept.
    """

    def __init__(self, tensor: Tensor, tokens: int, is_expert: bool = False) -> None:
        self.tensor, self.tokens = tensor, tokens
        self.visits: float = 0  # the tokens that reached it
        self.weight = 1.0  # the share of H that counts toward a loss
        self._keeps_rows = tensor.rows <= tensor.width and not is_expert
        self.columns = Covariance(tensor.width)
        self.usual: Floats = np.zeros(tensor.width, np.float32)  # H's diagonal, without the excess
        self.importance: Floats = np.zeros(tensor.width, np.float32)  # as in an imatrix
        self.rows: Covariance | None = None
        self.row_squares: Floats = np.zeros(tensor.rows, np.float32)
        # Inputs that none of the above has seen, weighted as for `usual`.
        self.held_out: list[Floats] = []
        self._input_losses = {n: 0.0 for n in _BLOCK_LENGTHS if tensor.width % n == 0}

    def add_product(
        self, x: Floats, gradient: Floats, x_gradient: Floats, held_out: bool = False
    ) -> None:
        """Some tokens' inputs, the gradient of their outputs, and that of the inputs."""
        sizes, slopes = np.vecdot(x, x), np.vecdot(gradient, gradient)
        kept = self._add_columns(x, slopes, held_out)
        if held_out:
            return
        self.importance += np.einsum("ti,ti->i", x, x)
        self.visits += len(x)
        self.row_squares += np.einsum("ti,ti,t->i", gradient, gradient, kept * sizes)
        if self._keeps_rows:
            self.rows = self.rows or Covariance(self.tensor.rows)
            self.rows.add(gradient * np.sqrt(kept * sizes)[:, None])
        sample = np.s_[len(x) // 2 % 8 :: 8]  # a sum of so many terms needs few tokens
        for length in self._input_losses:
            steps = np.abs(x[sample]).reshape(-1, length).max(-1) / _INPUT_LEVELS
            by_block = x_gradient[sample].reshape(-1, length)
            noises = steps * steps / 12 * np.vecdot(by_block, by_block)
            noise = np.mean(kept[sample] * noises.reshape(len(kept[sample]), -1).sum(1))
            self._input_losses[length] += noise / 2 * len(x) / self.tokens

    def add_lookup(self, gradient: Floats, held_out: bool = False) -> None:
        """The gradient of the rows that some tokens read from an embedding."""
        self._add_columns(gradient, np.ones(len(gradient), np.float32), held_out)
        if not held_out and not self.importance.any():  # a tied head has counted these tokens
            self.visits += len(gradient)

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self.usual.sum() + self.row_squares.sum()))

    def input_loss(self, type: TensorType) -> float:
        """The divergence that comes from rounding the inputs when the matrix has this type."""
        return float(self._input_losses.get(type.block_weights, 0))

    def _add_columns(self, x: Floats, weights: Floats, held_out: bool) -> Floats:
        """Returns how much of each token's share is usual."""
        shares = np.vecdot(x, x) * weights
        most = _MOST_SHARE * np.median(shares[shares > 0]) if (shares > 0).any() else 1
        kept: Floats = np.minimum(1, most / np.maximum(shares, 1e-37)).astype(np.float32)
        weights = weights * np.float32(1 / self.tokens)
        if held_out:
            self.held_out.append(x * np.sqrt(weights * kept)[:, None])
        else:
            self.usual += np.einsum("ti,ti,t->i", x, x, weights * kept)
            self.columns.add(x * np.sqrt(weights * kept ** (1 - _EXCESS_POWER))[:, None])
        return kept


def curvatures_of(tensor: Tensor, tokens: int) -> list[Curvature]:
    """One for a matrix, and one for each expert of a stack."""
    return [Curvature(matrix, tokens, matrix is not tensor) for matrix in tensor.matrices()]


def shrink(experts: list[Curvature], same_inputs: bool) -> None:
    """Pull each H toward the whole stack's, which decides for an expert that few tokens reached.

    Where the experts' inputs are their own hidden units, only the size of that carries over.
    """
    width, visits = experts[0].tensor.width, max(1, sum(expert.visits for expert in experts))
    usual = np.sum([expert.usual for expert in experts], 0)
    if same_inputs:
        prior, pooled = _PRIOR_VISITS * width, np.zeros((width, width), np.float32)
        for expert in experts:
            pooled += expert.columns.upper
    else:  # which says nothing of any direction, so a little is enough
        prior, usual = width // 4, np.full_like(usual, np.median(usual))
        pooled = np.diag(usual)
    pooled *= prior / visits
    for expert in experts:
        np.add(expert.columns.upper, pooled, out=expert.columns.upper)
        # The prior shapes H, and leaves the expert about the weight that its own tokens gave it.
        own, expert.usual = expert.usual.sum(), expert.usual + usual * np.float32(prior / visits)
        expert.weight = max(0.1, float(own / max(expert.usual.sum(), 1e-37)))
        expert.visits += prior

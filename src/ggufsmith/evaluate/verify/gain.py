"""Evidence from the length of a row, since a change that only rescales rows keeps their order."""

import numpy as np

from ggufsmith.container import Floats
from ggufsmith.evaluate.verify.direction import row_dots


def excess_gains(error: Floats, wanted: Floats) -> np.ndarray:
    """By how much each row of the file is longer than the source's, or 0 if rounding explains it.

    Fitting a scale shrinks a row by about the square of its relative error. Chance adds a little.
    """
    sizes, products = row_dots(wanted, wanted), error * wanted
    gains = products.sum(1) / sizes
    squared_errors = row_dots(error, error) / sizes - gains**2
    chance = np.sqrt(row_dots(products, products)) / sizes
    return np.where(np.abs(gains) > 3 * squared_errors + 4 * chance + 1e-4, gains, 0)

"""The small linear program behind the upper bound on a loss's memory.

It is solved several times for each plan that is tried, and has a dozen variables. A general solver
would take longer to start than these few simplex steps take.
"""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_TOLERANCE = 1e-9
_MAX_PIVOTS = 50


def cheapest_cover(rows: Floats, costs: Floats, wanted: Floats) -> float:
    """The least `weights @ costs` for which `weights @ rows >= wanted`, with no negative weight.

    A column that no row has anything of is left out. The result is always the cost of a real
    cover, so rounding errors can only make it too high.
    """
    free = costs == 0
    columns = rows.any(0) & ~rows[free].any(0)
    if not columns.any():
        return 0.0
    # Scaled so that every row costs 1, and 1 of every column is wanted.
    gives = rows[~free][:, columns] / wanted[columns] / costs[~free, None]
    unit = gives.max(0).min()
    weights = _simplex(gives / unit) + _TOLERANCE**2
    return float(weights.sum() / (weights @ gives).min())


def _simplex(gives: Floats) -> Floats:
    """Maximises `x.sum()` under `gives @ x <= 1`, and returns the dual solution: the weights."""
    count, width = gives.shape
    table = np.zeros((count + 1, width + count + 1))
    table[:-1, :width], table[:-1, width:-1], table[:-1, -1] = gives, np.eye(count), 1
    table[-1, :width] = -1
    for _ in range(_MAX_PIVOTS):
        column = table[-1, :-1].argmin()
        if table[-1, column] > -_TOLERANCE:
            break
        row = (table[:-1, column] / np.maximum(table[:-1, -1], _TOLERANCE)).argmax()
        pivot = table[row] / table[row, column]
        table -= table[:, column, None] * pivot
        table[row] = pivot
    return np.maximum(table[-1, width:-1], 0)

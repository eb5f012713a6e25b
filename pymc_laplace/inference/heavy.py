"""Find directions in which the density falls far more slowly than a normal's, and rein them in.

Short chains never get far into such a tail, and nothing in their draws shows that they have not.
It comes with any coefficient that the data bound on one side only.
"""

import numpy as np

from pymc_laplace.inference.frames import Frame, Placed, Warped

# The search takes four densities for each coordinate, and inverts a matrix.
_LARGEST_SIZE = 300
# At this many sd a normal has fallen by 72, and a tail that matters by less than this.
_OUT, _LEAST_FALL = 12.0, 16.0
# A sinh that takes off sooner than this would distort the bulk.
_EARLIEST_KNEE = 1.2


class Reined(Frame):
    """Stretches some directions by a sinh on their heavy sides, and then applies another frame.

    `knees` say where the sinh takes off. They have a row for the negative and for the positive
    side of each column of `directions`, and are huge for a side that is left alone.
    """

    def __init__(self, outer: Frame, directions: np.ndarray, knees: np.ndarray) -> None:
        self.outer, self._directions, self._knees = outer, directions, knees[..., None]
        self._dual = np.linalg.pinv(directions)

    def place(self, z: np.ndarray) -> Placed:
        """Map standard points to the target's coordinates."""
        along = self._dual @ z
        knee = np.where(along < 0, self._knees[0], self._knees[1])
        bent = along / knee
        placed = self.outer.place(z + self._directions @ (knee * (np.sinh(bent) - bent)))

        def pull(gradient: np.ndarray) -> np.ndarray:
            gradient = placed.pull(gradient)
            extra = (np.cosh(bent) - 1) * (self._directions.T @ gradient) + np.tanh(bent) / knee
            return gradient + self._dual.T @ extra

        return Placed(placed.points, placed.log_jacobian + np.log(np.cosh(bent)).sum(axis=0), pull)


def _knees(falls: np.ndarray) -> np.ndarray:
    """Return the knees that take the place where a normal has fallen so far out to `_OUT`."""
    z, bent = np.sqrt(2 * falls.clip(0.1, _LEAST_FALL)), np.linspace(1, 6, 50)
    knees = z / np.interp(_OUT / z, np.sinh(bent) / bent, bent)
    return np.where(falls < _LEAST_FALL, np.maximum(knees, _EARLIEST_KNEE), 1e6)


def rein_in(target: Warped) -> Warped:
    """Return the target in a frame in which its long tails, if it has any, are short."""
    if target.size > _LARGEST_SIZE or target.streamed:
        return target
    # Each of the model's coordinates moves alone, and with the others following it.
    root = target.outward(np.eye(target.size))
    lines = np.hstack([np.linalg.pinv(root / np.abs(root).max(axis=1, keepdims=True)), root.T])
    lines /= np.linalg.norm(lines, axis=0)
    ends = target.density(_OUT * np.hstack([-lines, lines])).reshape(2, -1)
    falls = target.density(np.zeros((target.size, 1))) - ends
    least = falls.min(axis=0)
    chosen: list[int] = []
    for line in np.argsort(least)[: (least < _LEAST_FALL).sum()]:
        distinct = np.linalg.svdvals(lines[:, [*chosen, line]]).min() > 0.3
        chosen += [line] if distinct and len(chosen) < target.size else []
    if not chosen:
        return target
    frame = Reined(target.frame, lines[:, chosen], _knees(falls[:, chosen]))
    return Warped(target.target, frame)

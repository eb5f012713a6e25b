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
# An exponential falls twice as much at twice the distance; under this factor a tail is levelling.
_LEVELLING = 1.85
# Where the sinh takes off, in sd. Any sooner, and it makes walls where such a tail ends.
_KNEE = 2.0


class Reined(Frame):
    """Stretches some directions by a sinh on their heavy sides, and then applies another frame.

    `heavy` has a row for the negative and for the positive side of each column of `directions`.
    """

    def __init__(self, outer: Frame, directions: np.ndarray, heavy: np.ndarray) -> None:
        self.outer, self._directions, self._heavy = outer, directions, heavy[..., None]
        self._dual = np.linalg.pinv(directions)

    def place(self, z: np.ndarray) -> Placed:
        """Map standard points to the target's coordinates."""
        along = self._dual @ z
        bent = np.where(along < 0, self._heavy[0], self._heavy[1]) * along / _KNEE
        placed = self.outer.place(z + self._directions @ (_KNEE * (np.sinh(bent) - bent)))

        def pull(gradient: np.ndarray) -> np.ndarray:
            gradient = placed.pull(gradient)
            extra = (np.cosh(bent) - 1) * (self._directions.T @ gradient) + np.tanh(bent) / _KNEE
            return gradient + self._dual.T @ extra

        return Placed(placed.points, placed.log_jacobian + np.log(np.cosh(bent)).sum(axis=0), pull)


def rein_in(target: Warped) -> Warped:
    """Return the target in a frame in which its long tails, if it has any, are short."""
    if target.size > _LARGEST_SIZE or target.streamed:
        return target
    # Each of the model's coordinates moves alone, and with the others following it.
    root = target.outward(np.eye(target.size))
    lines = np.hstack([np.linalg.pinv(root / np.abs(root).max(axis=1, keepdims=True)), root.T])
    lines /= np.linalg.norm(lines, axis=0)
    rays, top = np.hstack([-lines, lines]), target.density(np.zeros((target.size, 1)))
    falls = top - target.density(_OUT * rays)
    if (falls < _LEAST_FALL).any():
        # Chains cope with an exponential tail, which a sinh would only turn into a wall.
        falls[falls > _LEVELLING * (top - target.density(_OUT / 2 * rays))] = np.inf
    falls = falls.reshape(2, -1)
    least = falls.min(axis=0)
    chosen: list[int] = []
    for line in np.argsort(least)[: (least < _LEAST_FALL).sum()]:
        distinct = np.linalg.svdvals(lines[:, [*chosen, line]]).min() > 0.3
        chosen += [line] if distinct and len(chosen) < target.size else []
    if not chosen:
        return target
    frame = Reined(target.frame, lines[:, chosen], falls[:, chosen] < _LEAST_FALL)
    return Warped(target.target, frame)

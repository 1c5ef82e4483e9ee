"""Sine and cosine as branch-free arithmetic, because calls into libm keep a loop from vectorising."""

import math
from collections.abc import Callable

import numpy as np
from numba import njit


def _make_series(term_count: int) -> Callable[[float], tuple[float, float]]:
    """Make a function that sums `term_count` terms of Taylor's series for the sine, and one more for the cosine."""
    sines = tuple((-1) ** k / math.factorial(2 * k + 1) for k in reversed(range(term_count)))
    cosines = tuple((-1) ** k / math.factorial(2 * k) for k in reversed(range(term_count + 1)))

    @njit(fastmath={"contract"}, error_model="numpy", forceinline=True)
    def evaluate_series(angle: float) -> tuple[float, float]:
        half_turns = np.rint(angle * (1 / math.pi))
        remainder = angle - half_turns * math.pi
        sign = 1.0 - 2.0 * abs(half_turns - 2.0 * np.rint(0.5 * half_turns))
        square = remainder * remainder
        sine = sines[0]
        cosine = cosines[0] * square + cosines[1]
        for k in range(1, term_count):
            sine = sine * square + sines[k]
            cosine = cosine * square + cosines[k + 1]
        return sign * remainder * sine, sign * cosine

    return evaluate_series


compute_sin_cos = _make_series(10)
"""The sine and cosine of an angle, within 1e-15 plus the angle's own rounding error."""
approximate_sin_cos = _make_series(6)
"""The same within 6e-8, which is ample for the dynamics: there they scale a 5,000th of the inertia."""

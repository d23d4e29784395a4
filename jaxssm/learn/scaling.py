"""Measure a scale for each coordinate, so that gradient methods do not depend on the data's units.

A coordinate's scale is the step that changes the objective by about half a nat. It comes from how the gradient responds
to small probes. A few coordinates are probed one by one. Many are probed in groups with random signs, which measures
the norms of the Hessian's rows. Sweeps of probes repeat until the scales stop changing much.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxssm.learn.coordinates import Chart
from jaxssm.learn.search import select

GROUPS = 8
PROBE = 0.03  # of the scale
MOST_SWEEPS = 8
MOST_CHANGE = 1e3  # of a scale in one sweep


class Probing(NamedTuple):
    scale: Any  # 0 for the coordinates that do not count
    gradient: Any  # at the centre
    curvature: Any  # each coordinate's response to its own probe; positive at a maximum
    squares: Any  # its squared responses to all probes
    probes: Any
    done: Any

    @classmethod
    def blank(cls, size: int, dtype: Any) -> Probing:
        zeros = np.zeros(size, dtype)
        return cls(zeros, zeros, zeros, zeros, np.int32(0), np.False_)

    def restart(self, chart: Chart, gradient: Array, count: Array) -> Probing:
        """Begin at a new centre, from the last scales or else from the sizes of the values."""

        def size(leaf: Any) -> Any:
            return (
                jnp.maximum(jnp.abs(leaf.value), 1e-3 * jnp.abs(leaf.value).max()) if leaf.constraint.has_units else 1.0
            )

        guess = chart.flat(size).astype(gradient.dtype) / jnp.sqrt(count)
        guess = jnp.where(guess > 0, guess, 1 / jnp.where(gradient == 0, 1, jnp.abs(gradient)))
        scale = jnp.where(chart.active, jnp.where(self.scale > 0, self.scale, guess), 0)
        return Probing.blank(len(scale), scale.dtype)._replace(scale=scale, gradient=jnp.where(scale > 0, gradient, 0))

    @property
    def _groups(self) -> Array:
        return jnp.clip(jnp.count_nonzero(self.scale), 1, GROUPS)

    @property
    def _signs(self) -> Array:
        """±1 for the coordinates of the group whose turn it is, and 0 elsewhere."""
        signs = np.random.default_rng(0).choice([-1, 1], len(self.scale)).astype(self.scale.dtype)
        return jnp.where(
            (self.scale > 0) & ((jnp.cumsum(self.scale > 0) - 1 - self.probes) % self._groups == 0), signs, 0
        )

    @property
    def point(self) -> Array:
        return PROBE * self.scale * self._signs

    def absorb(self, gain: Array, gradient: Array, rounding: Array) -> Probing:
        """Take in the objective's gain and its gradient at `point`."""
        signs = self._signs
        response = jnp.where(self.scale > 0, (self.gradient - gradient) * self.scale / PROBE, 0)
        # A probe that lands on a plateau, or outside the domain, was far too long whatever the gradient there says.
        drop = jnp.sum(self.gradient * self.point) - gain
        quadratic = drop < 0.1 + 100 * rounding + 2 * PROBE**2 * jnp.abs(response * signs).sum()
        response = jnp.where(quadratic & jnp.isfinite(response).all(), response, MOST_CHANGE * signs)
        curvature = jnp.where(signs != 0, response * signs, self.curvature)
        probed = self._replace(curvature=curvature, squares=self.squares + response**2, probes=self.probes + 1)

        one_by_one = jnp.count_nonzero(self.scale) <= GROUPS
        stiffness = jnp.where(one_by_one, jnp.abs(curvature), jnp.sqrt(probed.squares))
        inert = (stiffness == 0) & (self.gradient == 0)
        change = jnp.where(inert, 1, jnp.clip(stiffness**-0.5, 1 / MOST_CHANGE, MOST_CHANGE))
        settled = jnp.abs(jnp.log(change)).max() < jnp.where(one_by_one, np.log(50), np.log(10))
        scale = jnp.minimum(self.scale * change, jnp.finfo(change.dtype).max ** 0.5)
        done = settled | (probed.probes >= MOST_SWEEPS * self._groups)
        swept = probed._replace(scale=scale, squares=jnp.zeros_like(scale), done=done)
        return select(probed.probes % self._groups == 0, swept, probed)

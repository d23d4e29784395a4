"""Hamilton's switching autoregression."""

import itertools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxssm.core.checks import axis_sizes
from jaxssm.core.constraints import Positive, Real, Simplex
from jaxssm.core.covariance import Diagonal, Stationary
from jaxssm.core.data import Interface
from jaxssm.core.linalg import dot
from jaxssm.core.module import param
from jaxssm.emissions import Autoregressive
from jaxssm.models.hmm import HMM
from jaxssm.models.markov import MarkovModel

MOST_SUBSTATES = 1024


class SwitchingAutoregression(MarkovModel):
    """y_t − mean[z_t] = Σ_i ar[i] (y_{t−i} − mean[z_{t−i}]) + N(0, variance), from a stationary start (Hamilton, 1989).

    It runs as an HMM over the last p + 1 regimes, of which there may be at most 1,024 combinations. The likelihood is
    conditional on the first p values, and on the p values after a gap. Viterbi and samples give the current regime.

    Args:
        transition: (K, K).
        mean: (K,).
        ar: (p,).
        variance: A number.
    """

    transition: Any = param(Simplex(), "K K")
    mean: Any = param(Real(), "K")
    ar: Any = param(Real(), "p")
    variance: Any = param(Positive(), "")

    @classmethod
    def from_data(cls, y: Any, num_states: int = 2, lags: int = 1, *, lengths: Any = None, key: Any = 0) -> Self:
        """A start for `fit`, from the regimes of a Gaussian HMM."""
        plain = HMM.from_data(y, num_states, lengths=lengths, key=key, cov="tied")
        if plain.emission.channels != 1:
            raise ValueError(f"y has {plain.emission.channels} channels, but a switching autoregression takes 1")
        mean, variance = (leaf.squeeze(-1) for leaf in jax.tree.leaves(plain.emission))
        return cls(plain.transition, mean, np.zeros(lags, mean.dtype), variance[0])

    @property
    def initial(self) -> Stationary:
        return Stationary()

    @property
    def emission(self) -> Autoregressive:
        means = jnp.asarray(self.mean)[self._histories]
        bias = means[:, 0] - dot(means[:, 1:], self.ar)
        return Autoregressive(jnp.tile(self.ar, (len(bias), 1)), bias, Diagonal(jnp.full_like(bias, self.variance)))

    @property
    def _histories(self) -> np.ndarray:
        """(z_t, …, z_{t−p}) for each state of the chain."""
        return np.array(list(itertools.product(range(len(self.mean)), repeat=len(self.ar) + 1)))

    @property
    def _moves(self) -> Array:
        histories = self._histories
        follows = (histories[:, None, :-1] == histories[None, :, 1:]).all(2)
        return jnp.where(follows, jnp.asarray(self.transition)[histories[:, :1], histories[:, 0]], 0)

    @property
    def _substates(self) -> int:
        return len(self.mean) ** len(self.ar)

    def _interface(self) -> Interface:
        sizes = axis_sizes(self)
        if not sizes["p"] or sizes["K"] * self._substates > MOST_SUBSTATES:
            raise ValueError(
                f"{sizes['K']} regimes and {sizes['p']} lags: there must be a lag, "
                f"and regimes ** (lags + 1) at most {MOST_SUBSTATES}"
            )
        return Interface(channels=1, inputs=0, pattern=sizes["K"])  # each history can go on in K ways

    def _floors(self, floor: Array) -> dict[str, Array]:
        return {"variance": floor[0]}

"""Transitions of an HMM beyond a plain matrix."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxssm.core.constraints import Real
from jaxssm.core.linalg import einsum, reduce_axis, safe_log
from jaxssm.core.module import Module, param, static
from jaxssm.core.statistics import weighted_sum


class Logistic(Module):
    """Transitions driven by inputs: row j is the softmax over k of weights[j, k] @ inputs + bias[j, k].

    Args:
        weights: (K, K, u). In a fit the diagonal is the reference, and keeps its values, as does that of `bias`.
        bias: (K, K).
        allowed: An optional (K, K) boolean mask of the moves that can happen. It must include the diagonal.
    """

    weights: Any = param(Real(), "K K u")
    bias: Any = param(Real(), "K K")
    allowed: Any = static(default=None)

    def __post_init__(self) -> None:
        if self.allowed is not None:
            allowed = np.asarray(self.allowed, bool)
            if allowed.shape != np.shape(self.bias) or not allowed.diagonal().all():
                raise ValueError(
                    f"allowed must have the shape of bias, {np.shape(self.bias)}, and be True on its diagonal"
                )
            self.__dict__["allowed"] = tuple(map(tuple, allowed.tolist()))
        super().__post_init__()

    @classmethod
    def from_matrix(cls, matrix: Any, num_inputs: int) -> Logistic:
        """The transitions that equal a matrix whatever the inputs. Its zeros stay impossible."""
        matrix = np.asarray(matrix, float)
        if not matrix.diagonal().all():
            raise ValueError(
                "logistic transitions are measured against staying, so the matrix can have no 0 on its diagonal"
            )
        bias = np.log(np.where(matrix > 0, matrix / matrix.diagonal()[:, None], 1))
        return cls(np.zeros((*matrix.shape, num_inputs)), bias, None if matrix.all() else matrix > 0)

    def matrices(self, inputs: Array) -> Array:
        """(T, K, K): entry t is the transition into the step with row t of the inputs."""
        logits = einsum("tu,jku->tjk", inputs, self.weights) + self.bias
        logits = logits if self.allowed is None else jnp.where(np.array(self.allowed), logits, -jnp.inf)
        odds = jnp.exp(logits - reduce_axis(jnp.maximum, jax.lax.stop_gradient(logits), 2)[..., None])
        return odds / reduce_axis(jnp.add, odds, 2)[..., None]

    def _fixed(self) -> dict[str, np.ndarray]:
        fixed = np.eye(len(self.bias), dtype=bool) | ~np.array(self.allowed or True)
        return {"bias": fixed, "weights": np.broadcast_to(fixed[..., None], np.shape(self.weights))}

    def _expected_log_prob(self, sequence: tuple[Array, Array]) -> Array:
        inputs, pairs = sequence
        return weighted_sum(pairs, safe_log(self.matrices(inputs)))

    def _renumbered(self, order: np.ndarray) -> Logistic:
        both = np.ix_(order, order)
        return Logistic(self.weights[both], self.bias[both], self.allowed and np.array(self.allowed)[both])


def banded(num_states: int, below: int = 1, above: int = 1, stay: float = 0.9) -> np.ndarray:
    """A transition matrix that moves at most `below` states down or `above` states up. A fit keeps its zeros."""
    if not 0 <= stay <= 1:
        raise ValueError(f"stay is {stay}, but must be a probability")
    jump = np.arange(num_states) - np.arange(num_states)[:, None]
    moves = (jump >= -below) & (jump <= above) & (jump != 0)
    leaving = (1 - stay) * moves / np.maximum(moves.sum(1, keepdims=True), 1)
    return leaving + np.diag(1 - leaving.sum(1))


def left_to_right(num_states: int, stay: float = 0.9, skip: int = 0) -> np.ndarray:
    """A transition matrix that only stays or moves on, past at most `skip` states."""
    return banded(num_states, 0, 1 + skip, stay)


def stationary_distribution(transition: Array) -> Array:
    """The π with π A = π. It is solved from the rates of leaving, which keep their digits where 1 − A_kk does not."""
    eye = jnp.eye(len(transition), dtype=transition.dtype)
    moves = transition * (1 - eye)
    balance = (moves - eye * moves.sum(1, keepdims=True)).T
    solution = jnp.linalg.solve(balance.at[-1].set(1), eye[-1])
    return jnp.where(solution < 0, solution - jax.lax.stop_gradient(solution), solution)

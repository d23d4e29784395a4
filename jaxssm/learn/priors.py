"""Priors for `fit(..., prior={path: prior})`, which then finds the mode of the posterior.

Log priors leave out their normalising constants. A conjugate prior is a few imagined observations, so it joins the
statistics of the E-step.
"""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxssm.core import covariance
from jaxssm.core.checks import check_values
from jaxssm.core.constraints import Covariance, Interval, Positive, Real, Simplex
from jaxssm.core.linalg import safe_log
from jaxssm.core.module import Module, is_within, param, parameters, part, static
from jaxssm.core.regression import Regression
from jaxssm.core.statistics import Counts, Statistic, Sums, weighted_sum

AT_LEAST_ONE = Interval(1, float(np.finfo(np.float32).max))  # below 1 the density is unbounded, and has no mode


class Prior(Module):
    _domain: ClassVar[type[Real]]

    def _term(self, model: Any, path: str) -> Statistic:
        raise NotImplementedError

    def _applies_to(self, leaves: list[Any], path: str) -> bool:
        return [leaf.path for leaf in leaves] == [path] and isinstance(leaves[0].constraint, self._domain)


class Dirichlet(Prior):
    """On `initial`, `transition` or other probabilities.

    `concentration` is at least 1, and is broadcast to the field.
    """

    concentration: Any = param(AT_LEAST_ONE)
    _domain: ClassVar[type[Real]] = Simplex

    def _counts(self, size: int) -> Any:
        return self.concentration - 1

    def _term(self, model: Any, path: str) -> Statistic:
        probs = part(model, path)
        return Counts((path,), jnp.where(probs == 0, 0, jnp.broadcast_to(self._counts(probs.shape[-1]), probs.shape)))


class Sticky(Prior):
    """On `transition`: a Dirichlet prior with `stickiness` more counts of staying in each state."""

    stickiness: Any = param(Positive(zero=True))
    concentration: Any = param(AT_LEAST_ONE, default=1.0)
    _domain: ClassVar[type[Real]] = Simplex
    _term = Dirichlet._term  # type: ignore[assignment]

    def _counts(self, size: int) -> Any:
        return self.concentration - 1 + self.stickiness * jnp.eye(size, dtype=self.stickiness.dtype)


class Gamma(Prior):
    """On a positive field, such as a Poisson `rate`. `shape` is at least 1."""

    shape: Any = param(AT_LEAST_ONE)
    rate: Any = param(Positive(zero=True))
    _domain: ClassVar[type[Real]] = Positive

    def _term(self, model: Any, path: str) -> Statistic:
        return Sums((path,), self, _log_gamma)


class Beta(Prior):
    """On probabilities of single events, such as a Bernoulli's `probs`. `a` and `b` are at least 1."""

    a: Any = param(AT_LEAST_ONE)
    b: Any = param(AT_LEAST_ONE)
    _domain: ClassVar[type[Real]] = Interval

    def _term(self, model: Any, path: str) -> Statistic:
        return Sums((path,), self, _log_beta)


class NormalInverseWishart(Prior):
    """On a Gaussian emission, for each state: cov ~ InverseWishart(scale, dof) and mean ~ N(`mean`, cov / `count`).

    A diagonal covariance has, for each channel, the one-dimensional prior with the diagonal of `scale`.
    """

    mean: Any = param(Real(), "m")
    count: Any = param(Positive(zero=True), "")
    scale: Any = param(Covariance(), "m m")
    dof: Any = param(Positive(zero=True), "")

    def _applies_to(self, leaves: list[Any], path: str) -> bool:
        return {leaf.path[len(path) :].split(".")[1] for leaf in leaves if leaf.path != path} == {"mean", "cov"}

    def _term(self, model: Any, path: str) -> Statistic:
        family = part(model, path)
        error, ones = self.mean - family.mean, jnp.ones_like(family.mean)
        scale = covariance.full(self.scale, error.shape[-1])
        if covariance.is_diagonal(family.cov):
            count, ee = ones * (self.dof + 3), jnp.diagonal(scale) + self.count * error**2
        else:
            count, ee = (
                ones[..., 0] * (self.dof + len(scale) + 2),
                scale + self.count * error[..., None] * error[..., None, :],
            )
        xx = jnp.full((*count.shape, 1, 1), self.count)
        return Regression.of(family, ("mean", "cov"), count, xx, self.count * error[..., None], ee).under(path)


class LogPrior(Module):
    """All the priors of one fit, as a function of the model."""

    priors: Any = None
    functions: tuple[Callable[[Any], Array], ...] = static(default=())

    @classmethod
    def of(cls, given: Any, model: Any) -> LogPrior:
        """From None, a dict of priors by path, a function of the model, or a list of those."""
        items = given if isinstance(given, list | tuple) else [] if given is None else [given]
        if not all(isinstance(item, Mapping) or callable(item) for item in items):
            raise ValueError(
                f"prior is {given!r}, but must be a dict from paths to priors, a function of the model, "
                "or a list of those"
            )
        priors = {path: prior for item in items if isinstance(item, Mapping) for path, prior in item.items()}
        for path, prior in priors.items():
            leaves = [leaf for leaf in parameters(model) if is_within(leaf.path, path)]
            if not leaves:
                raise ValueError(
                    f"prior has the unknown path {path!r}. The model's parameters are: "
                    f"{', '.join(leaf.path for leaf in parameters(model))}"
                )
            if not isinstance(prior, Prior) or not prior._applies_to(leaves, path):
                raise ValueError(
                    f"{type(prior).__name__} is not a prior for {path}. A function of the model can be any prior"
                )
            check_values(prior)
        return cls(priors, tuple(item for item in items if callable(item)))

    def __bool__(self) -> bool:
        return bool(self.priors or self.functions)

    def __call__(self, model: Any) -> Any:
        return sum(term.expected_log_prob(model) for term in self._terms(model)) + self.of_functions(model)

    def of_functions(self, model: Any) -> Any:
        return sum(jnp.sum(function(model)).astype(jax.tree.leaves(model)[0].dtype) for function in self.functions)

    def join(self, model: Any, statistics: list[Statistic]) -> tuple[list[Statistic], list[str]]:
        """The terms of Q with the priors added, and the paths under which that leaves no closed form."""
        terms, rest = {(type(term), term.paths): term for term in statistics}, []
        for term in self._terms(model):
            if (key := (type(term), term.paths)) in terms:
                terms[key] += term
            else:
                rest.append(term)
        return [*terms.values(), *rest], [""] if self.functions else [path for term in rest for path in term.touched]

    def _terms(self, model: Any) -> list[Statistic]:
        return [prior._term(model, path) for path, prior in (self.priors or {}).items()]


def _log_gamma(value: Array, prior: Gamma) -> Array:
    return weighted_sum(jnp.where(value == 0, 0, prior.shape - 1), safe_log(value)) - jnp.sum(prior.rate * value)


def _log_beta(value: Array, prior: Beta) -> Array:
    inside = (value > 0) & (value < 1)
    return weighted_sum(inside * (prior.a - 1), safe_log(value)) + weighted_sum(
        inside * (prior.b - 1), safe_log(1 - value)
    )

"""What a fit returns."""

import dataclasses
import functools
import math
import warnings
from typing import Any

import numpy as np

from jaxssm.core.constraints import Covariance, entry_name
from jaxssm.core.module import parameters, with_values
from jaxssm.learn import uncertainty
from jaxssm.learn.coordinates import Chart, count_free
from jaxssm.learn.problem import Problem

SUMMARY_ROWS = 60
SUMMARY_ERRORS = 300  # free parameters up to which a summary computes standard errors unasked


class FitWarning(UserWarning):
    """A fit did not converge, or its result is degenerate."""


class _Text(str):
    def __repr__(self) -> str:
        return str(self)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class FitResult:
    """The fitted model, and how far it can be trusted.

    Attributes:
        model: The best model found.
        log_likelihood: Its log-likelihood, summed over the sequences.
        history: The log-likelihood, plus the log prior if there is one, at the start and after each iteration.
        status: "converged", "max_iter", "stalled" or "interrupted".
        notes: A sentence for each degeneracy, such as an empty state or a collapsed variance.
        passes: The number of passes over the data.
        restart_log_likelihoods: Where each start ended, the given one first.
    """

    model: Any
    log_likelihood: float
    history: np.ndarray
    status: str
    notes: tuple[str, ...]
    passes: int
    restart_log_likelihoods: np.ndarray
    _problem: Problem
    _fitted: Any

    @property
    def converged(self) -> bool:
        return self.status == "converged"

    @property
    def iterations(self) -> int:
        return len(self.history) - 1

    @property
    def num_parameters(self) -> int:
        """Degrees of freedom: frozen entries, structural zeros, sums to 1 and symmetry do not count."""
        return count_free(self._fitted, self._problem.goal.freedom)

    @property
    def num_observations(self) -> int:
        """The steps with at least one observed value."""
        return int(self._problem.source.extent.steps)

    @property
    def aic(self) -> float:
        return 2 * self.num_parameters - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        return math.log(self.num_observations) * self.num_parameters - 2 * self.log_likelihood

    def standard_errors(self) -> Any:
        """Standard errors shaped like the model, from the exact Hessian.

        A frozen entry has 0. One that is at a boundary or not identified has NaN, and a warning says which.
        """
        errors, reasons = self._uncertainty
        lacking = [
            f"{path} ({' or '.join(sorted(kinds))})" for path, why in reasons.items() if (kinds := set(why.flat) - {""})
        ]
        if lacking:
            warnings.warn(
                f"some entries have no standard error, and are NaN: {', '.join(lacking)}", FitWarning, stacklevel=2
            )
        zeros = {leaf.path: np.zeros_like(leaf.value) for leaf in parameters(self._fitted)}
        return self._problem.deliver(with_values(self._fitted, zeros | errors))

    def summary(self, rows: int = SUMMARY_ROWS, errors: bool | None = None) -> str:
        """A table of up to `rows` free parameters. By default it has standard errors if there are at most 300."""
        with_errors = self.num_parameters <= SUMMARY_ERRORS if errors is None else errors
        freedom, table = self._problem.goal.freedom, []
        for leaf in Chart(self._fitted, freedom).leaves:
            mask = freedom.masks[leaf.path]
            for index in map(tuple, np.argwhere(np.tril(mask) if isinstance(leaf.constraint, Covariance) else mask)):
                error = (
                    self._uncertainty.reasons[leaf.path][index] or f"{self._uncertainty.errors[leaf.path][index]:.4g}"
                    if with_errors
                    else ""
                )
                table.append((entry_name(leaf.path, index), f"{leaf.value[index]:.6g}", error))
        shown = [("parameter", "estimate", "std. error" * with_errors), *table[:rows]]
        widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
        lines = [
            f"{name:<{widths[0]}}  {value:>{widths[1]}}  {error:>{widths[2]}}".rstrip() for name, value, error in shown
        ]
        return _Text(
            "\n".join(
                [
                    f"{type(self.model).__name__}: {self.status} after {self.iterations} iterations",
                    f"log-likelihood {self.log_likelihood:.4f}   AIC {self.aic:.2f}   BIC {self.bic:.2f}",
                    f"{self.num_observations} observations, {self.num_parameters} free parameters",
                    "",
                    lines[0],
                    "-" * (sum(widths) + 4),
                    *lines[1:],
                    *[f"... and {len(table) - rows} more"] * (len(table) > rows),
                    *(f"Note: {note}." for note in self.notes),
                ]
            )
        )

    def __repr__(self) -> str:
        notes = f", notes={list(self.notes)}" if self.notes else ""
        return (
            f"FitResult({type(self.model).__name__}, log_likelihood={self.log_likelihood:.4f}, "
            f"status={self.status!r}, iterations={self.iterations}{notes})"
        )

    @functools.cached_property
    def _uncertainty(self) -> uncertainty.Uncertainty:
        with self._problem.scope():
            return uncertainty.estimate(self._problem, self._fitted)

"""What the boundary and the fitters need of a model. They know no concrete one."""

from typing import Any, Self

from jax import Array

from jaxssm.core.data import Interface
from jaxssm.core.module import Module
from jaxssm.core.sequences import Sequence
from jaxssm.core.statistics import Freedom, Statistic


class Fittable(Module):
    """A model with a log-likelihood. The methods that take a `Sequence` see one, and are batched by `vmap`."""

    def _interface(self) -> Interface:
        """Check the model's shapes, and say what data it takes."""
        return Interface()

    def _check_concrete(self) -> None:
        """Checks of the values beyond each field's own domain."""

    def _log_likelihood(self, sequence: Sequence) -> Array:
        raise NotImplementedError

    def _log_normalizers(self, sequence: Sequence) -> Array | None:
        """Lets `fit` name the step at which the data became impossible."""
        return None

    def _started(self, y: Any, inputs: Any, lengths: Any) -> Self:
        """The model with a starting value for each parameter that was left unset."""
        return self

    def _fixed(self) -> dict[str, Any]:
        """Masks of the entries that the model's structure freezes."""
        return {}

    def _lasting_pattern(self, freedom: Freedom) -> Any:
        """The `pattern` of the interface, for only those zeros that a fit cannot change."""
        return None

    def _floors(self, floor: Array) -> dict[str, Array]:
        """The least variance for each field that could collapse, given one for each channel."""
        return {}

    def _runaway(self, free: frozenset[str]) -> tuple[frozenset[str], frozenset[str], str] | None:
        """If a fit has run off to an infinite likelihood: the leaves to hold, those to fit last, and a note."""
        return None

    def _no_maximum(self, freedom: Freedom) -> str | None:
        """Why a fit that ends here has not found a maximum, whatever its gradient says."""
        return None

    def _obstacle_to_em(self, free: frozenset[str]) -> str | None:
        return f"{type(self).__name__} has no EM"

    def _retains_data(self) -> bool:
        """Whether some term of Q has no sufficient statistics, so that EM must keep the data in one place."""
        return False

    def _expectations(self, sequence: Sequence) -> tuple[Array, list[Statistic]]:
        """The E-step: the log-likelihood, and statistics that add up over sequences."""
        raise NotImplementedError

    def _regimes(self) -> int | None:
        """The number of discrete states, if starts can come from clustering the steps. The methods below then apply."""
        return None

    def _has_mixtures(self) -> bool:
        """Whether the states hide discrete components of their own."""
        return False

    def _features(self, y: Any, inputs: Any) -> Any:
        """What to cluster: a NumPy array with a row for each step."""
        return y

    def _arranged(self, labels: Any, y: Any, position: Any, rng: Any) -> Any:
        """A guess at each step's state, renumbered to suit the model. `position` runs from 0 to 1 in each sequence."""
        return labels

    def _needs_whole_sequences(self) -> bool:
        """Whether a piece from the middle of a sequence cannot stand in for a sequence."""
        return False

    def _expectations_given(self, sequence: Sequence, weights: Array) -> list[Statistic]:
        """The statistics if each step were in each state with these probabilities."""
        raise NotImplementedError

    def _state_probs(self, sequence: Sequence) -> Array:
        """(T, K) given all the data, and 0 in the padding."""
        raise NotImplementedError

    def _ordered(self) -> Self:
        """The same model with its states in a canonical order."""
        return self

"""The hidden Markov model."""

from collections.abc import Iterator
from typing import Any, Self

import jax
import numpy as np
import scipy
from jax import Array

from jaxssm.core.arrays import first_true, to_numpy
from jaxssm.core.checks import axis_sizes
from jaxssm.core.constraints import Simplex
from jaxssm.core.covariance import Stationary
from jaxssm.core.data import Fault, Interface, shared_inputs
from jaxssm.core.linalg import dot, safe_log
from jaxssm.core.module import Parameter, param, parameters, with_values
from jaxssm.core.sequences import Sequence
from jaxssm.core.statistics import Counts, Freedom, Retained, Statistic, Sums, weighted_sum
from jaxssm.emissions import Emission, Gaussian, Product
from jaxssm.emissions.base import width_of
from jaxssm.hmm import results
from jaxssm.hmm.band import bandwidth
from jaxssm.learn import starts
from jaxssm.models.markov import MarkovModel, in_blocks
from jaxssm.models.transitions import Logistic, banded


class HMM(MarkovModel):
    """A hidden Markov model with K states.

    Args:
        initial: (K,) the probabilities of the first state, or `Stationary()`.
        transition: (K, K) with entry [j, k] the probability that state k follows state j; (T − 1, K, K) if it varies in
            time; or a `transitions.Logistic`.
        emission: A family from `jaxssm.emissions`.
    """

    initial: Any = param(Simplex(), "K")
    transition: Any = param(Simplex(), "K K", shorter=1)
    emission: Emission

    @classmethod
    def from_data(
        cls,
        y: Any,
        num_states: int,
        emission: Any = Gaussian,
        *,
        inputs: Any = None,
        lengths: Any = None,
        initial: Any = None,
        transition: Any = None,
        key: Any = 0,
        **options: Any,
    ) -> Self:
        """A start for `fit`: the best of several clusterings of the steps, after a few iterations of EM on each.

        Args:
            y: The data, as for any other method.
            num_states: K.
            emission: A family's class; a list of them, as for `Product.pooled`; or an instance, whose structure is
                kept.
            inputs: Inputs for the emission or the transitions.
            lengths: The real steps of each sequence in a padded batch.
            initial: `Stationary()`, or probabilities whose zeros are kept.
            transition: The class `transitions.Logistic`, an instance of it, or a matrix whose zeros are kept.
            key: A seed or JAX random key. The same one gives the same start.
            **options: For the family's `pooled`, such as `cov="diagonal"`, `lags=2` or `components=3`.
        """
        if not isinstance(num_states, int | np.integer) or num_states < 1:
            raise ValueError(f"num_states is {num_states!r}, but must be a whole number of at least 1")
        sample = starts.Sample.of(y, inputs, lengths)
        if isinstance(emission, list | tuple):
            if options:
                raise ValueError(
                    f"with a list of families, give {list(options)} to one of them as (class, columns, options)"
                )
            emission, options = Product, {"families": emission}
        if not hasattr(emission, "pooled"):
            raise ValueError(f"emission is {emission!r}, but must be a family such as jaxssm.emissions.Poisson")
        if not isinstance(emission, Emission):
            emission = emission.pooled(*sample.rows(everything=True), num_states, **options)
        sticky = banded(num_states, num_states, num_states, stay=0.5 + 0.5 / num_states)
        if transition is Logistic:
            transition = Logistic.from_matrix(sticky, width_of(sample.rows()[1], Logistic))
        uniform = np.full(num_states, 1 / num_states)
        template = cls(uniform if initial is None else initial, sticky if transition is None else transition, emission)
        return starts.from_clusters(template, sample.data, key)

    @property
    def num_states(self) -> int:
        return self.emission.num_states

    @property
    def _moves(self) -> Any:
        return self.transition

    def _interface(self) -> Interface:
        if not isinstance(self.emission, Emission):
            raise ValueError(
                f"emission is {self.emission!r}, but must be a family from jaxssm.emissions with its parameters"
            )
        sizes = axis_sizes(self)
        driven = axis_sizes(self.transition, "transition") if isinstance(self.transition, Logistic) else {}
        counts = {"initial or transition": sizes.get("K"), "transition": driven.get("K")}
        for name, count in counts.items():
            if count not in (None, self.num_states):
                raise ValueError(
                    f"{name} has {count} states, but emission has {self.num_states}. The state axis comes first"
                )
        inputs = shared_inputs([self.emission.num_inputs, driven.get("u", 0)])
        pattern = bandwidth(self.transition)
        return Interface(self.emission.channels, inputs, sizes.get("T"), check=self._faults, pattern=pattern)

    def _faults(self, y: np.ndarray, inputs: Any) -> list[Fault]:
        return self.emission._faults(y)

    def _check_concrete(self) -> None:
        if isinstance(self.initial, Stationary) and not isinstance(self.transition, Logistic):
            edges = np.asarray(self.transition).reshape(-1, self.num_states, self.num_states)[0] > 0
            count, group = scipy.sparse.csgraph.connected_components(edges, connection="strong")
            if count - len(set(group[(edges & (group[:, None] != group)).any(1)])) > 1:
                raise ValueError(
                    "initial is Stationary(), but transition has several closed sets of states, so no unique one"
                )

    def _fixed(self) -> dict[str, Any]:
        own = self.transition._fixed() if isinstance(self.transition, Logistic) else {}
        return {f"transition.{name}": mask for name, mask in own.items()}

    def _lasting_pattern(self, freedom: Freedom) -> int | None:
        return bandwidth(self.transition)

    def _floors(self, floor: Array) -> dict[str, Array]:
        return {f"emission.{path}": value for path, value in self.emission._floors(floor).items()}

    def _obstacle_to_em(self, free: frozenset[str]) -> None:
        return None

    def _retains_data(self) -> bool:
        return isinstance(self.transition, Logistic) or not self.emission._has_statistics

    @in_blocks
    def _expectations(self, sequence: Sequence) -> tuple[Array, list[Statistic]]:
        found = results.smooth(self._chain(sequence), pairs=isinstance(self.transition, Logistic))
        pairs = found.transition_counts if found.pair_probs is None else found.pair_probs
        return found.log_likelihood, list(self._statistics(sequence, found.probs, pairs))

    def _expectations_given(self, sequence: Sequence, weights: Array) -> list[Statistic]:
        earlier, later = weights[:-1], weights[1:]
        pairs = earlier[:, :, None] * later[:, None] if isinstance(self.transition, Logistic) else dot(earlier.T, later)
        return list(self._statistics(sequence, weights, pairs))

    def _statistics(self, sequence: Sequence, probs: Array, pairs: Array) -> Iterator[Statistic]:
        """The three terms of Q (Bishop 13.17)."""
        if not isinstance(self.initial, Stationary):
            yield Counts(("initial",), probs[0])
        elif isinstance(self.transition, Logistic):
            yield Retained(
                ("", "transition"), (probs[0], Sequence(sequence.y[:1], sequence.inputs[:1])), _first_term_given_inputs
            )
        else:
            yield Sums(("", "transition"), probs[0], _first_term)

        if isinstance(self.transition, Logistic):
            yield Retained(("transition",), (sequence.inputs[1:], pairs), Logistic._expected_log_prob)
        else:
            yield Counts(("transition",), pairs)

        for term in self.emission.statistics(sequence.y, probs, self._given(sequence)):
            yield term.under("emission")

    def _regimes(self) -> int:
        return self.num_states

    def _has_mixtures(self) -> bool:
        return self.emission._is_mixture

    def _features(self, y: Any, inputs: Any) -> Any:
        return self.emission._features(y, inputs)

    def _needs_whole_sequences(self) -> bool:
        return any(
            isinstance(field, np.ndarray | jax.Array) and not np.all(field) for field in (self.initial, self.transition)
        )

    def _arranged(
        self, labels: np.ndarray, y: np.ndarray, position: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Number the states in time for a left-to-right chain, and otherwise by level. Known states overrule both."""
        count, known = self.num_states, self.emission._known_states(y)
        in_time = np.ndim(self.transition) == 2 and count > 1 and not np.tril(self.transition, -1).any()
        if in_time and rng.random() < 0.5:  # the same level may come twice
            labels = np.searchsorted(np.cumsum(rng.dirichlet(np.full(count, 4)))[:-1], position)
        level = np.bincount(labels, position if in_time else np.nan_to_num(y[:, 0]), count) / (
            np.bincount(labels, None, count) + 1e-9
        )
        labels, labelled = np.argsort(np.argsort(level))[labels], ~np.isnan(known)
        if not labelled.any():
            return labels
        agreement = np.zeros((count, count))
        np.add.at(agreement, (labels[labelled], known[labelled].astype(int)), 1)
        _, numbers = scipy.optimize.linear_sum_assignment(agreement + 0.1 * np.eye(count), maximize=True)
        return np.where(labelled, np.nan_to_num(known), numbers[labels]).astype(int)

    def _by_state_leaves(self) -> list[Parameter]:
        leaves = parameters(to_numpy(self.emission))
        leaves = [leaf for leaf in leaves if not (leaf.spec and leaf.spec.dims) or leaf.spec.dims[0] == "K"]
        return [leaf for leaf in leaves if np.shape(leaf.value)[:1] == (self.num_states,)]

    def _no_maximum(self, freedom: Freedom) -> str | None:
        leaves = self._by_state_leaves()
        if not any(freedom.within(f"emission.{leaf.path}") for leaf in leaves):
            return None
        rows = np.hstack([leaf.value.reshape(self.num_states, -1) for leaf in leaves])
        same = np.triu(np.isclose(rows[:, None], rows, rtol=np.finfo(rows.dtype).eps ** 0.6, atol=0).all(2), 1)
        if same.any() and self.emission._exchangeable:
            return "states {} and {} are identical, and no gradient can part them. Start from HMM.from_data".format(
                *first_true(same)
            )
        return None

    def _ordered(self) -> Self:
        """States sorted by their mean or bias, or in a family that has neither, by its first parameter."""
        if not self.emission._exchangeable:
            return self
        emission, by_state = to_numpy(self.emission), self._by_state_leaves()
        levels = [leaf for leaf in by_state if leaf.path.rsplit(".")[-1] in ("mean", "bias")]
        keys = np.hstack(
            [leaf.value.reshape(self.num_states, -1) for leaf in levels + by_state] or [np.zeros((self.num_states, 1))]
        )
        order = np.lexsort(keys.T[::-1])
        return self.replace(
            initial=self.initial if isinstance(self.initial, Stationary) else self.initial[order],
            transition=self.transition._renumbered(order)
            if isinstance(self.transition, Logistic)
            else self.transition[..., order, :][..., order],
            emission=with_values(emission, {leaf.path: leaf.value[order] for leaf in by_state}),
        )


def _first_term(model: HMM, probs: Array) -> Array:
    return _first_term_given_inputs(model, (probs, Sequence(probs[:1, None])))


def _first_term_given_inputs(model: HMM, first: tuple[Array, Sequence]) -> Array:
    return weighted_sum(first[0], safe_log(model._first_probs(first[1])))

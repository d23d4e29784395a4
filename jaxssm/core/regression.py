"""The M-step of y ~ N(W x, Σ), which serves every Gaussian term of both families."""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxssm.core import covariance
from jaxssm.core.linalg import dot, einsum, psd_inverse, reciprocal
from jaxssm.core.module import parameters, part
from jaxssm.core.statistics import Freedom, Statistic, negligible

ALTERNATIONS = 10  # between weights and covariance, where frozen entries make each depend on the other


class Regression(Statistic):
    """Expected moments of the regressors x and of the residual e = y − W₀ x at the current weights W₀.

    Residuals keep their digits however far the data is from the origin. The paths are those of the blocks of columns of
    W, and then that of Σ. Leading axes are independent problems. If Σ is diagonal each channel is one too, so that it
    can have its own gaps: `count` and `xx` then have a channel axis, and `ee` holds only the diagonal.
    """

    count: Array  # (...)
    xx: Array  # (..., p, p)
    ex: Array  # (..., d, p)
    ee: Array  # (..., d, d)
    anchor: Array  # W₀ times `tally`, so that it too adds up
    tally: Array

    @classmethod
    def of(cls, model: Any, paths: tuple[str, ...], count: Array, xx: Array, ex: Array, ee: Array) -> Regression:
        return cls(paths, count, xx, ex, ee, _weights(model, paths, ex), jnp.ones((), ex.dtype))

    @property
    def diagonal(self) -> bool:
        return self.ee.ndim < self.ex.ndim

    def moved(self, change: Array) -> Self:
        """The moments about the weights W₀ + change."""
        explained = (change[..., None] * self.xx).sum(-2) if self.diagonal else dot(change, self.xx)
        ex = self.ex - explained
        ee = self.ee - (
            ((self.ex + ex) * change).sum(-1) if self.diagonal else dot(change, self.ex.mT) + dot(ex, change.mT)
        )
        return self.replace(ex=ex, ee=ee, anchor=self.anchor + self.tally * change)

    def blend(self, newer: Self, share: Array) -> Self:
        return Statistic.blend(self.moved(newer.anchor / newer.tally - self.anchor / self.tally), newer, share)

    def expected_log_prob(self, model: Any) -> Array:
        ee = self.moved(_weights(model, self.paths, self.ex) - self.anchor / self.tally).ee
        cov = covariance.compact(part(model, self.paths[-1]), self.ex.shape[-2])
        if self.diagonal:
            return -0.5 * jnp.sum(self.count * jnp.log(jnp.where(cov == 0, 1, cov)) + ee * reciprocal(cov, cov != 0))
        inverse, log_determinant = psd_inverse(cov)
        return -0.5 * (jnp.sum(self.count * log_determinant) + jnp.sum(inverse * ee))

    def has_closed_form(self, model: Any, freedom: Freedom) -> bool:
        return self.diagonal or freedom.entrywise.isdisjoint(freedom.within(self.paths[-1]))

    def maximize(self, model: Any, freedom: Freedom) -> dict[str, Array]:
        *blocks, cov_path = self.paths
        form, size = part(model, cov_path), self.ex.shape[-2]
        weights = _weights(model, self.paths, self.ex)
        free = (
            _side_by_side(
                [freedom.masks.get(path, jnp.zeros(part(model, path).shape, bool)) for path in blocks], self.ex
            )
            > 0
        )
        occupied = self.count > negligible(self.count)
        free &= occupied[..., None] if self.diagonal else occupied[..., None, None]
        leaf = parameters(form, cov_path)[0]

        def best_cov(change: Array) -> Array:
            count = jnp.broadcast_to(self.count if self.diagonal else self.count[..., None, None], self.ee.shape)
            scatter, count = covariance.pool(form, self.moved(change).ee), covariance.pool(form, count)
            return jnp.where(count > negligible(count), scatter * reciprocal(count, count > 0), leaf.value)

        if not freedom.within(*blocks):
            change = jnp.zeros_like(weights)
        elif freedom.entrywise.isdisjoint(blocks):  # whole columns are free, so one solve serves all rows
            columns = free[..., 0, :]
            if self.diagonal:
                change = _solve(self.xx, self.ex, free.any(-2, keepdims=True)) * free
            else:
                change = dot(self.ex, _masked_inverse(self.xx, columns))
        elif self.diagonal:
            change = _solve(self.xx, self.ex, free)
        else:
            change = self._generalized_least_squares(covariance.compact(form, size), free)
            if leaf.path in freedom.masks and not isinstance(form, covariance.Tied):
                change = lax.fori_loop(
                    0, ALTERNATIONS, lambda _, last: self._generalized_least_squares(best_cov(last), free), change
                )

        best, start = {leaf.path: best_cov(change)}, 0
        for path in blocks:
            old = part(model, path)
            width = old.shape[-1] if old.ndim == weights.ndim else 1
            best[path], start = old + change[..., start : start + width].reshape(old.shape), start + width
        return best

    def _generalized_least_squares(self, cov: Array, free: Array) -> Array:
        """With correlated noise, a frozen entry in one row of W affects the best values in the others."""
        precision, flat = psd_inverse(cov)[0], (*free.shape[:-2], -1)
        precision = jnp.broadcast_to(precision, self.ee.shape)
        normal = einsum("...ij,...kl->...ikjl", precision, self.xx).reshape(*flat, free.shape[-2] * free.shape[-1])
        return _solve(normal, dot(precision, self.ex).reshape(flat), free.reshape(flat)).reshape(free.shape)


def _masked_inverse(matrix: Array, free: Array) -> Array:
    both = free[..., None] & free[..., None, :]
    return both * psd_inverse(jnp.where(both, matrix, jnp.eye(matrix.shape[-1], dtype=matrix.dtype)))[0]


def _solve(matrix: Array, right_side: Array, free: Array) -> Array:
    return (_masked_inverse(matrix, free) * right_side[..., None, :]).sum(-1)


def _weights(model: Any, paths: tuple[str, ...], like: Array) -> Array:
    return _side_by_side([part(model, path) for path in paths[:-1]], like)


def _side_by_side(blocks: list[Any], like: Array) -> Array:
    columns = [block if block.ndim == like.ndim else block[..., None] for block in blocks]
    return jnp.concatenate([like[..., :0], *(column.astype(like.dtype) for column in columns)], -1)

"""The scan driver against a cumulative sum."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxssm.core.loops import scan, scan_matrices


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("stride", [1, 4])
@pytest.mark.parametrize("steps", [1, 241, 10_000, 10_007])
def test_the_carry_and_outputs_are_right_whether_or_not_chunks_divide_the_steps(steps, stride, reverse):
    xs, zero = np.arange(1, steps + 1, dtype=np.int32), jnp.zeros((2, 2), jnp.int32)
    total, sums = scan(lambda total, x: (total + x, total + x), zero, jnp.asarray(xs), reverse=reverse, stride=stride)
    assert (total == xs.sum()).all()
    np.testing.assert_array_equal(sums[:, 0, 0], xs[::-1].cumsum()[::-1] if reverse else xs.cumsum())


@pytest.mark.parametrize("steps", [1, 7])
def test_large_arrays_keep_their_shapes(steps):
    xs = np.arange(steps * 3 * 4 * 20, dtype=np.int32).reshape(steps, 3, 4, 20)

    def step(total, x):
        return total + x[0] - x[1], {"large": total + x[0] - x[1], "small": total[0, 0, 0]}

    _, found = scan_matrices(step, jnp.zeros_like(xs[0]), (jnp.asarray(xs), jnp.asarray(xs[:1])))
    np.testing.assert_array_equal(found["large"], (xs - xs[0]).cumsum(0))
    np.testing.assert_array_equal(found["small"][1:], found["large"][:-1, 0, 0, 0])

"""The log-likelihood and its gradient with several steps taken as one."""

import jax
import numpy as np
import oracles
import pytest
from helpers import close, directional_derivative, inner, make_lds, random_fields, random_like, trees_close, with_gaps

from jaxssm import LDS
from jaxssm.components import Noise, Seasonal, Trend
from jaxssm.core.routes import Route, assume

STEPS = 331  # a prime, and enough for leaps from ten states


def on_route(careful, function):
    """With False only leaps can give the answer, and with True only single steps."""

    def assuming(*args):
        with assume(Route(careful)):
            return function(*args)

    return jax.jit(assuming)


def test_value_and_gradient_with_gaps_inputs_and_padding(x64):
    rng = np.random.default_rng(0)
    fields, length = random_fields(rng, 10, 2, inputs=1), STEPS - 6
    y, inputs = with_gaps(rng, rng.normal(size=(STEPS, 2))), rng.normal(size=(STEPS, 1))

    def log_likelihood(model, y):
        return model.log_likelihood(y[None], inputs[None], lengths=np.array([length]))[0]

    def oracle(point):
        return oracles.kalman(
            {name: getattr(point[0], name) for name in fields}, point[1][:length], inputs
        ).log_likelihood

    point = make_lds(fields), y
    value, gradient = on_route(False, jax.value_and_grad(log_likelihood, (0, 1)))(*point)
    close(value, oracle(point))
    model, change = random_like(rng, point)
    symmetric = {name: getattr(model, name) + getattr(model, name).T for name in fields if name.endswith("cov")}
    direction = model.replace(**symmetric), change
    close(inner(gradient, direction), directional_derivative(oracle, point, direction), 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("noise", [1.0, 0.0])
def test_a_diffuse_start_into_the_steady_state(noise, x64):
    model = Trend(1.0, 0.1) + Seasonal(12, 0.5) + Noise(noise)
    y = model.sample(0, 4001)[1]
    gradient = jax.value_and_grad(lambda model: model.log_likelihood(y))
    trees_close(on_route(False, gradient)(model), on_route(True, gradient)(model))


@pytest.mark.slow
def test_single_steps_take_over_when_leaps_lose_digits(x64):
    rng = np.random.default_rng(1)
    fields, y = random_fields(rng, 10, 1), rng.normal(size=(STEPS, 1))
    fields["transition"] = np.diag([4, *np.linspace(-0.9, 0.9, 9)])
    model, expected = LDS(**fields), oracles.kalman(fields, y).log_likelihood
    assert np.isnan(on_route(False, LDS.log_likelihood)(model, y))
    close(model.log_likelihood(y), expected)
    gradient = jax.value_and_grad(LDS.log_likelihood)
    trees_close(jax.jit(gradient)(model, y), on_route(True, gradient)(model, y))

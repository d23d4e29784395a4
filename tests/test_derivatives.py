"""Derivatives against finite differences, and JAX's transformations in combination."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from helpers import (
    TOLERANCE,
    close,
    directional_derivative,
    gaussian_hmm,
    inner,
    make_lds,
    random_chain,
    random_fields,
    random_like,
    slow,
    trees_close,
    unit_gaussian,
    with_gaps,
)
from scipy.stats import norm

from jaxssm import HMM, LDS, Diagonal, Diffuse, Stationary, em_step, hmm
from jaxssm.core.derivatives import automatic_score
from jaxssm.core.routes import Route, assume

pytestmark = pytest.mark.usefixtures("x64")


def lds_case(name):
    rng = np.random.default_rng(0)
    n, m, steps = {
        "information form": (2, 6, 9),
        "correlated information form": (1, 4, 9),
        "steady": (2, 1, 1100),
        "blocks": (20, 8, 5),
    }.get(name, (2, 2, 40))
    diagonal = name in ("diagonal", "information form", "blocks")
    fields = random_fields(rng, n, m, steps=steps if name == "varying" else None, inputs=2, diagonal=diagonal)
    starts = {
        "diffuse": Diffuse([True, False], fields["initial_cov"]),
        "stationary": Stationary(),
        "wide": 1e7 * fields["initial_cov"],
    }
    y = with_gaps(rng, rng.normal(size=(steps, m)), 0 if name in ("steady", "correlated information form") else 0.25)
    return (
        make_lds(fields, diagonal, initial_cov=starts.get(name, fields["initial_cov"])),
        y,
        rng.normal(size=(steps, 2)),
    )


def check_gradient(function, args, tolerance=1e-6):
    """One random direction for each leaf in turn."""
    rng, compiled = np.random.default_rng(1), jax.jit(jax.value_and_grad(function))
    gradient, (leaves, structure) = compiled(args)[1], jax.tree.flatten(random_like(rng, args))
    for index in range(len(leaves)):
        direction = structure.unflatten([leaf * (i == index) for i, leaf in enumerate(leaves)])
        expected = directional_derivative(lambda args: compiled(args)[0], args, direction, 1e-4)
        close(inner(gradient, direction), expected, tolerance, abs(expected) + 1e-2)


@pytest.mark.parametrize(
    "name",
    [
        "full",
        "diagonal",
        "varying",
        "information form",
        "correlated information form",
        "steady",
        slow("blocks"),
        "diffuse",
        "stationary",
        "wide",
    ],
)
def test_lds_score_for_every_parameter_and_the_data(name):
    check_gradient(lambda args: LDS.log_likelihood(*args), lds_case(name))


@pytest.mark.slow
def test_lds_score_parallel_in_time():
    model, y, inputs = lds_case("full")
    trees_close(
        *(jax.grad(LDS.log_likelihood)(model, np.stack([y, -y])[0], inputs, parallel=flag) for flag in (True, False))
    )


def test_lds_score_at_singular_covariances():
    fields = {
        "initial_mean": np.array([0.0, 1]),
        "initial_cov": np.diag([1.0, 0]),
        "transition": np.array([[1.0, 1], [0, 1]]),
    }
    fields |= {"transition_cov": np.diag([0.01, 0]), "emission": np.eye(1, 2), "emission_cov": np.zeros((1, 1))}
    y = np.array([[1], [2.1], [2.9], [4.2]])
    direction = {
        name: (value + value.T) / 2 if name.endswith("cov") else value
        for name, value in random_like(np.random.default_rng(0), fields).items()
    }
    expected = directional_derivative(lambda fields: oracles.dense(fields, y).log_likelihood, fields, direction, 1e-6)
    close(inner(jax.grad(LDS.log_likelihood)(LDS(**fields), y), LDS(**direction)), expected, 1e-7)


@pytest.mark.parametrize("name", ["full", "diffuse"])
@pytest.mark.slow
def test_derivatives_of_every_lds_output(name):
    model, y, inputs = lds_case(name)
    model = model.replace(emission=model.emission * [[0, 1], [1, 1]])  # zeros must not hide a derivative

    def outputs(model):
        filtered, smoothed = model.filter(y, inputs), model.smooth(y, inputs)
        parts = (
            filtered.log_normalizers,
            filtered.mean[3:],
            filtered.predicted_cov[3:],
            smoothed.mean,
            smoothed.cov,
            smoothed.cross_cov,
        )
        return sum(jnp.sum(jnp.sin(np.arange(part.size)) * part.ravel()) for part in parts)

    check_gradient(outputs, model)


@pytest.mark.slow
def test_derivatives_of_a_batch_whose_gaps_may_be_alike():
    rng = np.random.default_rng(9)
    fields, whole = random_fields(rng, 2, 1), rng.normal(size=(3, 6, 1))
    direction = {"transition": rng.normal(size=(2, 2)), "emission": rng.normal(size=(1, 2))}
    gradient = jax.jit(jax.grad(lambda moving, y: jnp.sum(LDS(**fields | moving).smooth(y).mean ** 2)))
    alike = np.where(np.arange(6)[:, None] == 2, np.nan, whole)
    for y in (whole, alike, with_gaps(rng, whole, 0.4)):
        moving = {name: fields[name] for name in direction}

        def loss(moving, y=y):
            return sum(np.sum(oracles.kalman(fields | moving, sequence).mean ** 2) for sequence in y)

        close(inner(gradient(moving, y), direction), directional_derivative(loss, moving, direction), 1e-7)


@pytest.mark.parametrize("name", ["information form", "diffuse", "hmm"])
@pytest.mark.slow
def test_hessian(name):
    rng = np.random.default_rng(2)
    model, *data = lds_case(name) if name != "hmm" else (gaussian_hmm(rng), with_gaps(rng, rng.normal(size=(20, 2))))
    directions = [random_like(rng, model) for _ in range(2)]

    def along(x):
        return jax.tree.map(lambda leaf, a, b: leaf + 0.1 * (x[0] * a + x[1] * b), model, *directions).log_likelihood(
            *data
        )

    gradient = jax.jit(jax.grad(along))
    expected = [directional_derivative(gradient, np.zeros(2), direction, 1e-4) for direction in np.eye(2)]
    close(jax.jit(jax.hessian(along))(np.zeros(2)), expected, 1e-6)


@pytest.mark.parametrize("varying", [False, True])
def test_hmm_score(varying):
    rng = np.random.default_rng(3)
    model = gaussian_hmm(rng)
    model = model.replace(transition=rng.dirichlet(np.ones(3), (19, 3))) if varying else model
    check_gradient(lambda args: HMM.log_likelihood(*args), (model, with_gaps(rng, rng.normal(size=(20, 2)))))


def test_gradient_at_a_structural_zero(dtype):
    model = HMM([1, 0], [[0.9, 0.1], [0, 1]], unit_gaussian([0, 2]))
    y = np.array([0, 2, 2, 0, 1], dtype)
    by_score = jax.grad(HMM.log_likelihood)(model, y)
    close(by_score.transition, [[2.0928, 5.818], [4.8696, 1.5347]], 1e-4)
    trees_close(jax.grad(lambda model: model.filter(y).log_normalizers.sum())(model), by_score, TOLERANCE[dtype])


def test_derivatives_of_the_smoother_at_zeros():
    chain, evidence = (
        (np.array([1.0, 0]), np.array([[0.9, 0.1], [0, 1]])),
        norm.logpdf(np.array([[0], [2], [2], [0], [1]]), [0, 2]),
    )
    direction = np.array([0.2, 0.5]), np.array([[0.3, -0.4], [0.7, 0.1]])
    ahead, further = (
        oracles.enumerate_paths(*(a + h * d for a, d in zip(chain, direction, strict=True)), evidence).probs
        for h in (1e-6, 2e-6)
    )
    expected = (4 * ahead - further - 3 * oracles.enumerate_paths(*chain, evidence).probs) / 2e-6
    close(jax.jvp(lambda chain: hmm.smooth(*chain, evidence).probs, (chain,), (direction,))[1], expected, 1e-7)
    long = np.tile(40 * evidence, (400, 1))
    assert all(
        np.isfinite(leaf).all() for leaf in jax.grad(lambda chain: hmm.smooth(*chain, long).probs[:, 0].sum())(chain)
    )


@pytest.mark.slow
def test_derivatives_of_every_hmm_output():
    rng = np.random.default_rng(4)

    def outputs(args):
        filtered, smoothed = hmm.filter(*args), hmm.smooth(*args, pairs=True)
        parts = *jax.tree.leaves((filtered, smoothed)), hmm.viterbi(*args).log_prob
        return sum(jnp.sum(jnp.cos(np.arange(part.size)) * part.ravel()) for part in parts)

    check_gradient(outputs, (*random_chain(rng, 3), rng.normal(size=(7, 3))))


@pytest.mark.parametrize("family", ["lds", "hmm"])
@pytest.mark.slow
def test_nested_vmap_over_models_and_sequences(family):
    rng = np.random.default_rng(5)
    models = [gaussian_hmm(rng) if family == "hmm" else make_lds(random_fields(rng, 2, 2)) for _ in range(2)]
    stacked, batch = jax.tree.map(lambda *leaves: np.stack(leaves), *models), with_gaps(rng, rng.normal(size=(3, 8, 2)))
    gradient = jax.grad(lambda model, y: model.log_likelihood(y))
    found = jax.jit(jax.vmap(jax.vmap(gradient, (None, 0)), (0, None)))(stacked, batch)
    trees_close(jax.tree.map(lambda leaf: leaf[1, 2], found), gradient(models[1], batch[2]))
    summed = jax.grad(lambda model: model.log_likelihood(batch).sum())(models[0])
    trees_close(summed, jax.tree.map(lambda leaf: leaf[0].sum(0), found))
    stepped, totals = jax.jit(jax.vmap(em_step, (0, None)))(stacked, batch)
    trees_close(jax.tree.map(lambda leaf: leaf[1], (stepped, totals)), em_step(models[1], batch))


def test_vmap_over_nothing_is_refused():
    with pytest.raises(ValueError, match="vmap runs over is empty"):
        jax.vmap(gaussian_hmm(np.random.default_rng(0), 2, 1).log_likelihood)(jnp.zeros((0, 5, 1)))


def test_an_easy_batch_keeps_a_real_branch_under_vmap():
    rng = np.random.default_rng(6)
    chain, batch = random_chain(rng, 3), rng.normal(size=(4, 8, 3))
    assert (
        "stablehlo.case"
        in jax.jit(jax.vmap(lambda evidence: hmm.log_likelihood(*chain, evidence))).lower(batch).as_text()
    )


def test_values_outside_their_domain_give_nan_under_a_trace():
    model, y = LDS(np.zeros(2), np.eye(2), np.eye(2), np.eye(2), np.eye(2), Diagonal([1, 1])), np.ones((3, 2))
    score = jax.jit(lambda model: model.log_likelihood(y))
    assert np.isfinite(score(model))
    assert np.isnan(score(model.replace(emission_cov=Diagonal([1, -0.01]))))
    assert np.isnan(score(model.replace(transition_cov=[[1, 1.1], [1.1, 1]])))
    assert np.isnan(jax.jit(hmm.log_likelihood)(np.array([0.5, 0.5]), np.array([[1.1, -0.1], [0.5, 0.5]]), y))


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.slow
def test_kernels_lower_for_cuda_with_full_precision_products(parallel):
    rng = np.random.default_rng(7)
    models = gaussian_hmm(rng, 24), make_lds(random_fields(rng, 20, 2))

    def everything(models, y):
        gradient = jax.grad(lambda models: sum(model.log_likelihood(y).sum() for model in models))(models)
        return gradient, [em_step(model, y) for model in models], models[0].viterbi(y), models[1].filter(y)

    with assume(Route(parallel=parallel)):
        text = (
            jax.jit(everything)
            .trace(models, np.ones((1 + parallel, 64, 2), np.float32))
            .lower(lowering_platforms=("cuda",))
            .as_text()
        )
    products = [line for line in text.splitlines() if "dot_general" in line or "stablehlo.convolution" in line]
    assert products and all("HIGHEST" in line for line in products)


@pytest.mark.slow
def test_the_gradient_of_a_batch_in_blocks():
    rng = np.random.default_rng(8)
    model, batch = gaussian_hmm(rng), with_gaps(rng, rng.normal(size=(131, 23, 2)), 0.1)
    weights = rng.normal(size=len(batch))
    check_gradient(lambda args: weights @ HMM.log_likelihood(*args), (model, batch))


def test_a_score_tells_a_dotted_key_from_a_nested_one():
    params = {"a": {"b": 2.0}, "a.b": 3.0}
    _, scores = automatic_score(lambda p: p["a"]["b"] * p["a.b"], frozenset({"['a']['b']", "['a.b']"}), params)
    assert scores == {"['a']['b']": 3, "['a.b']": 2}


@pytest.mark.slow
@pytest.mark.parametrize("filtered", [0, 2], ids=["step", "filter and step"])
def test_derivatives_through_a_state_that_is_still_diffuse(filtered, x64):
    rng = np.random.default_rng(0)
    model, y = make_lds(random_fields(rng, 3, 1), initial_cov=Diffuse()), rng.normal(size=(6, 1))

    def online(model):
        state = model.filter(y[:filtered]).state if filtered else model.start()
        state = jax.lax.scan(lambda state, row: (model.step(state, row), None), state, y[filtered:])[0]
        return state.log_likelihood + state.mean.sum() + state.cov.sum()

    direction = random_like(rng, model)
    direction = direction.replace(transition_cov=direction.transition_cov + direction.transition_cov.T)
    close(
        inner(jax.jit(jax.grad(online))(model), direction),
        directional_derivative(jax.jit(online), model, direction),
        1e-7,
    )

"""Kalman jobs: a dense stable transition, diagonal observation noise, and gaps in 10% of the entries or none."""

from functools import partial

import cuthbert
import jax
import jax.numpy as jnp
import numpy as np
from cuthbert.gaussian import kalman as cuthbert_kalman
from dynamax.linear_gaussian_ssm import inference as dynamax_sequential
from dynamax.linear_gaussian_ssm import parallel_inference as dynamax_parallel
from statsmodels.tsa.statespace.simulation_smoother import SimulationSmoother

from benchmarks.timing import LONGEST_SEQUENTIAL, Contest, Job, compiled
from jaxssm import LDS, Diagonal, Diffuse

# states, channels, steps, sequences, gaps
SHAPES = [
    (4, 2, 50_000, 1, False),
    (4, 2, 50_000, 1, True),
    (13, 1, 5_000, 1, True),
    (8, 100, 1_000, 1, True),
    (32, 16, 2_000, 1, False),
    (32, 16, 2_000, 1, True),
    (4, 2, 200, 1_000, False),
    (4, 2, 200, 1_000, True),
]
JOBS = ("log-likelihood", "smoother", "gradient")


def problem(n, m, steps, sequences, gaps, dtype="float64"):
    rng = np.random.default_rng(0)
    transition = 0.95 * np.linalg.qr(rng.normal(size=(n, n)))[0]
    model = LDS(
        np.zeros(n), np.eye(n), transition, 0.1 * np.eye(n), rng.normal(size=(m, n)), Diagonal(rng.uniform(0.5, 1.5, m))
    )
    y = rng.normal(size=(sequences, steps, m))
    y[rng.random(y.shape) < 0.1 * gaps] = np.nan
    return jax.tree.map(lambda leaf: leaf.astype(dtype), (model, y[0] if sequences == 1 else y))


def describe(shape):
    return f"n {shape[0]}, m {shape[1]}, T {shape[2]:,}" + f" × {shape[3]:,}" * (shape[3] > 1) + ", gaps" * shape[4]


def contest(shape, kind, dtype="float64", diffuse=False, with_jax_peers=True):
    model, y = problem(*shape, dtype)
    model = model.replace(initial_cov=Diffuse()) if diffuse else model
    gaps, on_gpu = shape[4], jax.default_backend() != "cpu"
    label = describe(shape) + ", diffuse" * diffuse

    def job(log_likelihood, smooth=None):
        """From functions of one sequence, or ours of a batch."""
        batched = (
            (lambda f: jax.vmap(f, (None, 0)))
            if y.ndim == 3 and log_likelihood is not LDS.log_likelihood
            else lambda f: f
        )
        if kind == "smoother":
            return compiled(batched(smooth), model, y, answer=lambda result: result[0])
        if kind == "log-likelihood":
            return compiled(batched(log_likelihood), model, y)
        total = jax.value_and_grad(lambda model, y: batched(log_likelihood)(model, y).sum())
        return compiled(total, model, y, answer=lambda result: result[1].transition)

    modes = [False] * (not on_gpu or shape[2] <= LONGEST_SEQUENTIAL) + [True] * on_gpu
    peers = {}
    for parallel in modes if with_jax_peers and not diffuse else ():
        mode = " parallel" * parallel
        if not gaps:
            peers[f"dynamax{mode}"] = job(*_dynamax(dynamax_parallel if parallel else dynamax_sequential))
        if on_gpu or (gaps and kind == "gradient"):
            peers[f"cuthbert{mode}"] = job(partial(_cuthbert, parallel, False), partial(_cuthbert, parallel, True))
        if on_gpu and not parallel and not gaps and kind != "smoother":
            peers["textbook scan"] = job(_textbook)
    if kind != "gradient" and not (on_gpu and peers):
        peers |= {f"statsmodels{' univariate' * flag}": _statsmodels(model, y, kind, flag) for flag in (False, True)}
    eager = {
        "log-likelihood": Job(lambda: model.log_likelihood(y)),
        "smoother": Job(lambda: model.smooth(y), lambda result: result.mean),
    }
    ours = job(LDS.log_likelihood, _smooth)
    return Contest(f"{label}: {kind}", ours, peers, None if on_gpu else eager.get(kind), dtype)


def _smooth(model, y):
    result = model.smooth(y)
    return result.mean, result.cov, result.cross_cov


def in_dynamax(model):
    fields = jax.tree.leaves(model)
    return dynamax_sequential.make_lgssm_params(*fields[:-1], jnp.diag(fields[-1]))


def _dynamax(module):
    def smooth(model, y):
        result = module.lgssm_smoother(in_dynamax(model), y)
        return result.smoothed_means, result.smoothed_covariances, result.smoothed_cross_covariances

    return lambda model, y: module.lgssm_filter(in_dynamax(model), y).marginal_loglik, smooth


def _cuthbert(parallel, smoothing, model, y):
    """Its first state comes one step before the data, so the first move is the identity."""
    (m, n), noise = model.emission.shape, jnp.linalg.cholesky(model.transition_cov)
    half = jnp.linalg.cholesky(model.initial_cov / 2)

    def dynamics(t):
        return jnp.where(t == 0, jnp.eye(n), model.transition), jnp.zeros(n), jnp.where(t == 0, half, noise)

    def observation(t):
        return model.emission, jnp.zeros(m), jnp.diag(jnp.sqrt(model.emission_cov.values)), y[t]

    method = cuthbert_kalman.build_filter(model.initial_mean, half, dynamics, observation)
    states = cuthbert.filter(method, jnp.arange(len(y)), method.init_prepare(), parallel=parallel)
    if not smoothing:
        return states.log_normalizing_constant[-1]
    smoothed = cuthbert.smoother(cuthbert_kalman.build_smoother(dynamics), states, parallel=parallel)
    return smoothed.mean[1:], smoothed.chol_cov[1:]


def _textbook(model, y):
    A, C = model.transition, model.emission

    def step(belief, row):
        mean, P = belief
        F = C @ P @ C.T + jnp.diag(model.emission_cov.values)
        K = jnp.linalg.solve(F, C @ P).T
        following = A @ (mean + K @ (row - C @ mean)), A @ (P - K @ C @ P) @ A.T + model.transition_cov
        return following, jax.scipy.stats.multivariate_normal.logpdf(row, C @ mean, F)

    return jax.lax.scan(step, (model.initial_mean, model.initial_cov), y)[1].sum()


def in_statsmodels(model, y, univariate):
    peer = SimulationSmoother(y.shape[1], len(model.transition), filter_univariate=univariate)
    peer.bind(np.ascontiguousarray(y, float))
    peer["transition"], peer["state_cov"], peer["selection"] = (
        model.transition,
        model.transition_cov,
        np.eye(len(model.transition)),
    )
    peer["design"], peer["obs_cov"] = model.emission, np.diag(model.emission_cov.values)
    if isinstance(model.initial_cov, Diffuse):
        peer.initialize_diffuse()
    else:
        peer.initialize_known(model.initial_mean, model.initial_cov)
    peer.set_smoother_output(0, smoother_state=True, smoother_state_cov=True, smoother_state_autocov=True)
    return peer


def _statsmodels(model, y, kind, univariate):
    peers = [in_statsmodels(model, sequence, univariate) for sequence in y.reshape(-1, *y.shape[-2:])]
    if kind == "log-likelihood":
        return Job(lambda: [peer.loglike() for peer in peers])
    # The compiled smoother, without the results object.
    return Job(
        lambda: [peer._filter() and peer._smooth() for peer in peers],
        lambda results: [np.asarray(r.smoothed_state).T for r in results],
    )

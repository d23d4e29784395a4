"""Train a network and a Markov chain together. In each state the network predicts one channel from the other."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxssm

rng = np.random.default_rng(0)
states = np.cumsum(rng.random((32, 100)) < 0.05, 1) % 2
x = rng.uniform(-2, 2, (32, 100, 1))
y = np.where(states[..., None], np.sin(2 * x), x**2 - 3) + 0.2 * rng.normal(size=x.shape)

params = {"hidden": rng.normal(size=(1, 32)), "bias": rng.normal(size=32), "output": 0.1 * rng.normal(size=(32, 2))}
params |= {"level": np.array([-1.0, 0]), "log_sd": np.zeros(2), "logits": 2 * np.eye(2)}


def chain(params):
    mean = jnp.tanh(x @ params["hidden"] + params["bias"]) @ params["output"] + params["level"]
    log_emission = jax.scipy.stats.norm.logpdf(y, mean, jnp.exp(params["log_sd"]))  # (sequences, steps, states)
    return jnp.full(2, 0.5), jax.nn.softmax(params["logits"]), log_emission


optimizer = optax.adam(0.02)


@jax.jit
def update(params, state):
    loss, gradient = jax.value_and_grad(lambda params: -jaxssm.hmm.log_likelihood(*chain(params)).mean())(params)
    updates, state = optimizer.update(gradient, state)
    return optax.apply_updates(params, updates), state, loss


state = optimizer.init(params)
for _ in range(500):
    params, state, loss = update(params, state)
agreement = np.mean(jaxssm.hmm.viterbi(*chain(params)).states == states)
print(f"loss {loss:.1f} for each sequence; {max(agreement, 1 - agreement):.1%} of the states recovered")

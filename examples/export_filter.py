"""Serialise one step of a filter with jax.export. The program that loads it needs JAX, but not jaxssm."""

import jax
import numpy as np

from jaxssm import ConstantVelocity

model = ConstantVelocity(process_noise=0.05, measurement_noise=4.0)
arrays, structure = jax.tree.flatten(jax.device_put(model.start()))


@jax.jit
def step(arrays, position, dt):
    state = model.step(structure.unflatten(arrays), position, dt)
    return jax.tree.leaves(state), state.mean


blob = jax.export.export(step)(arrays, np.zeros(2, np.float32), np.float32(1)).serialize()

restored, track = jax.export.deserialize(blob), np.float32([[0, 0], [1.2, 0.4], [1.9, 1.1], [3.1, 1.4]])
for position in track:
    arrays, estimate = restored.call(arrays, position, np.float32(1))
np.testing.assert_allclose(estimate, model.filter(track).mean[-1], rtol=1e-3)
print(f"{len(blob):,} bytes; position and velocity after four steps: {estimate}")

"""Streams, several devices and several processes give the single-device fit."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import close, gaussian_hmm, trees_close, with_gaps

from jaxssm import fit, load

pytestmark = pytest.mark.filterwarnings("ignore:the fit did not converge")


@pytest.mark.slow
def test_a_stream_of_memory_maps_gives_the_in_memory_iterates(tmp_path):
    rng = np.random.default_rng(0)
    start = gaussian_hmm(rng)
    np.save(tmp_path / "y.npy", y := with_gaps(rng, start.sample(0, 600)[1].reshape(12, 50, 2), 0.1))
    mapped, lengths = np.load(tmp_path / "y.npy", mmap_mode="r"), np.full(12, 50) - np.arange(12)
    stream = [{"y": mapped[rows], "lengths": lengths[rows]} for rows in (slice(4), slice(4, 8), slice(8, 12))]
    streamed, whole = (
        fit(start, stream, method="em", max_iter=10),
        fit(start, y, lengths=lengths, method="em", max_iter=10),
    )
    close(streamed.history, whole.history, 1e-13)
    trees_close(streamed.model, whole.model, 1e-11)


def test_a_stream_that_does_not_start_afresh_is_refused():
    start = gaussian_hmm(np.random.default_rng(0))
    batches = iter([np.ones((4, 50, 2)) + np.arange(50)[:, None]] * 5)
    with pytest.raises(ValueError, match="start afresh"):
        fit(start, lambda: batches, method="em")


DEVICES = """
import jax, numpy as np, warnings
from helpers import *
from jaxssm import fit
warnings.simplefilter("ignore")
mesh, rng = jax.sharding.Mesh(np.array(jax.devices()), ("data",)), np.random.default_rng(0)
assert mesh.size == 4
hmm, lds = gaussian_hmm(rng, 2, 1), make_lds(random_fields(rng, 2, 1))
for start, methods in ((hmm, ["em", "lbfgs"]), (lds, ["em"])):
    y = start.sample(0, 700)[1]
    ragged = [with_gaps(rng, y[100 * i : 100 * i + n], 0.1) for i, n in enumerate([100, 3, 57, 80, 1, 99, 64])]
    for method in methods:
        sharded, single = (fit(start, ragged, method=method, max_iter=8, mesh=m) for m in (mesh, None))
        close(sharded.history, single.history, 1e-9)
        trees_close(sharded.model, single.model, 1e-9)
    rows = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))
    batch = jax.device_put(y[:640].reshape(8, 80, 1), rows)
    field = jax.tree.leaves(start.smooth(batch))[1]
    assert field.sharding.is_equivalent_to(rows, 3)
    close(field[5], jax.tree.leaves(start.smooth(y[400:480]))[1], 1e-3)
closed_over = jax.jit(lambda model: model.log_likelihood(batch, lengths=np.arange(1, 9)))(lds)
assert closed_over.sharding.is_equivalent_to(rows, 1)
"""

EXPLICIT_AXES = """
import jax, numpy as np
from helpers import *
from jaxssm import em_step, fit
jax.config.update("jax_enable_x64", True)
mesh, rng = jax.make_mesh((2, 2), ("data", "other")), np.random.default_rng(0)
hmm, lds = gaussian_hmm(rng, 2, 1), make_lds(random_fields(rng, 2, 1))
y, lengths = with_gaps(rng, rng.normal(size=(4, 20, 1)), 0.1), np.array([20, 5, 7, 1])
rows = jax.NamedSharding(mesh, jax.P("data"))
batch = jax.device_put(y, rows)
probs = hmm.smooth(batch, lengths=lengths).probs
assert probs.sharding.is_equivalent_to(rows, 3)
close(probs, hmm.smooth(y, lengths=lengths).probs, 1e-12)
trees_close(em_step(hmm, batch), em_step(hmm, y), 1e-12)
gradient = jax.jit(jax.grad(lambda model, y: model.log_likelihood(y).sum()))
trees_close(gradient(lds, batch), gradient(lds, y), 1e-12)
expected, fitted = hmm.log_likelihood(y), fit(hmm, y, method="em", tol=0.1)
mixed = jax.make_mesh((2, 2), ("other", "data"), (jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto))
close(hmm.log_likelihood(jax.device_put(y, jax.NamedSharding(mixed, jax.P("data")))), expected, 1e-12)
with jax.set_mesh(mesh):
    close(hmm.log_likelihood(y[:3]), expected[:3], 1e-12)
    zero = jax.numpy.zeros(())  # an array on the mesh
    close(fit(hmm, y, method="em", tol=0.1, prior=lambda _: zero).history[0], fitted.history[0], 1e-9)
    close(jax.jit(jax.vmap(hmm.log_likelihood))(batch), expected, 1e-12)
    close(fit(hmm, y, method="em", tol=0.1, mesh=mesh).history, fitted.history, 1e-9)
"""


@pytest.mark.slow
@pytest.mark.parametrize("program", [DEVICES, EXPLICIT_AXES], ids=["automatic axes", "explicit axes"])
def test_four_devices(program):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", program], env=environment, cwd=Path(__file__).parent, check=True)


@pytest.mark.slow
def test_two_processes(tmp_path):
    example = Path(__file__).parents[1] / "examples" / "distributed.py"
    for count in (1, 2):
        subprocess.run(
            [sys.executable, example, "--processes", str(count), "--output", tmp_path / str(count)],
            check=True,
            timeout=300,
        )
    trees_close(load(tmp_path / "2" / "model_0.npz"), load(tmp_path / "2" / "model_1.npz"), 0)
    trees_close(load(tmp_path / "2" / "model_0.npz"), load(tmp_path / "1" / "model_0.npz"), 1e-9)

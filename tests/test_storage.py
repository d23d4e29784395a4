"""Saved models and checkpoints."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import trees_close
from test_emissions import FAMILIES, Exponential

import jaxssm
from jaxssm import HMM, LDS, Diagonal, Diffuse, Parameterized, Stationary, emissions, fit, load, save
from jaxssm.components import ARIMA, Cycle, Level, Noise, Regression, Seasonal, Trend
from jaxssm.core import archive
from jaxssm.transitions import Logistic

LEVEL = LDS(0, Diffuse(), 1, 1469.1, 1, 15099)
MODELS = [
    *(HMM([0.5, 0.5], np.eye(2), family) for family, _, _ in FAMILIES.values()),
    HMM(
        Stationary(),
        Logistic.from_matrix([[0.9, 0.1], [0, 1]], 2),
        emissions.Product([emissions.Poisson([1, 2]), emissions.KnownState(2)]),
    ),
    LDS(
        None,
        Diffuse([True, False], Stationary()),
        np.float32(np.eye(2) / 3),
        Diagonal([1, 0.1]),
        [[1, 1]],
        2,
        emission_input=[[1, 2]],
    ),
    Trend(1, 2) + Seasonal(52.18, 0.1) + Seasonal(7, 0) + Cycle(9, 0.9, 1) + Regression(2) + Level(1) + Noise(3),
    Trend() + Seasonal(4),
    ARIMA((1, 1, 0), (0, 0, 1, 4), ar=[0.5], seasonal_ma=[0.1], variance=1),
    jaxssm.DynamicFactor.of([[1], [2]], [[0.5, 0.1]], [1, 1]),
    jaxssm.ConstantVelocity(1, 2),
    jaxssm.FixedLag(jaxssm.ConstantAcceleration(1, 2, dim=3), 4),
    jaxssm.SwitchingAutoregression([[0.9, 0.1], [0.2, 0.8]], [0, 1], [0.3], 1),
]


def identical(found, expected):
    trees_close(found, expected, 0)
    assert [leaf.dtype for leaf in jax.tree.leaves(found)] == [leaf.dtype for leaf in jax.tree.leaves(expected)]


@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
def test_models_come_back_exactly(model, tmp_path):
    save(tmp_path / "model", model)
    identical(load(tmp_path / "model"), model)


def test_format_version_1_still_loads():
    found = load(Path(__file__).parent / "fixtures" / "version_1.npz")
    identical(found, MODELS[: len(found)])
    assert len(found) == 24


def test_own_classes_and_functions_load_only_when_supplied(tmp_path):
    def build(params):
        return Level(jnp.exp(params["a"])) + Noise(1)

    model = HMM([1], [[1]], Exponential([2.0])), Parameterized(build, {"a": 0.5})
    save(tmp_path / "own.npz", model)
    with pytest.raises(ValueError, match="'Exponential', which is not part of jaxssm"):
        load(tmp_path / "own.npz")
    identical(load(tmp_path / "own.npz", [Exponential, build]), model)


def described(path, **changes):
    header = {"format": "jaxssm model", "version": 1, "content": None} | changes
    np.savez(path, description=np.frombuffer(json.dumps(header).encode(), np.uint8))


def with_false_header(path):
    with zipfile.ZipFile(path, "w") as file, file.open("description.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f8", "fortran_order": False, "shape": (10**12,)})


BAD_FILES = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-40]),
    "not a jaxssm file": lambda path: path.write_text("year,volume"),
    "not a jaxssm model": lambda path: np.savez(path, weights=np.ones(3)),
    "format version 2": lambda path: described(path, version=2),
    "'os.system', which this jaxssm does not have": lambda path: described(
        path, content={"class": "os.system", "fields": {}}
    ),
    "damaged": lambda path: described(path, content={"array": 3}),
    "of object": lambda path: np.savez(path, description=np.array([{}])),
    "claims to hold": with_false_header,
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_bad_files_are_refused(message, tmp_path):
    save(path := tmp_path / "model.npz", LEVEL)
    BAD_FILES[message](path)
    with pytest.raises(ValueError, match=message):
        load(path)


def test_a_state_is_refused_and_the_earlier_file_stays(tmp_path):
    save(path := tmp_path / "model.npz", LEVEL)
    with pytest.raises(ValueError, match="save is for models"):
        save(path, LEVEL.start())
    identical(load(path), LEVEL)


def test_an_oversized_file_is_refused(tmp_path, monkeypatch):
    save(tmp_path / "model.npz", LEVEL)
    monkeypatch.setattr(archive, "LARGEST_BYTES", 500)
    with pytest.raises(ValueError, match="too large"):
        load(tmp_path / "model.npz")


def test_a_failed_write_leaves_the_earlier_file(tmp_path, monkeypatch):
    def disk_full(file, *args, **options):
        file.write(b"PK")
        raise OSError("no space left on device")

    save(tmp_path / "model.npz", LEVEL)
    monkeypatch.setattr(np, "savez", disk_full)
    with pytest.raises(OSError, match="no space"):
        save(tmp_path / "model.npz", MODELS[0])
    identical(load(tmp_path / "model.npz"), LEVEL)
    assert len(list(tmp_path.iterdir())) == 1


KILLED = """
import os, sys, jaxssm, optax
y, passes = jaxssm.datasets.nile().values, iter(range(12))
def stream():
    if next(passes, None) is None:
        os._exit(9)
    yield y
method = optax.adam(0.1) if sys.argv[2] == "adam" else sys.argv[2]
model = jaxssm.LDS(0, jaxssm.Diffuse(), 1, 1e4, 1, 1e4)
jaxssm.fit(model, stream, method=method, frozen=["transition", "emission"], checkpoint=sys.argv[1], checkpoint_every=0)
"""


@pytest.mark.parametrize("name", ["lbfgs", "adam"])
@pytest.mark.slow
def test_a_killed_fit_resumes_to_the_same_result(name, tmp_path):
    path, y, passes = tmp_path / "fit.npz", jaxssm.datasets.nile().values, []
    assert subprocess.run([sys.executable, "-c", KILLED, path, name], check=False).returncode == 9

    def run(y=y, **options):
        passes.clear()
        start, method = LEVEL.replace(transition_cov=1e4, emission_cov=1e4), optax.adam(0.1) if name == "adam" else name
        return fit(start, lambda: passes.append(1) or [y], method=method, frozen=["transition", "emission"], **options)

    whole, all_passes = run(), len(passes)
    resumed = run(checkpoint=path)
    identical(resumed.model, whole.model)
    np.testing.assert_array_equal(resumed.history, whole.history)
    assert len(passes) < all_passes - 5
    with pytest.raises(ValueError, match="another data"):
        run(y + 1, checkpoint=path)

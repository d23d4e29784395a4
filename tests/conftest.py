import contextlib
import os
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def x64():
    """For tests that use JAX's transformations. The others run as users do, with the flag off."""
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=[np.float64, np.float32], ids=["float64", "float32"])
def dtype(request):
    return request.param


@pytest.fixture
def table():
    """Reads a data set that cannot be shipped, from the folder in JAXSSM_DATA."""
    folder = os.environ.get("JAXSSM_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("JAXSSM_DATA does not name a folder of reference data")
    return lambda name: pd.read_csv(Path(folder) / f"{name}.csv")


@pytest.fixture
def count_compilations():
    @contextlib.contextmanager
    def counting():
        events = []

        def listen(event, duration, **_):
            if event.endswith("backend_compile_duration"):
                events.append(event)

        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            yield events
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)

    return counting


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_code():
    """Thousands of live executables would exhaust the process's memory maps."""
    yield
    jax.clear_caches()

"""Which of a CPU's cores run a call on NumPy data. XLA keeps a loop on one, so sharing takes Python's threads."""

import functools
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jaxlib import xla_client

from jaxssm.core.hints import on_cpu

CORES = os.cpu_count() or 1
STEPS_FOR_A_THREAD = 2**13  # fewer take about as long as handing them over
SHARE_BYTES = 2**24  # XLA copies the data, and more would need fresh pages of memory for every call
FEWEST_ROWS = 8  # roughly, in a share made for that reason, since each repeats the work that its rows have in common

_threads = ThreadPoolExecutor(CORES, "jaxssm")


@functools.cache
def calling_thread() -> Any:
    """A CPU device that runs programs in the thread that calls them. Waking another takes longer than 100 steps."""
    client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    return client.devices()[0]


def on_all_cores(function: Callable[..., Any], batch: tuple[Any, ...], steps: int) -> Any:
    """function(*batch), from equal shares of its rows.

    The function returns NumPy arrays with a row for each, or with one that holds for all and is then not copied.
    """
    count = len(jax.tree.leaves(batch)[0])
    pieces = min(jax.tree.leaves(batch)[0].nbytes / SHARE_BYTES, count / FEWEST_ROWS)
    shares = min(CORES * math.ceil(pieces / CORES), count, count * steps // STEPS_FOR_A_THREAD)

    def for_all(leaf: np.ndarray) -> np.ndarray:
        return np.broadcast_to(leaf, (count, *leaf.shape[1:]))

    if shares < 2 or not on_cpu():
        return jax.tree.map(for_all, function(*batch))
    size = math.ceil(count / shares)
    # The last share overlaps its neighbour, so that one compilation serves all.
    rows = [slice(end - size, end) for end in [*range(size, count, size), count]]
    parts = list(_threads.map(lambda own: function(*jax.tree.map(lambda leaf: leaf[own], batch)), rows))

    def allocate(first: np.ndarray, *others: np.ndarray) -> np.ndarray:
        """A share that fell back to the careful route may have rows where the others have one."""
        is_shared = all(len(leaf) < size for leaf in (first, *others))
        return first if is_shared else np.empty((count, *first.shape[1:]), first.dtype)

    whole = jax.tree.map(allocate, *parts)

    def fill(start: int, own: slice, part: Any) -> None:
        for target, leaf in zip(jax.tree.leaves(whole), jax.tree.leaves(part), strict=True):
            if len(target) == count:
                target[start : own.stop] = leaf[start - own.stop :]

    list(_threads.map(fill, range(0, count, size), rows, parts))
    return jax.tree.map(for_all, whole)

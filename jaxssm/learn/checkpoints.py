"""Save a fit while it runs, and pick it up again."""

import hashlib
import os
import time
from typing import Any

import jax
import numpy as np

from jaxssm.core import archive
from jaxssm.learn.driver import Run
from jaxssm.learn.search import Method, Status


class Checkpoints:
    """The whole state of the search, with a fingerprint of the fit that it belongs to."""

    def __init__(self, path: Any, seconds: float, run: Run, methods: list[Method]) -> None:
        self._path, self._seconds, self._run, self._methods, self._saved = path, seconds, run, methods, -np.inf
        problem, digest = run.problem, hashlib.sha256()
        for leaf in jax.tree.leaves((run.search.model, problem.goal.freedom.masks, problem.goal.prior, run.minibatch)):
            digest.update(np.asarray(leaf).tobytes())
        extent = problem.source.extent
        self._fit = {
            "method": [type(method).__name__ for method in methods],
            "start, frozen entries, prior or mini-batches": digest.hexdigest(),
            "data": [int(extent.sequences), int(extent.values), f"{extent.checksum:.9g}"],
        }

    def resume(self) -> int | None:
        """Restore the run from the file, if there is one, and say which of the methods it had reached."""
        if not self._run.problem.source.agree_on(os.path.exists(self._path)):
            return None
        description, (histories, *leaves) = archive.read(self._path, "checkpoint")
        differences = [name for name, value in self._fit.items() if description["fit"].get(name) != value]
        if not differences:
            self._run.begin(self._methods[description["stage"]])
            expected, structure = jax.tree.flatten(self._run.search)
            differences = ["optimiser"] * (
                [(a.shape, a.dtype) for a in expected] != [(a.shape, a.dtype) for a in leaves]
            )
        if differences:
            raise ValueError(
                f"the checkpoint {self._path} is from a fit with another {differences[0]}. "
                "Delete it or choose another path"
            )
        search = jax.tree.unflatten(structure, leaves)
        # A fit that ran out of iterations goes on if it has been given more.
        more = (search.status == Status.MAX_ITER) & (search.iteration < self._run.problem.goal.max_iter)
        self._run.restore(
            search._replace(status=np.where(more, Status.RUNNING, search.status).astype(np.int32)), histories
        )
        return description["stage"]

    def save(self, stage: int, force: bool = False) -> None:
        if (force or time.monotonic() - self._saved >= self._seconds) and (
            jax.process_index() == 0 or not self._run.problem.source.is_distributed
        ):
            archive.write(
                self._path,
                "checkpoint",
                {"fit": self._fit, "stage": stage},
                [self._run.histories, *jax.tree.leaves(self._run.search)],
            )
            self._saved = time.monotonic()

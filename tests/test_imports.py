"""Imports point one way, and slow ones wait until they are needed."""

import ast
import subprocess
import sys
from pathlib import Path

import jaxssm

MAY_IMPORT = {
    "core": {"core"},
    "hmm": {"core", "hmm"},
    "kalman": {"core", "kalman"},
    "emissions": {"core", "emissions"},
    "learn": {"core", "learn"},
    "models": {"core", "hmm", "kalman", "emissions", "learn", "models"},
    "datasets": set(),
}
PACKAGE = Path(jaxssm.__file__).parent


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_layers():
    assert {path.parent.name for path in PACKAGE.glob("*/*.py")} == MAY_IMPORT.keys()
    for path in PACKAGE.glob("*/*.py"):
        layers = {name.split(".")[1] for name in imported(path) if name.startswith("jaxssm.")}
        assert layers <= MAY_IMPORT[path.parent.name], path


def test_optional_packages_stay_in_their_own_modules():
    for package, module in (("pandas", "frames.py"), ("matplotlib", "plot.py")):
        assert {
            path.name for path in PACKAGE.rglob("*.py") if any(name.startswith(package) for name in imported(path))
        } == {module}


def test_slow_imports_wait_until_they_are_used():
    slow = {"scipy.linalg", "scipy.ndimage", "scipy.optimize", "scipy.sparse", "scipy.special"}
    slow |= {"optax"} if sys.version_info >= (3, 15) else set()
    loaded = subprocess.check_output([sys.executable, "-c", "import jaxssm, sys; print(*sys.modules)"], text=True)
    assert not slow & set(loaded.split())

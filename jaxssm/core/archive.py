"""One .npz file of arrays and a JSON description: written atomically, and read without trusting it."""

import json
import math
import os
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

FORMAT_VERSION = 1
LARGEST_BYTES = 2**31  # of all the arrays, unpacked
LARGEST_DESCRIPTION = 2**24


def write(path: Any, kind: str, description: Any, arrays: list[Any]) -> None:
    path, arrays = Path(os.path.realpath(path)), [np.asarray(array) for array in arrays]
    text = json.dumps({"format": f"jaxssm {kind}", "version": FORMAT_VERSION, "content": description}).encode()
    if (
        sum(array.nbytes for array in arrays) + len(text) > LARGEST_BYTES - 2**20
        or len(text) > LARGEST_DESCRIPTION - 256
    ):
        raise ValueError(f"this {kind} is too large to be loaded again: the limit is {LARGEST_BYTES:,} bytes")
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with open(draft, "xb") as file:
            np.savez(file, *arrays, description=np.frombuffer(text, np.uint8), allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            draft.chmod(path.stat().st_mode)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def read(path: Any, kind: str) -> tuple[Any, list[np.ndarray]]:
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return _read(archive, path, kind)
        except (
            zipfile.BadZipFile,
            zlib.error,
            EOFError,
            NotImplementedError,
            RuntimeError,
            json.JSONDecodeError,
            UnicodeDecodeError,
        ) as error:
            raise ValueError(f"{path} is truncated, damaged or not a jaxssm file: {error}") from None


def _read(archive: zipfile.ZipFile, path: Any, kind: str) -> tuple[Any, list[np.ndarray]]:
    sizes = {member.filename: member.file_size for member in archive.infolist()}
    if sum(sizes.values()) > LARGEST_BYTES or sizes.get("description.npy", 0) > LARGEST_DESCRIPTION:
        raise ValueError(f"{path} is too large: it unpacks to {sum(sizes.values()):,} bytes")

    def array(name: str) -> np.ndarray:
        if name not in sizes:
            raise ValueError(f"{path} is not a jaxssm {kind}, or is damaged: it has no {name}")
        with archive.open(name) as member:
            np.lib.format.read_magic(member)
            shape, _, dtype = np.lib.format.read_array_header_1_0(member)
            if dtype.kind not in "biuf" or math.prod(shape) * dtype.itemsize > sizes[name]:
                raise ValueError(f"{path} is damaged: {name} claims to hold {shape} of {dtype}")
            member.seek(0)
            return np.lib.format.read_array(member, allow_pickle=False)

    header = json.loads(array("description.npy").tobytes())
    if not isinstance(header, dict) or header.get("format") != f"jaxssm {kind}" or "content" not in header:
        raise ValueError(f"{path} is not a jaxssm {kind}")
    if header.get("version") != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {header.get('version')}, "
            f"but this jaxssm reads version {FORMAT_VERSION}. A newer one is needed"
        )
    return header["content"], [array(f"arr_{index}.npy") for index in range(len(sizes) - 1)]

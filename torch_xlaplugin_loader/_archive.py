"""The file of a saved program: a ZIP archive, specified in docs/reference/export.md.

Later releases have to read every format version. Any change to what a file means needs a new one.
"""

import json
import os
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import jax.numpy as jnp
import numpy as np

from torch_xlaplugin_loader import _bytecode, _trees
from torch_xlaplugin_loader._program import Check, Dimension, Program, Range, Spec, Weight

FORMAT_VERSION = 2

FILE_NAME = "stablehlo.zip"

_FORMAT = "torch_xlaplugin.stablehlo"
_MANIFEST, _BYTECODE, _TEXT = "manifest.json", "forward.mlirbc", "forward.mlir"

PathLike = str | os.PathLike[str]


class FormatError(ValueError):
    """A file is damaged, is not a saved program, or is of a newer format."""


def _local(path: PathLike) -> Path:
    if "://" in os.fsdecode(path):
        raise ValueError(f"Programs are saved to and loaded from local paths, and {path} is a URL.")
    return Path(os.fsdecode(path)).expanduser()


def _entry(spec: Spec) -> dict[str, Any]:
    shape = [n._asdict() if isinstance(n, Dimension) else n for n in spec.shape]
    return {"shape": shape, "dtype": spec.dtype.name}


def _spec(entry: dict[str, Any]) -> Spec:
    shape = tuple(Dimension(**n) if isinstance(n, dict) else n for n in entry["shape"])
    return Spec(shape, jnp.dtype(entry["dtype"]))


def write(file: IO[bytes], program: Program, values: Iterable[Any], text: bool) -> None:
    """`values` has an array for each weight, or None to leave it out."""
    with zipfile.ZipFile(file, "w") as archive:

        def add(name: str, data: Any, compression: int = zipfile.ZIP_STORED) -> None:
            # Given only a name, zipfile would stamp the time, and equal programs would differ.
            member = zipfile.ZipInfo(name)
            member.external_attr = 0o644 << 16
            archive.writestr(member, data, compression)

        weights = []
        for index, (weight, value) in enumerate(zip(program.weights, values, strict=True)):
            name = f"weights/{index}"
            if value is not None:
                add(name, value.reshape(-1).view(np.uint8).data)
            described = {"names": weight.names, "kind": weight.kind, **_entry(weight.spec)}
            weights.append(described | {"file": None if value is None else name})
        add(_BYTECODE, program.bytecode)
        if text:
            add(_TEXT, _bytecode.to_text(program.bytecode), zipfile.ZIP_DEFLATED)
        manifest = {
            "format": _FORMAT,
            # The oldest version that can hold the program, so that older releases can load it too.
            "version": 2 if program.sizes else 1,
            "weights": weights,
            "inputs": list(map(_entry, program.inputs)),
            "random": program.random,
            "outputs": list(map(_entry, program.outputs)),
            "updates": program.updates,
            "checks": [check._asdict() for check in program.checks],
            "args": program.args,
            "kwargs": program.kwargs,
            "result": program.result,
        }
        if program.sizes:
            manifest["sizes"] = {name: bounds._asdict() for name, bounds in program.sizes.items()}
        add(_MANIFEST, json.dumps(manifest, indent=1, allow_nan=False))


def destination(path: PathLike) -> Path:
    """The file to write in the folder `path`, which is made if need be."""
    folder = _local(path)
    if folder.is_file():
        raise NotADirectoryError(f"A program is saved into a folder, but {folder} is a file.")
    folder.mkdir(parents=True, exist_ok=True)
    return folder / FILE_NAME


def _read_manifest(archive: zipfile.ZipFile, path: Path) -> dict[str, Any]:
    manifest = json.loads(archive.read(_MANIFEST)) if _MANIFEST in archive.namelist() else None
    if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT:
        raise FormatError(f"{path} is an archive, but not a program that torch_xlaplugin saved.")
    if manifest["version"] not in range(1, FORMAT_VERSION + 1):
        raise FormatError(
            f"{path} has format version {manifest['version']!r}, and this release reads up to "
            f"version {FORMAT_VERSION}. Upgrade torch_xlaplugin to load it."
        )
    return manifest


def _unpack(archive: zipfile.ZipFile, path: Path) -> tuple[Program, list[Any]]:
    manifest = _read_manifest(archive, path)
    program = Program(
        archive.read(_BYTECODE),
        [Weight(entry["names"], entry["kind"], _spec(entry)) for entry in manifest["weights"]],
        list(map(_spec, manifest["inputs"])),
        manifest["random"],
        list(map(_spec, manifest["outputs"])),
        manifest["updates"],
        [Check(entry["error"], entry["message"]) for entry in manifest["checks"]],
        manifest["args"],
        manifest["kwargs"],
        manifest["result"],
        {name: Range(**bounds) for name, bounds in manifest.get("sizes", {}).items()},
    )
    # A custom call would run whatever native code this process has registered under its name.
    if foreign := _bytecode.foreign_calls(program.bytecode):
        raise FormatError(f"{path} is not pure StableHLO: it calls {', '.join(foreign)}.")
    if not _bytecode.has_signature(program.bytecode, program.arguments, program.results):
        raise FormatError(f"{path} is damaged: its manifest does not describe its program.")
    # Try the trees on the smallest inputs, so that a damaged one fails here and not in a call.
    smallest = {name: bounds.min for name, bounds in program.sizes.items()}
    least = [spec.at(smallest) for spec in program.inputs]
    args, kwargs = _trees.build(program.args, least), _trees.build(program.kwargs, least)
    program.bind(args, kwargs, lambda spec, _: spec)
    _trees.build(program.result, program.outputs)

    def value(name: str | None, spec: Spec) -> np.ndarray | None:
        if name is None:
            return None
        return np.frombuffer(archive.read(name), spec.dtype).reshape(spec.shape)

    return program, [value(entry["file"], _spec(entry)) for entry in manifest["weights"]]


def read(path: PathLike) -> tuple[Program, list[Any]]:
    """The program in a folder, or in its file, and an array or None for each of its weights."""
    found = _local(path)
    if found.is_dir():
        if not (found / FILE_NAME).exists() and (found / "functions").is_dir():
            raise FormatError(
                f"{found} looks like a program in torch_xla's format, which torch_xlaplugin does "
                "not read. Export the model again."
            )
        found /= FILE_NAME
    with found.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return _unpack(archive, found)
        except (FormatError, MemoryError):
            raise
        except Exception as error:
            # zipfile, json, NumPy and MLIR have a dozen exceptions between them for wrong bytes.
            raise FormatError(
                f"{found} is damaged, cut short, or not a program that torch_xlaplugin saved "
                f"({type(error).__name__}: {error})."
            ) from error

"""The classes and functions of the public module `stablehlo`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree

from torch_xlaplugin._base import files
from torch_xlaplugin._export import conversion, execution
from torch_xlaplugin._export.arguments import spec_of
from torch_xlaplugin._lowering.ir.arrays import to_host
from torch_xlaplugin_loader import _archive, _bytecode, _trees


@dataclass
class StableHLOExportOptions:
    """How a program is converted and saved.

    `include_human_readable_text` saves the program's text beside its bytecode.
    `override_tracing_arguments` and `override_tracing_kwargs` are example inputs that fix the
    shapes of a program that was exported with dynamic ones. Without `save_weights`, `load` has to
    be given the parameters and buffers.
    """

    include_human_readable_text: bool = True
    override_tracing_arguments: Sequence[Any] | None = None
    override_tracing_kwargs: Mapping[str, Any] | None = None
    save_weights: bool = True


def _check_method(name: str | None) -> None:
    if name not in (None, "forward"):
        raise ValueError(f"An exported program has one method, 'forward', and not {name!r}.")


class StableHLOGraphModule:
    """A StableHLO program and its weights. `exported_program_to_stablehlo` and `load` make one."""

    def __init__(
        self,
        runner: execution.Runner,
        options: StableHLOExportOptions | None = None,
        out_spec: Any = None,
    ) -> None:
        self._runner, self._program = runner, runner.program
        self._options = options or StableHLOExportOptions()
        self._out_spec = out_spec  # Has the results' classes. A loaded program has only names.

    @torch.compiler.disable
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Records the program in the step. The results are xla tensors with no gradient."""
        outputs = self._runner(args, kwargs)
        if self._out_spec is None:
            return _trees.build(self._program.result, outputs)
        leaves = [_trees.build(leaf, outputs) for leaf in _trees.leaves(self._program.result)]
        return _pytree.tree_unflatten(leaves, self._out_spec)

    def evaluate(self, method_name: str, args: Sequence[Any]) -> Any:
        """Calls the program with `args`. `method_name` has to be "forward"."""
        _check_method(method_name)
        return self(*args)

    def get_stablehlo_text(self, method_name: str | None = None) -> str:
        """The program as MLIR text, in which the weights are arguments."""
        _check_method(method_name)
        return _bytecode.to_text(self._program.bytecode)

    def get_stablehlo_bytecode(self, method_name: str | None = None) -> bytes:
        """StableHLO's portable artifact, which holds no weights."""
        _check_method(method_name)
        return self._program.bytecode

    def __str__(self) -> str:
        return self.get_stablehlo_text()

    def save(
        self, directory_path: _archive.PathLike, options: StableHLOExportOptions | None = None
    ) -> None:
        """Writes `stablehlo.zip` into the folder, and replaces an earlier one atomically."""
        options = options or self._options
        values = (
            self._runner.weight(index)
            if options.save_weights or weight.kind == "constant"
            else None
            for index, weight in enumerate(self._program.weights)
        )
        with files.replacing(_archive.destination(directory_path)) as file:
            _archive.write(file, self._program, values, options.include_human_readable_text)

    @classmethod
    def load(
        cls, directory_path: _archive.PathLike, weights: Mapping[str, torch.Tensor] | None = None
    ) -> "StableHLOGraphModule":
        """Loads a saved folder or file. `weights` replaces saved weights, by `state_dict` name."""
        program, stored = _archive.read(directory_path)
        values = program.complete(stored, weights or {}, spec_of)
        arrays = [to_host(x) if isinstance(x, torch.Tensor) else x for x in values]
        return cls(execution.Runner(program, arrays))


def exported_program_to_stablehlo(
    exported_model: ExportedProgram, options: StableHLOExportOptions | None = None
) -> StableHLOGraphModule:
    """Converts the result of `torch.export.export` to StableHLO. Its weights are copied."""
    if not isinstance(exported_model, ExportedProgram):
        raise TypeError(
            "exported_program_to_stablehlo takes the result of torch.export.export(model, args), "
            f"but got {type(exported_model).__name__}."
        )
    options = options or StableHLOExportOptions()
    args, kwargs = options.override_tracing_arguments, options.override_tracing_kwargs
    # The program's dtypes were fixed when it was exported, and autocast must not change them.
    with torch.autocast("xla", enabled=False), torch.autocast("cpu", enabled=False):
        if args is not None or kwargs is not None:
            module = exported_model.module()
            exported_model = torch.export.export(module, tuple(args or ()), dict(kwargs or {}))
        program, weights, out_spec = conversion.convert(exported_model)
    return StableHLOGraphModule(execution.Runner(program, weights), options, out_spec)


def save_as_stablehlo(
    exported_model: ExportedProgram,
    stablehlo_dir: _archive.PathLike,
    options: StableHLOExportOptions | None = None,
) -> None:
    """Converts the result of `torch.export.export`, and saves it into `stablehlo_dir`."""
    exported_program_to_stablehlo(exported_model, options).save(stablehlo_dir)


def save_torch_model_as_stablehlo(
    torchmodel: torch.nn.Module,
    args: tuple[Any, ...],
    path: _archive.PathLike,
    options: StableHLOExportOptions | None = None,
) -> None:
    """Exports a module with the example inputs `args`, converts it, and saves it into `path`."""
    save_as_stablehlo(torch.export.export(torchmodel, args), path, options)

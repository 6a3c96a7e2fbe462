"""What a dry run finds out about one program."""

from typing import Any, TypedDict

from torch_xlaplugin._dry_run import launches
from torch_xlaplugin._dry_run.gpus import Gpu
from torch_xlaplugin._lowering import collectives
from torch_xlaplugin._lowering.graph import Graph
from torch_xlaplugin._runtime import startup


class Report(TypedDict):
    name: str
    rank: int
    gpu: str
    operators: int
    kernels: int
    scalar_kernels: int
    copies: int
    library_calls: dict[str, int]
    argument_bytes: int
    output_bytes: int
    temporary_bytes: int
    sent_bytes: int
    gpu_bytes: int
    fits: bool
    hlo: str


def describe(compiled: Any, name: str, rank: int, graph: Graph, gpu: Gpu) -> Report:
    hlo, memory = compiled.as_text(), compiled.memory_analysis()
    launched = launches.count(hlo)
    outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    needed = memory.argument_size_in_bytes + outputs + memory.temp_size_in_bytes
    return Report(
        name=name,
        rank=rank,
        gpu=gpu.name,
        operators=len(graph.nodes),
        kernels=launched.kernels,
        scalar_kernels=launched.scalar_kernels,
        copies=launched.copies,
        library_calls=launched.library_calls,
        argument_bytes=memory.argument_size_in_bytes,
        output_bytes=outputs,
        temporary_bytes=memory.temp_size_in_bytes,
        sent_bytes=sum(map(collectives.bytes_sent, graph.collectives)),
        gpu_bytes=gpu.memory_mib << 20,
        fits=needed <= startup.MEMORY_FRACTION * (gpu.memory_mib << 20),
        hlo=hlo,
    )


def _megabytes(count: int) -> str:
    return f"{count / 1e6:,.1f} MB"


def as_text(report: Report, heading: str) -> str:
    parts = {
        "arguments": report["argument_bytes"],
        "new outputs": report["output_bytes"],
        "temporaries": report["temporary_bytes"],
    }
    needed, available = sum(parts.values()), report["gpu_bytes"]
    calls = ", ".join(f"{count} {name}" for name, count in report["library_calls"].items())
    verdict = "fits" if report["fits"] else "DOES NOT FIT"
    return (
        f"dry_run: {heading}, {report['name']}, of {report['operators']:,} operators\n"
        f"  kernels        {report['kernels']:,}, of which {report['scalar_kernels']:,} on "
        f"scalars alone, and {report['copies']:,} copies\n"
        f"  library calls  {calls or 'none'}\n"
        f"  memory         {' + '.join(f'{_megabytes(n)} {part}' for part, n in parts.items())}\n"
        f"                 {verdict}: {needed / available:.1%} of {_megabytes(available)}\n"
    ) + (f"  sends          {_megabytes(sent)}\n" if (sent := report["sent_bytes"]) else "")

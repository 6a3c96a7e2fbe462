"""Compiles a program in plainer ways if the usual one fails, so that the job can go on."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

from jax.stages import Compiled, Lowered

from torch_xlaplugin._base import call_sites, statistics
from torch_xlaplugin._lowering import selection
from torch_xlaplugin._runtime.platforms.base import Options, Platform

_MAX_CAUSE_LENGTH = 300


class Retry(NamedTuple):
    cause: str
    remedy: str


due: Retry | None = None
_warned = False


def after(
    failure: Exception, platform: Platform, lower: Callable[[], Lowered], options: Options
) -> tuple[Compiled, Retry]:
    """Gives up as little as it can. If nothing helps, it raises `failure`."""
    cause = f"{type(failure).__name__}: {failure}".splitlines()[0][:_MAX_CAUSE_LENGTH]
    if plainer := platform.plainer_options:
        try:
            remedy = " ".join(f"--{name}={value}".lower() for name, value in plainer.items())
            return lower().compile({**options, **plainer}), Retry(cause, remedy)
        except Exception:
            pass
    try:
        with selection.retrying():
            executable = lower().compile({**options, **platform.plainest_options})
    except Exception:
        raise failure from None
    return executable, Retry(cause, "portable lowerings and XLA's plainest options")


def note(retry: Retry | None) -> None:
    """Also of a program from the disk cache, which is no faster for that."""
    global due
    if retry:
        statistics.count("RetriedCompile")
        due = None if _warned else due or retry


def warn() -> None:
    """Apart from `note`, so that a filter that makes warnings errors cannot fail a step."""
    global due, _warned
    if due:
        retry, due, _warned = due, None, True
        line, *_ = *call_sites.stack(), call_sites.UNKNOWN
        warnings.warn_explicit(
            f"XLA failed to compile a step in the usual way, and has compiled it with "
            f"{retry.remedy}. It may run more slowly. The counter RetriedCompile counts such "
            f"steps. The failure was {retry.cause}",
            UserWarning,
            line.file,
            line.number,
        )

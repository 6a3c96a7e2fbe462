"""Compiles a program in plainer ways if the usual one fails, so that the job can go on."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from jax.stages import Compiled, Lowered

from torch_xlaplugin._lowering import selection
from torch_xlaplugin._runtime.platforms.base import Options, Platform

_MAX_CAUSE_LENGTH = 300


class Retry(NamedTuple):
    cause: str
    remedy: str


def after(
    failure: Exception, platform: Platform, lower: Callable[[], Lowered], options: Options
) -> tuple[Compiled, Retry]:
    """Retries with plainer options, then with portable lowerings too, then raises `failure`."""
    cause = f"{type(failure).__name__}: {failure}".splitlines()[0][:_MAX_CAUSE_LENGTH]
    if plainer := platform.plainer_options:
        remedy = " ".join(f"--{name}={value}".lower() for name, value in plainer.items())
        with contextlib.suppress(Exception):
            return lower().compile({**options, **plainer}), Retry(cause, remedy)
    try:
        with selection.retrying():
            executable = lower().compile({**options, **platform.plainest_options})
    except Exception:
        raise failure from None
    return executable, Retry(cause, "portable lowerings and XLA's plainest options")

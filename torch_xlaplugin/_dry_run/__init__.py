"""Compiling a script's programs for a GPU that is not there."""

import json
import os

# Carries a dry run into the processes that its script starts.
VARIABLE = "_TORCH_XLAPLUGIN_DRY_RUN"


def resume() -> None:
    """Joins the dry run that started this process, if one did."""
    if settings := os.environ.get(VARIABLE):
        from torch_xlaplugin._dry_run.rehearsal import Rehearsal

        Rehearsal(*json.loads(settings)).begin()

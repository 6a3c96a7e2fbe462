"""Compiles a script's programs for a GPU, with no GPU. It does not run them there.

python -m torch_xlaplugin.debug.dry_run --gpu h100 --json OUT script.py [arguments]
"""

import sys

from torch_xlaplugin._dry_run.command import main

__all__ = ["main"]

if __name__ == "__main__":
    sys.exit(main())

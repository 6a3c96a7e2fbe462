"""Text for a person at a terminal."""

import sys


def escaped(text: str) -> str:
    """`text` on one line, with nothing in it that a terminal would obey."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def complain(message: object) -> None:
    print(f"torch_xlaplugin: {message}", file=sys.stderr, flush=True)

"""Text for a person at a terminal."""

import sys


def escaped(text: str) -> str:
    """Escapes newlines and control characters, so that `text` is safe to print on one line."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def complain(message: object) -> None:
    print(f"torch_xlaplugin: {message}", file=sys.stderr, flush=True)

"""Writes docs/reference/operators.md from the verdicts of a full run."""

import collections
import importlib.metadata
import os
import string
from pathlib import Path

import expectations

_MODES = {
    "float32": "float32",
    "strided": "float32, non-contiguous inputs",
    "int64": "int64",
    "bfloat16": "bfloat16",
    "float16": "float16",
    "bool": "bool",
    "complex64": "complex64",
    "gradient": "float32 gradients",
    "out": "`out=` variants",
    "inplace": "In-place variants",
    "foreach": "`_foreach_` operators",
    "foreach_inplace": "In-place `_foreach_` operators",
    "errors": "Bad input raises eager's exception",
}


def is_failure(record):
    return record["status"] in ("wrong", "error", "crash")


def surprise(record):
    """How the record differs from the expectations, if it does."""
    listed = (record["operator"], record["mode"]) in expectations.KNOWN_FAILURES
    if is_failure(record) != listed:
        return "passes, but is listed as failing" if listed else "fails"
    if unlisted := set(record["fallbacks"]) - expectations.FALLBACKS.keys():
        return f"has a fallback that is not listed: {', '.join(sorted(unlisted))}"
    return None


def _table(header, rows):
    if not rows:
        return "None."
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def _names(names):
    return ", ".join(f"`{name}`" for name in sorted(set(names)))


def _grouped(pairs):
    groups = collections.defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return groups


def _figures(records):
    rows = []
    for mode, title in _MODES.items():
        own = [r for r in records if r["mode"] == mode and r["status"] not in ("none", "shapes")]
        if own:
            right = [record for record in own if record["status"] == "right"]
            native = [record for record in right if not record["fallbacks"]]
            shares = [f"{len(part)} ({len(part) / len(own):.1%})" for part in (right, native)]
            rows.append([title, len(own), shares[0], "" if mode == "errors" else shares[1]])
    return _table(["Check", "Operators", "Right", "Right with no fallback"], rows)


def _fallbacks(records):
    names = sorted({name for record in records for name in record["fallbacks"]})
    groups = _grouped((expectations.FALLBACKS.get(name, "Not explained."), name) for name in names)
    return _table(["Operators", "Reason"], [[_names(v), k] for k, v in groups.items()])


def _failures(records):
    reasons = expectations.KNOWN_FAILURES
    groups = _grouped(
        ((reasons.get((r["operator"], r["mode"]), "Not explained."), r["mode"]), r["operator"])
        for r in records
        if is_failure(r)
    )
    rows = [[_names(names), mode, reason] for (reason, mode), names in groups.items()]
    return _table(["Operators", "Check", "Reason"], rows)


def _left_out(records):
    reasons = expectations.SHAPES_ONLY | expectations.NOT_RUN
    for record in records:
        if record["mode"] == "float32" and record["status"] in ("shapes", "none"):
            drawn = record["status"] == "shapes"
            reason = "The result is random." if drawn else "The CPU accepts none of its samples."
            reasons.setdefault(record["operator"], reason)
    groups = _grouped((reason, name) for name, reason in reasons.items())
    return _table(["Operators", "Reason"], [[_names(v), k] for k, v in groups.items()])


def page(verdicts, samples, quick):
    records = list(verdicts.values())
    template = string.Template(Path(__file__).with_name("operators.md.in").read_text())
    return template.substitute(
        torch=importlib.metadata.version("torch"),
        jax=importlib.metadata.version("jax"),
        platform=os.environ.get("PJRT_DEVICE", "CPU"),
        flags=", with LLVM's optimiser and XLA's fusion emitters off (`--quick`)" if quick else "",
        samples=samples,
        crashes=sum(record["status"] == "crash" for record in records),
        figures=_figures(records),
        fallbacks=_fallbacks(records),
        failures=_failures(records),
        left_out=_left_out(records),
    )

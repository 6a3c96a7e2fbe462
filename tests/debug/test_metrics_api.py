import re
import time

import pytest
import torch
from support import XLA, samples

import torch_xlaplugin as xla
import torch_xlaplugin.core.xla_model as xm
from torch_xlaplugin.debug import metrics

METRICS = (
    "CompileTime ExecuteTime LazyTracing TransferToDeviceTime TransferFromDeviceTime InboundData "
    "OutboundData TensorsGraphSize InputOutputAliasCount"
)


def two_steps(size):
    """Each test passes a size of its own, so that the first step compiles."""
    for _ in range(2):
        x = torch.ones(size).to(XLA).sin().cos()
        xla.sync()
    x.cpu()


def test_counters_and_metrics_tell_what_happened():
    assert metrics.metric_data("ExecuteTime") is metrics.counter_value("MarkStep") is None
    two_steps(101)
    counters = {"MarkStep": 2, "UncachedCompile": 1, "CachedCompile": 1, "ExecuteComputation": 2}
    for name, value in (counters | {"xla::sin": 2, "xla::cos": 2}).items():
        assert name in metrics.counter_names() and metrics.counter_value(name) == value
    assert set(METRICS.split()) <= set(metrics.metric_names())
    assert metrics.metric_data("OutboundData")[:2] == (2, 808)
    assert metrics.metric_data("InboundData")[:2] == (1, 404)
    assert metrics.metric_data("TensorsGraphSize")[:2] == (2, 4)
    count, total, points = metrics.metric_data("ExecuteTime")
    assert count == len(points) == 2 and total == sum(value for _, value in points)


@pytest.mark.cpu
def test_counters_and_metrics_are_cleared_apart():
    two_steps(102)
    metrics.clear_counters()
    assert metrics.counter_names() == [] and metrics.metric_names()
    two_steps(102)
    metrics.clear_metrics()
    assert metrics.metric_names() == [] and metrics.counter_names()
    metrics.clear_all()
    assert metrics.metrics_report() == ""


@pytest.mark.cpu
def test_reports_have_torch_xlas_format():
    two_steps(103)
    metric = (
        r"Metric: \w+\n  TotalSamples: \d+\n  Accumulator: \S+\n"
        r"(  ValueRate: \S+ / second\n  Rate: \S+ / second\n)?"
        r"  Percentiles: 1%=\S+; 5%=\S+; 10%=\S+; 20%=\S+; 50%=\S+; 80%=\S+; 90%=\S+; 95%=\S+; "
        r"99%=\S+\n"
    )
    full, short = metrics.metrics_report(), metrics.short_metrics_report()
    for report in (full, short):
        assert re.fullmatch(rf"({metric})+(Counter: \S+\n  Value: \d+\n)+", report)
    assert "Metric: InboundData\n  TotalSamples: 1\n  Accumulator: 412.00B\n" in full
    assert re.search(r"CompileTime\n.*\n  Accumulator: (\d\ds)?(\d{3}ms)?\d{3}\.\d{3}us\n", short)
    assert "xla::sin" in full and "xla::sin" not in short
    chosen = metrics.short_metrics_report(["xla::sin"], ["InboundData"])
    assert re.findall(r"^\w+: (\S+)", chosen, re.MULTILINE) == ["InboundData", "xla::sin"]


def test_samples_are_bounded_and_totals_are_not():
    x = torch.ones(1).to(XLA)
    for _ in range(1500):
        x.neg().cpu()
    for name in ("LazyTracing", "ExecuteTime", "InboundData"):
        count, _, points = metrics.metric_data(name)
        assert (count, len(points)) == (1500, 1024)


def test_execute_time_has_a_sample_a_run_and_never_exceeds_the_wall_clock():
    x = torch.eye(400).to(XLA)

    def steps(count):
        nonlocal x
        for _ in range(count):
            x = x @ x @ x
            xla.sync()
        xm.wait_device_ops()

    steps(1)
    metrics.clear_all()
    start = time.perf_counter_ns()
    steps(8)
    wall = time.perf_counter_ns() - start
    assert samples("ExecuteTime") == 8
    assert 0 < metrics.metric_data("ExecuteTime")[1] <= wall

"""Traces, read back with XProf's own library and as Perfetto's JSON."""

import gzip
import json
import socket
import subprocess
import sys

import jax
import pytest
import torch
from support import XLA, run_python
from xprof.convert import raw_to_tool_data

import torch_xlaplugin as xla
from torch_xlaplugin._base import call_sites, events
from torch_xlaplugin._debug import attribution
from torch_xlaplugin._executor.executor import executor
from torch_xlaplugin.debug import metrics
from torch_xlaplugin.debug import profiler as xp


@pytest.fixture
def step():
    weight = torch.full((64, 64), 0.01).to(XLA).requires_grad_()
    optimizer = torch.optim.SGD([weight], lr=1e-6)

    def run(scope="forward"):
        optimizer.zero_grad()
        with xp.Trace(scope):
            product = torch.ones(64, 64).to(XLA) @ weight
        product.square().sum().backward()
        optimizer.step()
        xla.sync(wait=True)

    run.product_line = f"{__file__}:{run.__code__.co_firstlineno + 3}"
    run()
    return run


@pytest.fixture
def server():
    server = xp.start_server(0)
    yield server
    server.stop()


def spans(trace):
    return [event for event in json.loads(trace)["traceEvents"] if event.get("ph") == "X"]


def perfetto(folder):
    [file] = folder.rglob("*.trace.json.gz")
    return spans(gzip.decompress(file.read_bytes()))


def xprof(folder, tool, **options):
    [file] = folder.rglob("*.xplane.pb")
    return raw_to_tool_data.xspace_to_tool_data([str(file)], tool, options)[0]


def products(found):
    return [e["args"] for e in found if e.get("args", {}).get("operator") == "aten::mm"]


CLIENTS = {
    "ours": "from torch_xlaplugin.debug.profiler import trace; print(flush=True); "
    "trace('localhost:{}', {!r}, 1000)",
    "xprof": "from xprof.convert._pywrap_profiler_plugin import trace; print(flush=True); "
    "trace('localhost:{}', {!r}, '', True, 1000, 1, dict())",
}


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.sampled(1)
def test_a_second_process_captures_step_times_and_lines(client, step, server, tmp_path):
    program = CLIENTS[client].format(server.port, str(tmp_path))
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        while process.poll() is None:
            step()
    assert process.returncode == 0

    tables = json.loads(xprof(tmp_path, "overview_page"))
    [steps] = [table for table in tables if "steptime_ms_average" in table.get("p", {})]
    assert float(steps["p"]["steptime_ms_average"]) > 0
    assert steps["rows"]
    for found in (spans(xprof(tmp_path, "trace_viewer")), perfetto(tmp_path)):
        assert {(p["source"], p["scope"], p.get("pass")) for p in products(found)} == {
            (step.product_line, "forward", None),
            (step.product_line, "forward", "backward"),
        }


def test_a_program_that_ends_during_a_capture_leaves_its_trace(tmp_path):
    run_python(f"""
        import time, torch
        from torch_xlaplugin._base import events
        from torch_xlaplugin.debug import profiler as xp

        xp.trace_detached(f"localhost:{{xp.start_server(0).port}}", {str(tmp_path)!r}, 3_600_000)
        while not events.listeners:
            time.sleep(0.01)
        torch.ones(1).to("xla").neg().item()
    """)
    assert "aten::neg" in {event["args"].get("operator") for event in perfetto(tmp_path)}


def test_each_run_has_its_own_scope_names_and_they_cause_no_compile(step, tmp_path):
    metrics.clear_all()
    names = [f'step {n}: "a"\n#b=c,#\\' for n in range(3)]
    xp.start_trace(tmp_path)
    for name in names:
        step(name)
    xp.stop_trace()
    assert metrics.counter_value("CachedCompile") == 3
    for found in (spans(xprof(tmp_path, "trace_viewer")), perfetto(tmp_path)):
        assert {product["scope"] for product in products(found)} == set(names)
        assert set(names) <= {event["name"] for event in found}
    assert [e["args"]["step_num"] for e in perfetto(tmp_path) if e["name"] == "step"] == [0, 1, 2]


def test_a_program_loaded_from_disk_has_its_lines(step, tmp_path):
    executor.programs.entries.clear()
    metrics.clear_all()
    step()
    assert metrics.counter_value("PersistentCacheHit") == 1
    xp.start_trace(tmp_path)
    step()
    [file] = xp.stop_trace().glob("*.xplane.pb")
    assert {product["source"] for product in products(perfetto(tmp_path))} == {step.product_line}
    assert b"/forward/backward/aten_mm" in file.read_bytes()


def test_step_traces_are_the_steps_and_anything_is_legal_inside_scopes(tmp_path):
    weight = torch.ones(2).to(XLA).requires_grad_()
    optimizer, scaler = torch.optim.SGD([weight], lr=0.25), xla.amp.GradScaler()

    @xp.trace_me("update")
    def update():
        optimizer.zero_grad()
        scaler.scale(weight.sum()).backward()
        xla.sync()
        scaler.step(optimizer)
        scaler.update()
        return weight[0].item()

    with xp.Trace("epoch", number=7):
        xp.start_trace(tmp_path)
        for number in (41, 42):
            with xp.StepTrace("train", step_num=number):
                value = update()
        xp.stop_trace()
    assert value == 0.5
    found = perfetto(tmp_path)
    assert {e["args"]["step_num"] for e in found if "step_num" in e["args"]} == {41, 42}
    assert [e["args"] for e in found if e["name"] == "epoch"] == [{"number": 7}]
    assert "epoch/train/update" in {event["args"].get("scope") for event in found}


def test_numbered_scope_names_take_bounded_memory():
    for number in range(20_000):
        with xp.Trace(f"step {number}"):
            pass
    assert len(call_sites._scopes) == 1 << 14
    assert call_sites._scopes[call_sites.scope_number(("new",))] == ("new",)


def test_torch_profiler_sees_operators_and_record_function(step):
    with torch.profiler.profile() as profile, torch.profiler.record_function("mine"):
        step()
    assert {"mine", "aten::mm", "MmBackward0"} <= {event.key for event in profile.key_averages()}


@pytest.mark.parametrize("activity", ["CPU", "PrivateUse1"])
def test_torch_profiler_shows_runs_and_their_kernels(step, tmp_path, activity):
    activities = {getattr(torch.profiler.ProfilerActivity, name) for name in ("CPU", activity)}
    with torch.profiler.profile(activities=activities) as profile:
        step()
        step()
    rows = profile.key_averages()
    [run] = [row for row in rows if row.key.startswith("xla run")]
    [product] = [
        row
        for row in rows
        if step.product_line.rpartition("/")[2] + " (" in row.key and "::mm" in row.key
    ][:1]
    assert run.count == product.count == 2
    assert 0 < product.self_device_time_total < run.device_time_total
    assert "Self XLA time total" in rows.table(sort_by="self_device_time_total")

    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    found = spans((tmp_path / "trace.json").read_text())
    first = min((span for span in found if span["name"] == run.key), key=lambda span: span["ts"])
    recorded = min(span["ts"] for span in found if span["name"] == "aten::mm")
    kernel = min((span for span in found if span["name"] == product.key), key=lambda s: s["ts"])
    assert recorded < first["ts"] <= kernel["ts"] <= first["ts"] + first["dur"]
    assert kernel["args"]["source"] == step.product_line


def test_torch_profiler_takes_a_compile_out_of_the_read_and_runs_what_is_pending():
    with torch.profiler.profile() as profile:
        x = torch.ones(3, device=XLA).exp()
        x.sum().item()
        x.sin_()
    compiles = [event for event in profile.events() if event.name == "xla compile"]
    assert compiles[0].cpu_parent.name == "aten::_local_scalar_dense"
    assert sum(event.name.startswith("xla run") for event in profile.events()) == 2


def test_torch_profiler_follows_a_schedule_beside_another_profile(step, tmp_path):
    counts = []

    def count(profile):
        counts.append(sum(e.self_device_time_total > 0 for e in profile.events()))

    schedule = torch.profiler.schedule(wait=1, warmup=1, active=2)
    xp.start_trace(tmp_path)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=count) as profile:
        for _ in range(8):
            step()
            profile.step()
    xp.stop_trace()
    assert counts == [2, 2] and not events.listeners


def test_the_server_is_on_loopback_and_its_port_is_not_shared(server):
    with open("/proc/net/tcp") as four, open("/proc/net/tcp6") as six:
        rows = [row.split() for row in (*four, *six)]
    bound = [row[1] for row in rows if row[1].endswith(f":{server.port:04X}") and row[3] == "0A"]
    assert [address[-13:-5] for address in bound] == ["0100007F"]
    with pytest.raises(RuntimeError, match=f"127.0.0.1:{server.port}: the port is busy"):
        xp.start_server(server.port)


def test_an_unreachable_server_is_an_error(tmp_path, capsys):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(ConnectionError, match=f"No profiler answers at {address}"):
            xp.trace(address, tmp_path, interval_s=0.01)
        xp.trace_detached(address, tmp_path, num_tracing_attempts=1).join()
    assert "No profiler answers" in capsys.readouterr().err


def test_a_second_capture_is_refused_and_the_first_is_kept(step, server, tmp_path):
    xp.start_trace(tmp_path / "first")
    with pytest.raises(RuntimeError, match="already running"):
        xp.start_trace(tmp_path / "second")
    with pytest.raises(RuntimeError, match="already running"):
        xp.trace(f"localhost:{server.port}", tmp_path / "second")
    step()
    assert products(perfetto(xp.stop_trace()))
    xp.trace_detached(f"localhost:{server.port}", tmp_path / "second", duration_ms=10).join()
    assert list((tmp_path / "second").rglob("*.xplane.pb"))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda _: xp.start_trace(f"{__file__}/x"), OSError, "cannot be written to"),
        (lambda _: xp.start_trace("gs://bucket/x"), ValueError, "local folder"),
        (lambda _: xp.stop_trace(), RuntimeError, "call start_trace first"),
        (lambda _: xp.start_server(70_000), ValueError, "from 0 to 65535"),
        (lambda folder: xp.trace("localhost", folder), ValueError, "not a profiler's address"),
        (lambda folder: xp.trace_detached("localhost:1", folder, 0), ValueError, "cannot last"),
    ],
)
def test_bad_input_is_a_clear_error(call, error, message, tmp_path):
    with pytest.raises(error, match=message):
        call(tmp_path)
    assert not events.listeners


@pytest.mark.parametrize("loudly", [False, True])
def test_the_host_trace_outlives_a_failure_of_device_tracing(
    loudly, step, tmp_path, monkeypatch, capsys
):
    def stop_and_fail(stop=jax.profiler.stop_trace):
        stop()
        raise RuntimeError("CUPTI_ERROR_INSUFFICIENT_PRIVILEGES")

    if loudly:
        monkeypatch.setattr(jax.profiler, "stop_trace", stop_and_fail)
    else:
        monkeypatch.setattr(attribution, "_operations", lambda plane: ())
    xp.start_trace(tmp_path)
    step()
    xp.stop_trace()
    [message] = capsys.readouterr().err.splitlines()
    assert "Device tracing failed" in message
    assert ("INSUFFICIENT_PRIVILEGES" in message) == loudly
    assert {"step", "forward", "mark_step"} <= {event["name"] for event in perfetto(tmp_path)}

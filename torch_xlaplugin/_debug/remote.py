"""Profiling from another process: a server and a client for XLA's profiler service.

jaxlib's own server listens on every interface, shares a busy port silently, and writes wherever a
client tells it to. This one listens where it is asked to, and only ever answers with the trace.
"""

import os
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc  # type: ignore[import-untyped]

from torch_xlaplugin._base.console import complain
from torch_xlaplugin._debug import messages, planes, profiles

_SERVICE = "tensorflow.ProfilerService"
_POLL_SECONDS = 0.02
_ADDRESS = re.compile(r"(?:\w+://)?(?:(\[[\w:.%]+\]|[\w.-]*):)?(\d+)/?")


class _ThreadPerCall(Executor):
    """At exit, Python would join a pool's threads before `_sleep` can see the main thread end."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()

        def run() -> None:
            try:
                future.set_result(function(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, name="xla-profiler", daemon=False).start()
        return future


def _sleep(seconds: float, context: Any) -> None:
    """Ends early if the client disconnects or the script ends."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        if not (context.is_active() and threading.main_thread().is_alive()):
            return
        time.sleep(min(left, _POLL_SECONDS))


def _profile(request: Any, context: Any) -> Any:
    options = request.options
    _sleep(options.start_timestamp_ns / 1e9 - time.time(), context)
    try:
        running = profiles.Profile(
            options.host_tracer_level, options.device_tracer_level, begins_mid_step=True
        )
    except RuntimeError as error:
        context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
    _sleep((options.duration_ms or request.duration_ms) / 1e3, context)
    files = running.stop()
    return messages.Response(files=[{"name": name, "data": data} for name, data in files.items()])


class Server:
    """Listens until `stop` is called or the process ends."""

    def __init__(self, host: str, port: int) -> None:
        port = int(port) if str(port).strip().isdecimal() else port
        if not isinstance(port, int) or not 0 <= port < 2**16:
            raise ValueError(f"A port is a number from 0 to 65535, not {port!r}.")
        method = grpc.unary_unary_rpc_method_handler(
            _profile, messages.Request.FromString, messages.Response.SerializeToString
        )
        handler = grpc.method_handlers_generic_handler(_SERVICE, {"Profile": method})
        self._server = grpc.server(_ThreadPerCall(), [handler], options=[("grpc.so_reuseport", 0)])
        address = f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"
        try:
            self.port: int = self._server.add_insecure_port(address)
        except RuntimeError:
            raise RuntimeError(
                f"The profiler cannot listen on {address}: the port is busy or reserved, or the "
                "address is not this machine's. Choose another port, or 0 for any free one."
            ) from None
        self._server.start()
        _servers.add(self)

    def stop(self) -> None:
        self._server.stop(None).wait()
        _servers.discard(self)


# Keeps running servers alive, since gRPC stops one that is garbage-collected.
_servers: set[Server] = set()


def _addresses(given: str | int) -> list[str]:
    found = []
    for part in str(given).split(","):
        match = _ADDRESS.fullmatch(part.strip())
        if not match or not 0 < int(match[2]) < 2**16:
            raise ValueError(f"{part!r} is not a profiler's address, such as 'localhost:9012'.")
        found.append(f"{match[1] or 'localhost'}:{match[2]}")
    return found


def _fetch(address: str, request: Any, attempts: int, interval: float, timeout: float) -> Any:
    options = [
        ("grpc.max_receive_message_length", -1),
        ("grpc.enable_http_proxy", 0),
        ("grpc.use_local_subchannel_pool", 1),  # A new attempt does not inherit the last failure.
    ]
    delay = max(request.options.start_timestamp_ns / 1e9 - time.time(), 0)
    give_up = time.monotonic() + timeout
    while True:
        with grpc.insecure_channel(address, options) as channel:
            call = channel.unary_unary(
                f"/{_SERVICE}/Profile",
                messages.Request.SerializeToString,
                messages.Response.FromString,
            )
            try:
                return call(request, timeout=delay + request.duration_ms / 1e3 + timeout)
            except grpc.RpcError as error:
                code, details = error.code(), error.details()
        if code == grpc.StatusCode.DEADLINE_EXCEEDED:
            raise TimeoutError(f"The profiler at {address} sent no trace within {timeout} s.")
        if code != grpc.StatusCode.UNAVAILABLE:
            raise RuntimeError(f"The profiler at {address} gave no trace: {details}")
        attempts -= 1
        if attempts <= 0 or time.monotonic() + interval > give_up:
            raise ConnectionError(
                f"No profiler answers at {address}. Has that process called start_server? From "
                f"another machine, forward the port with `ssh -L`. gRPC says: {details}"
            )
        time.sleep(interval)


@dataclass
class Request:
    """The arguments of `profiler.trace`, checked."""

    service_addr: str
    logdir: str | os.PathLike[str]
    duration_ms: int
    attempts: int
    host_level: int
    device_level: int
    delay_ms: int
    timeout: float
    interval: float

    def __post_init__(self) -> None:
        duration, delay = self.duration_ms, self.delay_ms
        if duration < 1 or delay < 0:
            raise ValueError(f"A trace cannot last {duration} ms after a delay of {delay} ms.")
        self._servers = _addresses(self.service_addr)
        self._folder = profiles.writable_folder(self.logdir)
        options = {
            "version": 1,
            "enable_hlo_proto": True,
            "duration_ms": int(duration),
            "host_tracer_level": self.host_level,
            "device_tracer_level": self.device_level,
            "start_timestamp_ns": time.time_ns() + int(delay * 1e6) if delay else 0,
        }
        self._sent = messages.Request(duration_ms=int(duration), options=options, emit_xspace=True)

    def send(self) -> Path:
        """Asks all servers in parallel. The traces that arrive are kept even if another fails."""
        pool, call = _ThreadPerCall(), (self._sent, self.attempts, self.interval, self.timeout)
        answers = {address: pool.submit(_fetch, address, *call) for address in self._servers}
        files: dict[str, bytes] = {}
        for address, answer in answers.items():
            if not answer.exception():
                # Our server sends finished files, and jaxlib's own sends only the XSpace.
                response = answer.result()
                sent = {f.name: f.data for f in response.files} or planes.files(response.space)
                host = re.sub(r"[^\w.-]", "_", address)
                files |= {f"{host}.{name}": sent[name] for name in planes.NAMES if name in sent}
        run = profiles.save(self._folder, files) if files else self._folder
        for answer in answers.values():
            answer.result()
        return run

    def send_detached(self) -> threading.Thread:
        def run() -> None:
            try:
                self.send()
            except (OSError, RuntimeError) as error:
                complain(error)

        thread = threading.Thread(target=run, name="xla-trace")
        thread.start()
        return thread

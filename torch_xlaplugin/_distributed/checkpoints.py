"""A folder of distributed checkpoints, one for each saved step."""

import collections
import os
import shutil
import signal
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from torch_xlaplugin._distributed import collectives
from torch_xlaplugin._distributed.planners import SPMDLoadPlanner, SPMDSavePlanner, snapshot


class CheckpointManager:
    """Saves every `save_interval` steps into `path`/STEP, and keeps the last `max_to_keep`, or all.

    Every rank makes one, and makes the same calls. They must all see `path`. With
    `chkpt_on_preemption`, SIGTERM to any rank is held back until the next call of `save` or
    `save_async`, which saves at any step, and then ends every rank by that signal.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        save_interval: int,
        max_to_keep: int = 0,
        max_pending_async: int = 1,
        process_group: dist.ProcessGroup | None = None,
        chkpt_on_preemption: bool = True,
    ) -> None:
        if "://" in os.fsdecode(path):
            raise ValueError(
                f"Checkpoints are saved to a local or mounted folder, and {path} is a URL."
            )
        if save_interval < 1 or max_pending_async < 1 or max_to_keep < 0:
            raise ValueError(
                "save_interval and max_pending_async are at least 1, and max_to_keep at least 0, "
                f"but got {save_interval}, {max_pending_async} and {max_to_keep}."
            )
        self.base_path = Path(path).expanduser().absolute()
        self.base_path.mkdir(parents=True, exist_ok=True)
        self.save_interval, self.max_to_keep = save_interval, max_to_keep
        self._max_pending = max_pending_async
        self._pending: collections.deque[Future[None]] = collections.deque()
        self._writer = ThreadPoolExecutor(1, "xla-checkpoints")
        # The thread that writes and the one that trains cannot share a group.
        self._group, self._votes = process_group, None
        if dist.is_initialized():
            ranks = dist.get_process_group_ranks(process_group or dist.group.WORLD)
            self._group = process_group or dist.new_group(backend="gloo")
            self._votes = dist.new_group(
                ranks, backend="gloo", use_local_synchronization=bool(process_group)
            )
        self._dcp_options: Any = {"process_group": self._group, "no_dist": not self._group}
        self._watches = chkpt_on_preemption
        self._is_signalled = self._is_preempted = False
        self._handler: Any = None
        if chkpt_on_preemption and threading.current_thread() is threading.main_thread():
            self._handler = signal.signal(signal.SIGTERM, self._note_signal) or signal.SIG_DFL

    def _note_signal(self, number: int, frame: object) -> None:
        self._is_signalled = True
        signal.signal(signal.SIGTERM, self._handler)  # A second SIGTERM is not held back.

    def reached_preemption(self, step: int) -> bool:
        """Whether any rank has had SIGTERM. The ranks wait for each other here."""
        if self._watches and not self._is_preempted:
            vote = torch.tensor([self._is_signalled], dtype=torch.uint8, device="cpu")
            if self._votes:
                collectives.start_pending()
                dist.all_reduce(vote, dist.ReduceOp.MAX, self._votes)
            self._is_preempted = bool(vote)
        return self._is_preempted

    def should_save(self, step: int) -> bool:
        """Whether `step` is a multiple of `save_interval`, or any rank has had SIGTERM."""
        return self.reached_preemption(step) or step % self.save_interval == 0

    def all_steps(self) -> list[int]:
        """The steps that have a complete checkpoint, in order."""
        markers = self.base_path.glob("*/.metadata")
        names = (marker.parent.name.removesuffix(".old") for marker in markers)
        return sorted({int(name) for name in names if name.isdecimal()})

    def _folder(self, step: int, suffix: str = "") -> Path:
        return self.base_path / f"{step}{suffix}"

    def _write(self, step: int, state_dict: dict[str, Any]) -> None:
        """Writes STEP.partial, then renames it. An existing STEP moves aside to STEP.old first."""
        partial, whole, old = (self._folder(step, suffix) for suffix in (".partial", "", ".old"))
        dcp.save(state_dict, checkpoint_id=partial, planner=SPMDSavePlanner(), **self._dcp_options)
        if not self._group or dist.get_rank(self._group) == 0:
            if whole.exists():
                shutil.rmtree(old, ignore_errors=True)
                whole.rename(old)
            partial.rename(whole)
            others = [each for each in self.all_steps() if each != step]
            dropped = [*others, step][: -self.max_to_keep] if self.max_to_keep else []
            stale = [*self.base_path.glob("[0-9]*.partial"), old]
            stale += [self._folder(n, suffix) for n in dropped for suffix in ("", ".old")]
            for folder in stale:
                (folder / ".metadata").unlink(missing_ok=True)
                shutil.rmtree(folder, ignore_errors=True)
        if self._group:
            dist.barrier(self._group)

    def save(self, step: int, state_dict: dict[str, Any], force: bool = False) -> bool:
        """Saves if `should_save(step)` or `force`, and waits. Returns whether it saved."""
        if is_due := self.save_async(step, state_dict, force):
            self.join()
        return is_due

    def save_async(self, step: int, state_dict: dict[str, Any], force: bool = False) -> bool:
        """Like `save`, but waits only for a copy to the host. A later call raises any error."""
        if not (self.should_save(step) or force):
            return False
        while self._pending and (
            len(self._pending) >= self._max_pending or self._pending[0].done()
        ):
            self._pending.popleft().result()
        self._pending.append(self._writer.submit(self._write, step, snapshot(state_dict)))
        if self._is_preempted:
            self.join()
            self._watches = self._is_preempted = False
            if self._handler is not None:
                signal.signal(signal.SIGTERM, self._handler)
            signal.raise_signal(signal.SIGTERM)
        return True

    def join(self) -> None:
        """Waits for the saves that are under way."""
        while self._pending:
            self._pending.popleft().result()

    def restore(self, step: int, state_dict: dict[str, Any]) -> None:
        """Loads into `state_dict`, however many ranks or devices saved it."""
        self.join()
        if step not in (steps := self.all_steps()):
            raise FileNotFoundError(
                f"{self.base_path} has checkpoints of the steps {steps}, and not of {step}."
            )
        folder = self._folder(step, "" if self._folder(step).exists() else ".old")
        dcp.load(state_dict, checkpoint_id=folder, planner=SPMDLoadPlanner(), **self._dcp_options)

"""Ends steps for a training loop that does not end them itself."""

import weakref
from dataclasses import dataclass

import torch

from torch_xlaplugin._executor import executor
from torch_xlaplugin._torch.optimizers.groups import parameters

# A program that marks less often than this is marking epochs, not steps.
_MAX_STEPS_PER_MARK = 16


@dataclass
class _Habit:
    """How the program treats one optimizer. A GAN's two, under one mark, are no loop."""

    marks: int
    reads: int
    unmarked: int = 1  # Optimizer steps since the last mark.
    tolerated: int = 0  # As many as this have been followed by a mark before.
    automatic: bool = False


_habits: weakref.WeakKeyDictionary[torch.optim.Optimizer, _Habit] = weakref.WeakKeyDictionary()


def after_step(optimizer: torch.optim.Optimizer) -> None:
    habit = _habits.get(optimizer)
    if habit is None:
        if any(p.device.type == "xla" for p in parameters(optimizer)):
            _habits[optimizer] = _Habit(executor.marks, executor.reads())
        return
    if executor.marks != habit.marks:
        if habit.unmarked <= _MAX_STEPS_PER_MARK:
            habit.tolerated = max(habit.tolerated, habit.unmarked)
            habit.automatic = False
        habit.unmarked = 0
    habit.unmarked += 1
    if executor.reads() == habit.reads and habit.unmarked > max(2 * habit.tolerated, 1):
        habit.automatic = True
    habit.marks, habit.reads = executor.marks, executor.reads()
    if habit.automatic:
        executor.run_pending(may_split=False)

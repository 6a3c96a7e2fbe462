"""A launch in the terms in which it is compared with others: forms, wiring and sizes."""

from collections import defaultdict
from itertools import pairwise

import numpy as np

from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._lowering.dynamic.templates import Sample
from torch_xlaplugin._lowering.ir import storage

_MAX_REMEMBERED = 1 << 12
_MIN_PAIRED = 0.5

# By the id of a signature, which is never used again.
_forms: dict[int, tuple[int, np.ndarray]] = {}


def _form(launch: _C.Launch, ident: int, node: int) -> tuple[int, np.ndarray]:
    if not (found := _forms.get(ident)):
        if len(_forms) >= _MAX_REMEMBERED:
            _forms.clear()
        signature = launch.signature(node)
        name, sizes = signature.call.form if signature.call else storage.form_of(signature.access)
        found = _forms[ident] = name, np.array(sizes, np.int64)
    return found


class Outline:
    def __init__(self, launch: _C.Launch) -> None:
        self.ids, wiring, self._scalar_starts = launch.structure()
        distinct, firsts, which = np.unique(self.ids, return_index=True, return_inverse=True)
        found = [
            _form(launch, *each) for each in zip(distinct.tolist(), firsts.tolist(), strict=True)
        ]
        self.forms = np.array([name for name, _ in found], np.int64)[which]
        self._size_starts = np.append(0, np.array([len(s) for _, s in found])[which].cumsum())
        self.is_resizable = np.array([not (len(s) and s[0] < 0) for _, s in found])[which]
        self.sample = Sample(np.concatenate([found[i][1] for i in which.tolist()]), launch.scalars)
        # Launches with one structure differ only in their samples.
        self.structure = self.forms.tobytes() + wiring

    def __len__(self) -> int:
        return len(self.ids)

    def part(self, sample: Sample, start: int, end: int) -> Sample:
        """Some consecutive nodes' share of a sample that has these forms."""
        return Sample(
            sample.sizes[self._size_starts[start] : self._size_starts[end]],
            sample.scalars[self._scalar_starts[start] : self._scalar_starts[end]],
        )

    def _places(self) -> dict[int, list[slice]]:
        """For each form, where its nodes have their sizes."""
        places, spans = defaultdict(list), pairwise(self._size_starts.tolist())
        for form, span in zip(self.forms.tolist(), spans, strict=True):
            places[form].append(slice(*span))
        return places

    def guess_from(self, other: "Outline") -> Sample | None:
        """The sizes that this graph would have had in the run of a similar one, if they differ.

        Nodes of one form are paired in order. The others change their sizes as the pairs do.
        """
        now, theirs = self.sample.sizes, other._places()
        earlier, is_paired, pairs = now.copy(), np.zeros(len(now), bool), 0
        for form, places in self._places().items():
            if len(places) == len(theirs[form]):
                pairs += len(places)
                for place, there in zip(places, theirs[form], strict=True):
                    earlier[place], is_paired[place] = other.sample.sizes[there], True
        differs = earlier != now
        if pairs < _MIN_PAIRED * len(self) or not differs.any():
            return None
        changes = dict(zip(now[differs].tolist(), earlier[differs].tolist(), strict=True))
        earlier[~is_paired] = [changes.get(size, size) for size in now[~is_paired].tolist()]
        # A view's offset may be such a size too.
        scalars = [changes.get(number, number) for number in self.sample.scalars.tolist()]
        return Sample(earlier, np.array(scalars, np.int64))

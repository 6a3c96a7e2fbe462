"""A launch in the terms in which it is compared with others: forms, wiring and sizes."""

import numpy as np

from torch_xlaplugin._base.extension import _C
from torch_xlaplugin._lowering.dynamic.templates import Sample
from torch_xlaplugin._lowering.ir import storage

_MAX_REMEMBERED = 1 << 12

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

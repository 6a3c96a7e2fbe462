"""Which values of a graph a failed check spoils, and which overwritten ones it leaves in place."""

import functools
import operator
from collections.abc import Iterable, Sequence

from torch_xlaplugin._lowering import partial_writes
from torch_xlaplugin._lowering.collectives import COLLECTIVE
from torch_xlaplugin._lowering.nodes import Node
from torch_xlaplugin._lowering.storage import Restore


class Spoilage:
    def __init__(self, nodes: Sequence[Node], outputs: Sequence[int]) -> None:
        self._nodes, self._outputs = nodes, outputs
        self.checking = [index for index, node in enumerate(nodes) if node.call.checks]
        # A rank that kept its weights would silently fall behind the others.
        self.keeps_state = not any(node.call.name == COLLECTIVE.name() for node in nodes)

    @functools.cached_property
    def stoppable(self) -> dict[int, int]:
        """Nodes that any of the first so many checks can stop, which spoils what reads them."""
        return partial_writes.stoppable(self._nodes, self.checking) if self.keeps_state else {}

    @functools.cached_property
    def _masks(self) -> list[int]:
        """For each value, bit i says whether a failure of `checking[i]` would spoil it."""
        bits = {node: 1 << position for position, node in enumerate(self.checking)}
        masks: list[int] = []
        for index, node in enumerate(self._nodes):
            of_operands = [masks[v] if v >= 0 else 0 for v in node.operands]
            if isinstance(node.call, Restore) and self.keeps_state:
                mask = of_operands[0] | of_operands[1] >> node.call.after << node.call.after
            else:
                own = bits.get(index, 0) | (1 << self.stoppable.get(index, 0)) - 1
                mask = functools.reduce(operator.or_, of_operands, own)
            masks += [mask] * len(node.call.results)
        return masks

    @functools.cached_property
    def exposed(self) -> frozenset[int]:
        """The outputs that a failed check could spoil."""
        outputs = enumerate(self._outputs if self.checking else ())
        return frozenset(output for output, value in outputs if self._masks[value])

    def is_worthwhile(self, earlier: int, restore: Restore) -> bool:
        """An earlier value is of no use if each of the checks in question would spoil it too."""
        every = (1 << restore.after) - 1
        return self.keeps_state and (earlier < 0 or self._masks[earlier] & every != every)

    def stops_before(self, checks: int, failed_nodes: Iterable[int]) -> bool:
        """Whether any of these is among the first so many checking nodes."""
        return not set(self.checking[:checks]).isdisjoint(failed_nodes)

    def spread(
        self, from_inputs: dict[int, Exception], from_nodes: dict[int, Exception]
    ) -> Iterable[tuple[int, Exception]]:
        """The outputs that depend on a failed input or node, each with the earliest error."""
        errors = {~index: error for index, error in from_inputs.items()}
        for index, node in enumerate(self._nodes):
            operands = node.operands
            if isinstance(node.call, Restore):
                stops = self.stops_before(node.call.after, from_nodes)
                stays = stops and self.is_worthwhile(operands[0], node.call)
                operands = operands[:1] if stays else operands[1:]
            inherited = (errors[v] for v in operands if v in errors)
            causes = *self.checking[: self.stoppable.get(index, 0)], index
            own = next((from_nodes[cause] for cause in causes if cause in from_nodes), None)
            if (error := next(inherited, own)) is not None:
                # A collective's last result is its token, which bad data leaves intact.
                spoiled = node.results[:-1] if node.call.name == COLLECTIVE.name() else node.results
                errors |= dict.fromkeys(spoiled, error)
        return [(index, errors[v]) for index, v in enumerate(self._outputs) if v in errors]

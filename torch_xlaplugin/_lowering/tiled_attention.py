"""Attention in portable StableHLO, on arrays of (batch, heads, positions, features).

Few scores are computed at once. Many are computed one tile of queries and keys at a time, in a loop
that passes over hidden tiles, so memory grows with the length and not with its square.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_xlaplugin._lowering.ir.rounding import rounded
from torch_xlaplugin._lowering.ir.specs import cast, widened
from torch_xlaplugin._lowering.selection import are_fixed

# csrc/ops/attention.cpp has this number too.
MAX_SCORES_AT_ONCE = 1 << 26
# A tile's kernels then move enough bytes that launching them costs a GPU little beside that.
TILE_SCORES = 1 << 25
MIN_SIDE = 128


class Span(NamedTuple):
    """Some of the queries, or of the keys."""

    start: Any
    size: int
    # The last span is moved back to fit, so it repeats the positions before this one.
    first_new: Any = None

    def of(self, x: Array, axis: int = 2) -> Array:
        if self.first_new is None or x.shape[axis] in (1, self.size):
            return x
        return lax.dynamic_slice_in_dim(
            x, self.start, self.size, axis, allow_negative_indices=False
        )

    def put(self, x: Array, part: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(x, part, self.start, 2, allow_negative_indices=False)

    @property
    def positions(self) -> Array:
        return self.start + jnp.arange(self.size, dtype=jnp.int32)


class Tile(NamedTuple):
    rows: Span
    columns: Span

    def without_repeats(self, scores: Array) -> Array:
        if self.rows.first_new is None:
            return scores
        rows, columns = (span.positions >= span.first_new for span in self)
        return jnp.where(rows[:, None] & columns, scores, -jnp.inf)


class Rules:
    """What kinds of attention differ in. Arrays in a list of "sums" are added up over the tiles."""

    def __init__(self, scale: float, precision: lax.Precision) -> None:
        self.scale, self.precision = scale, precision

    def shown(self, rows: np.ndarray, columns: np.ndarray) -> Any:
        """Whether each tile has a score that counts. The arguments hold the edges of the tiles."""
        raise NotImplementedError

    def changed(self, scores: Array, tile: Tile) -> tuple[Array, list[Array]]:
        """The operand of the softmax, and sums."""
        raise NotImplementedError

    def changed_back(self, scores: Array, grad: Array, tile: Tile) -> tuple[Array, list[Array]]:
        """The gradient of the operand of `changed`, and sums."""
        return grad, []

    def dropped(self, weights: Array, tile: Tile) -> Array:
        return weights

    def _matmul(self, pattern: str, a: Array, b: Array) -> Array:
        sum_dtype = widened(b.dtype)
        return jnp.einsum(
            pattern, cast(a, b.dtype), b, precision=self.precision, preferred_element_type=sum_dtype
        )

    def per_query(self, pattern: str, a: Array, keys: Array) -> Array:
        return self._matmul(pattern, _grouped(a, keys), keys).reshape(*a.shape[:3], -1)

    def per_key(self, weights: Array, x: Array, keys: Array) -> Array:
        return self._matmul("bhts,bhtd->bhsd", _grouped(weights, keys), _grouped(x, keys))

    def scores(self, q: Array, k: Array) -> Array:
        # Without the guard, LLVM would fuse the scaling into the subtraction of the maximum.
        return rounded(self.per_query("bhtd,bhsd->bhts", q, k) * self.scale)


def _grouped(x: Array, keys: Array) -> Array:
    """Heads that share their keys become more queries of one head, so no key is copied."""
    return x.reshape(*keys.shape[:2], x.shape[1] // keys.shape[1] * x.shape[2], x.shape[3])


def any_between(flags: Array, edges: np.ndarray, axis: int, unit: int = 1) -> Array:
    """Whether a flag is set between each pair of edges. Each flag stands for `unit` positions."""
    last = flags.shape[axis]  # A single flag stands for all positions.
    starts, ends = np.minimum(edges[:-1] // unit, last - 1), np.minimum(-(-edges[1:] // unit), last)
    places = jnp.arange(last)
    within = cast((starts[:, None] <= places) & (places < ends[:, None]), jnp.float32)
    return jnp.moveaxis(jnp.tensordot(within, flags.astype(jnp.float32), (1, axis)), 0, axis) > 0


def tile_sides(q: Any, k: Any) -> tuple[int, int] | None:
    """How many queries and keys a tile has, or None if all the scores are computed at once."""
    if not are_fixed(q, k) or math.prod(q.shape[:3]) * k.shape[2] <= MAX_SCORES_AT_ONCE:
        return None

    def side(length: int, most: int) -> int:
        count = -(-length // max(most, MIN_SIDE))
        return min(length, -(-length // (8 * count)) * 8)  # Tensor cores need multiples of 8.

    area = TILE_SCORES // math.prod(q.shape[:2])
    rows = side(q.shape[2], max(math.isqrt(area), area // k.shape[2]))
    return rows, side(k.shape[2], area // rows)


def _whole(q: Array, k: Array) -> Tile:
    return Tile(Span(0, q.shape[2]), Span(0, k.shape[2]))


_Step = Callable[[Sequence[Array], Tile], tuple[list[Array], list[Array]]]


def _over_tiles(
    step: _Step, state: list[Array], rules: Rules, lengths: Sequence[int], sides: Sequence[int]
) -> tuple[list[Array], list[Array]]:
    """Applies `step` for each tile that is shown. It gives the next state, and sums."""
    edges = [np.append(np.arange(0, n, side), n) for n, side in zip(lengths, sides, strict=True)]
    shown = rules.shown(*edges)
    # With NumPy's flags the count is a constant, and the device need not tell it to the host.
    count, order = shown.sum(), jnp.asarray((~shown.ravel()).argsort(stable=True), jnp.int32)

    def tile(number: Any) -> Tile:
        places = zip(divmod(order[number], shown.shape[1]), lengths, sides, strict=True)
        return Tile(
            *(Span(jnp.minimum(i * side, n - side), side, i * side) for i, n, side in places)
        )

    def iteration(number: Array, carried: Any) -> Any:
        state, sums = step(carried[0], tile(number))
        return state, list(map(jnp.add, carried[1], sums))

    sums = list(map(jnp.zeros_like, jax.eval_shape(lambda: step(state, tile(0))[1])))
    return lax.fori_loop(0, count, iteration, (state, sums))


def _finite(top: Array) -> Array:
    """A query that may see no key has weights of zero."""
    return jnp.where(top == -jnp.inf, 0, top)


def forward(rules: Rules, q: Array, k: Array, v: Array) -> tuple[Array, Array, Array, list[Array]]:
    """The result, each query's log of its normaliser (0 if it has none) and top score, and sums."""

    def attended(tile: Tile, earlier_top: Any = -np.inf) -> tuple[list[Array], list[Array]]:
        rows, columns = tile
        scores, sums = rules.changed(rules.scores(rows.of(q), columns.of(k)), tile)
        scores = tile.without_repeats(scores)
        top = jnp.maximum(scores.max(-1, keepdims=True), earlier_top)
        weights = lax.exp(scores - _finite(top))
        mixed = rules.per_query("bhts,bhsd->bhtd", rules.dropped(weights, tile), columns.of(v))
        return [mixed, weights.sum(-1, keepdims=True), top], sums

    def step(state: Sequence[Array], tile: Tile) -> tuple[list[Array], list[Array]]:
        mixed, total, top = map(tile.rows.of, state)
        (more_mixed, more, new_top), sums = attended(tile, top)
        decay = lax.exp(top - _finite(new_top))
        parts = mixed * decay + more_mixed, total * decay + more, new_top
        return list(map(tile.rows.put, state, parts)), sums

    if sides := tile_sides(q, k):
        starts = (v.shape[3], 0), (1, 0), (1, -np.inf)
        state = [jnp.full((*q.shape[:3], n), start, widened(q.dtype)) for n, start in starts]
        (mixed, total, top), sums = _over_tiles(step, state, rules, (q.shape[2], k.shape[2]), sides)
    else:
        (mixed, total, top), sums = attended(_whole(q, k))
    total = jnp.where(total == 0, 1, total)
    y = cast(mixed * (1 / total), q.dtype)
    return y, (_finite(top) + lax.log(total))[..., 0], top[..., 0], sums


def _softmax(scores: Array) -> Array:
    weights = lax.exp(scores - _finite(scores.max(-1, keepdims=True)))
    total = weights.sum(-1, keepdims=True)
    return weights * (1 / jnp.where(total == 0, 1, total))


def backward(
    rules: Rules, grad: Array, q: Array, k: Array, v: Array, y: Array, logs: Any, d_logs: Any = 0
) -> tuple[list[Array], list[Array]]:
    """The gradients of `q`, `k` and `v`, and the sums of `changed_back`.

    If `logs` is None, all the scores are computed at once and normalised anew.
    """
    wide = widened(q.dtype)
    means = (cast(grad, wide) * cast(y, wide)).sum(-1) - d_logs

    def gradients(tile: Tile) -> tuple[list[Array], list[Array]]:
        own_grad, queries, mean = map(tile.rows.of, (grad, q, means))
        keys, values = map(tile.columns.of, (k, v))
        scores = rules.scores(queries, keys)
        changed = tile.without_repeats(rules.changed(scores, tile)[0])
        if logs is None:
            weights = _softmax(changed)
        else:
            weights = lax.exp(changed - tile.rows.of(logs)[..., None])
        d_weights = rules.dropped(rules.per_query("bhtd,bhsd->bhts", own_grad, values), tile)
        d_scores, sums = rules.changed_back(scores, weights * (d_weights - mean[..., None]), tile)
        d_scores *= rules.scale
        d_query = rules.per_query("bhts,bhsd->bhtd", d_scores, keys)
        d_value = rules.per_key(rules.dropped(weights, tile), own_grad, keys)
        return [d_query, rules.per_key(d_scores, queries, keys), d_value], sums

    def step(state: Sequence[Array], tile: Tile) -> tuple[list[Array], list[Array]]:
        parts, sums = gradients(tile)
        updates = zip((tile.rows, tile.columns, tile.columns), state, parts, strict=True)
        return [span.put(x, span.of(x) + part) for span, x, part in updates], sums

    if logs is not None and (sides := tile_sides(q, k)):
        state = [jnp.zeros(x.shape, wide) for x in (q, k, v)]
        found, sums = _over_tiles(step, state, rules, (q.shape[2], k.shape[2]), sides)
    else:
        found, sums = gradients(_whole(q, k))
    return [cast(gradient, q.dtype) for gradient in found], sums

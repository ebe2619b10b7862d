"""Triangular solves, Cholesky, LU and QR, from products. They are rewritten like any program.

A large matrix is cut into panels, one after another. A panel is one loop over its blocks, and a
block is one loop over its rows. So the program stays short, and its steps depend on the sizes
alone. Each row is found from one exact product with the rows before it.

Where LAPACK works on columns, these work on the transpose, whose rows lie together in memory.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreduce._functions.norms import l2_norm
from jaxreduce._kernels import dtypes
from jaxreduce._lowering import specs

PANEL, BLOCK = 128, 16  # these fix the order of the roundings, so a change moves last bits

_START = np.int32(0)
T = TypeVar("T")


def _first_panel(n: int) -> int:
    """How many of n rows one loop takes."""
    return n if n <= BLOCK else min(n - n % BLOCK, PANEL)


def _sweep(n: int, step: Callable[[Array, int, T], T], state: T) -> T:
    """Runs `step(first row, rows, state)` over the blocks of a panel, or the rows of a block."""
    size, (leaves, tree) = BLOCK if n > BLOCK else 1, jax.tree.flatten(state)
    state = jax.tree.unflatten(tree, specs.vary_alike(leaves))
    return lax.fori_loop(
        _START, np.int32(n // size), lambda i, state: step(i * np.int32(size), size, state), state
    )


def _rows(x: Array, at: Array, size: int, axis: int = 0) -> Array:
    return lax.dynamic_slice_in_dim(x, at, size, axis, allow_negative_indices=False)


def _with_rows(x: Array, rows: Array, at: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(x, rows, at, 0, allow_negative_indices=False)


def _count(x: Array, axis: int) -> Array:
    return lax.broadcasted_iota(np.int32, x.shape, axis)


def _times(a: Array, b: Array) -> Array:
    return a * b if a.shape[1] == 1 else a @ b


def _over(x: Array, divisor: Array) -> Array:
    """For a real divisor."""
    return (
        lax.complex(x.real / divisor, x.imag / divisor)
        if dtypes.is_complex(x.dtype)
        else x / divisor
    )


def _solve_lower(a: Array, b: Array, unit: bool) -> Array:
    """It reads nothing above the diagonal, and the diagonal only unless it is `unit`."""
    n, h = len(a), _first_panel(len(a))
    if n == 1:
        return b if unit else b / a
    if h < n:
        top = _solve_lower(a[:h, :h], b[:h], unit)
        return jnp.vstack([top, _solve_lower(a[h:, h:], b[h:] - _times(a[h:, :h], top), unit)])

    def step(at: Array, size: int, x: Array) -> Array:
        rows = _rows(a, at, size)
        rest = _rows(b, at, size) - jnp.where(_count(rows, 1) < at, rows, 0) @ x
        return _with_rows(x, _solve_lower(_rows(rows, at, size, 1), rest, unit), at)

    return _sweep(n, step, jnp.zeros_like(specs.vary_alike([b, a])[0]))


def triangular_solve(
    a: Array,
    b: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> Array:
    a, b = a.conj() if conjugate_a else a, b if left_side else b.T
    a, lower = (a.T, not lower) if transpose_a == left_side else (a, lower)
    if lower:
        x = _solve_lower(a, b, unit_diagonal)
    else:
        x = _solve_lower(a[::-1, ::-1], b[::-1], unit_diagonal)[::-1]
    return x if left_side else x.T


def _root_rows(a: Array, first: Any = _START) -> Array:
    """These rows of U, where U^H U = A. Their diagonal starts in the column `first`."""
    n, h = len(a), _first_panel(len(a))
    if n == 1:
        root, column = jnp.sqrt(_rows(a, first, 1, 1).real), _count(a, 1)
        return jnp.where(column > first, _over(a, root), jnp.where(column == first, root, 0))
    if h < n:
        top = _root_rows(a[:h])
        rest = _root_rows(a[h:, h:] - _times(top[:, h:].conj().T, top[:, h:]))
        return jnp.vstack([top, jnp.pad(rest, [(0, 0), (h, 0)])])

    def step(at: Array, size: int, u: Array) -> Array:
        rest = _rows(a, at, size) - _rows(u, first + at, size, 1).conj().T @ u
        return _with_rows(u, _root_rows(rest, first + at), at)

    return _sweep(n, step, jnp.zeros_like(a))


def cholesky(a: Array, **_: Any) -> Array:
    u = _root_rows(jnp.triu(a.conj().T))
    failed = np.array(complex(np.nan, np.nan) if dtypes.is_complex(a.dtype) else np.nan, a.dtype)
    return jnp.where((jnp.diagonal(u).real > 0).all(), u.conj().T, failed)


class _Elimination(NamedTuple):
    """Rows stay where they are. The factors' entries in rows that were pivots are of no use."""

    lower: Array  # the columns of L, as rows
    upper: Array  # those of U
    order: Array  # the rows, with the pivots first
    swaps: Array  # for each pivot, the place in `order` that it came from


def _eliminate(columns: Array, order: Array, first: Any) -> _Elimination:
    """Crout's way, after `first` pivots. Of equal candidates it takes the first, as LAPACK does."""
    n = len(columns)
    if n == 1:
        place, candidates = _count(order, 0), columns[0].at[order].get(mode="promise_in_bounds")
        sizes = (
            abs(candidates.real) + abs(candidates.imag)
            if jnp.iscomplexobj(columns)
            else abs(candidates)
        )
        is_passed = (place < first) | jnp.isnan(sizes) & (place > first)
        swap = lax.argmax(jnp.where(is_passed, -1, sizes), 0, np.int32)
        pivot, new, old = _rows(candidates, swap, 1), _rows(order, swap, 1), _rows(order, first, 1)
        order = jnp.where(place == first, new, jnp.where(place == swap, old, order))
        lower = columns / jnp.where(pivot == 0, 1, pivot)[None]
        return _Elimination(lower, pivot[None], order, swap[None])

    def step(at: Array, size: int, done: _Elimination) -> _Elimination:
        rest = _rows(columns, at, size) - _rows(done.upper, at, size) @ done.lower
        new = _eliminate(rest, done.order, first + at)
        pivots = _rows(new.order, first + at, size)

        def in_pivots(x: Array) -> Array:
            return x.at[:, pivots].get(mode="promise_in_bounds").T

        rest = in_pivots(columns) - in_pivots(done.lower) @ done.upper.T
        upper = _solve_lower(in_pivots(new.lower), rest, unit=True)
        upper = lax.dynamic_update_slice_in_dim(upper, new.upper.T, at, 1)
        return _Elimination(
            _with_rows(done.lower, new.lower, at),
            lax.dynamic_update_slice_in_dim(done.upper, upper.T, at, 1),
            new.order,
            _with_rows(done.swaps, new.swaps, at),
        )

    zeros = jnp.zeros_like(columns)
    return _sweep(n, step, _Elimination(zeros, zeros[:, :n], order, jnp.zeros(n, np.int32)))


def lu(a: Array) -> tuple[Array, Array, Array]:
    """L and U in one matrix, the swaps, and the order of the rows."""
    m, h = len(a), _first_panel(min(a.shape))
    lower, upper, order, swaps = _eliminate(a[:, :h].T, lax.iota(np.int32, m), _START)
    lower, upper = lower.T[order], jnp.pad(upper.T, [(0, m - h), (0, 0)])
    left = jnp.where(_count(lower, 0) > _count(lower, 1), lower, upper)
    if h == a.shape[1]:
        return left, swaps, order
    right = a[:, h:][order]
    top = jnp.hstack([left[:h], solved := _solve_lower(left[:h], right[:h], unit=True)])
    if h == m:
        return top, swaps, order
    rest, later_swaps, later = lu(right[h:] - _times(left[h:], solved))
    return (
        jnp.vstack([top, jnp.hstack([left[h:][later], rest])]),
        jnp.hstack([swaps, later_swaps + h]),
        jnp.hstack([order[:h], order[h:][later]]),
    )


def _reflectors(packed: Array, first: Any = 0) -> Array:
    past = _count(packed, 1) - _count(packed, 0) - first
    return jnp.where(past > 0, packed, (past == 0).astype(packed.dtype))


def _reflect(v: Array, tau: Array, rows: Array) -> Array:
    """Each of `rows` after 1 - tau v v^H, for each row v in turn.

    The multiple of v that a row loses depends on those that it lost before, by a triangular system.
    """
    shares = _solve_lower(tau[:, None] * (v.conj() @ v.T), tau[:, None] * (v.conj() @ rows.T), True)
    return rows - _times(shares.T, v)


def _triangularise(columns: Array, first: Any = _START) -> tuple[Array, Array]:
    """As LAPACK's geqrf, transposed, and from the entry `first` on."""
    n, h = len(columns), _first_panel(min(columns.shape))
    if n == 1:
        place, alpha = _count(columns, 1), _rows(columns, first, 1, 1)
        is_done = ((place <= first) | (columns == 0)).all() & (alpha.imag == 0)
        beta = -jnp.copysign(l2_norm(jnp.where(place < first, 0, columns)), alpha.real)
        tau = 1 - _over(alpha, beta)
        packed = jnp.where(place == first, beta, -_over(columns, beta) / tau)
        packed = jnp.where((place < first) | is_done, columns, packed)
        return packed, jnp.where(is_done, 0, tau)[0]
    if h < n:
        top, tau = _triangularise(columns[:h])
        rest = _reflect(_reflectors(top), tau.conj(), columns[h:])
        if h == columns.shape[1]:
            return jnp.vstack([top, rest]), tau
        corner, later = _triangularise(rest[:, h:])
        return jnp.vstack([top, jnp.hstack([rest[:, :h], corner])]), jnp.hstack([tau, later])

    def step(at: Array, size: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        columns, taus = state
        packed, tau = _triangularise(_rows(columns, at, size), first + at)
        rest = _reflect(_reflectors(packed, first + at), tau.conj(), columns)
        columns = jnp.where(_count(columns, 0) < at, columns, rest)
        return _with_rows(columns, packed, at), _with_rows(taus, tau, at)

    return _sweep(n, step, (columns, jnp.zeros_like(columns[:, 0])))


def geqrf(a: Array) -> tuple[Array, Array]:
    packed, taus = _triangularise(a.T)
    return packed.T, taus


def householder_product(a: Array, taus: Array) -> Array:
    q, h = jnp.zeros_like(a) + jnp.eye(a.shape[0], a.shape[1], dtype=a.dtype), min(len(taus), PANEL)
    if h < len(taus):
        q = q.at[h:, h:].set(householder_product(a[h:, h:], taus[h:]))
    return _reflect(_reflectors(a[:, :h].T)[::-1], taus[:h][::-1], q.T).T if h else q


def tridiagonal_solve(below: Array, diagonal: Array, above: Array, b: Array, **_: Any) -> Array:
    """Elimination that swaps two rows where the lower has the larger entry, as LAPACK's gtsv."""
    above, zero = above.at[-1].set(0), jnp.zeros_like(b[0, :1])
    rows = jnp.hstack([jnp.stack([below, diagonal, above], 1), b])

    def shifted(row: Array) -> Array:
        return jnp.hstack([row[1:3], zero, row[3:]])

    def eliminate(row: Array, following: Array) -> tuple[Array, Array]:
        swaps = abs(following[0]) > abs(row[0])
        pivot, other = jnp.where(swaps, following, row), jnp.where(swaps, row, following)
        return shifted(other - other[0] / pivot[0] * pivot), pivot

    def substitute(later: Any, row: Array) -> tuple[Any, Array]:
        x = (row[3:] - row[1] * later[0] - row[2] * later[1]) / row[0]
        return (x, later[0]), x

    last, pivots = lax.scan(eliminate, shifted(rows[0]), rows[1:])
    pivots = jnp.vstack([pivots, last])
    x = lax.scan(substitute, (jnp.zeros_like(last[3:]),) * 2, pivots, reverse=True)[1]
    return jnp.where((pivots[:, 0] == 0).any(), np.nan, x)


def of_each(function: Callable[..., Any], batch_rank: int, *values: Array, **params: Any) -> Any:
    """`function` of each matrix, in float32 at least, on the device that holds it."""
    aval = jax.typeof(values[0])

    def run(*matrices: Array) -> Any:
        found = function(*(x.astype(dtypes.working(aval.dtype)) for x in matrices), **params)
        return jax.tree.map(lambda x: x if x.dtype == np.int32 else x.astype(aval.dtype), found)

    batched = functools.reduce(lambda inner, _: jax.vmap(inner), range(batch_rank), run)
    spec = jax.P(*aval.sharding.spec[:batch_rank])
    if names := {name for entry in spec for name in specs.mesh_axes(entry)}:
        batched = jax.shard_map(
            batched, mesh=aval.sharding.mesh, in_specs=spec, out_specs=spec, axis_names=names
        )
        values = tuple(specs.shard_leading(x, tuple(spec), [aval]) for x in values)
    return batched(*values)

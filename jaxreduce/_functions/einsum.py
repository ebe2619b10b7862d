"""`einsum`, as pairwise contractions."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import opt_einsum
from jax import Array, lax
from jax.typing import DTypeLike

from jaxreduce._functions import arguments
from jaxreduce._functions.boundary import public
from jaxreduce._functions.matmul import as_twin_does, product
from jaxreduce._kernels import dtypes
from jaxreduce._kernels.call import Operands
from jaxreduce._kernels.dtypes import DType
from jaxreduce._kernels.labels import Labels
from jaxreduce._primitives.elementwise import converted
from jaxreduce._primitives.linear import sum_call
from jaxreduce._primitives.moves import moved
from jaxreduce._primitives.reduce import reduce

ASSUMED_SIZE = 8  # for choosing a path. JAX takes a symbolic size for the same.


class _Diagonal(NamedTuple):
    first: int
    second: int

    def __call__(self, x: Array, _: None) -> Array:
        return jnp.diagonal(x, 0, *self)


def _diagonals(x: Array, labels: Labels) -> tuple[Array, Labels]:
    """Without a label that stands twice."""
    for label in set(labels):
        while labels.count(label) > 1:
            pair = [d for d, other in enumerate(labels) if other == label][:2]
            x = moved(None, x, by=_Diagonal(*pair))
            labels = (*(other for d, other in enumerate(labels) if d not in pair), label)
    return x, labels


def _alone(x: Array, labels: Labels, kept: Labels, dtype: DType) -> Array:
    if not dtypes.is_inexact(x.dtype):
        return product(x, labels, jnp.ones((), dtype), (), kept, dtype, None)
    axes = tuple(d for d, label in enumerate(labels) if label not in kept)
    x = x if dtype.itemsize <= x.dtype.itemsize else converted(x, dtype)
    if axes or x.dtype != dtype:
        call = sum_call(axes, x.dtype).giving(value=dtype)
        x = lax.squeeze(reduce(call, Operands(x))["value"], axes)
    left = [label for label in labels if label in kept]
    return lax.transpose(x, [left.index(label) for label in kept])


def _along_path(subscripts: str, optimize: Any, dtype: DType, spec: Any, *values: Array) -> Array:
    by_shape = optimize != "auto"
    shapes = [
        tuple(n if by_shape and isinstance(n, int) else ASSUMED_SIZE for n in x.shape)
        for x in values
    ]
    path = (
        {True: "optimal", False: [tuple(range(len(values)))]}[optimize]
        if isinstance(optimize, bool)
        else optimize
    )
    options: Any = {"shapes": True, "einsum_call": True, "use_blas": True, "optimize": path}
    steps: Any = opt_einsum.contract_path(subscripts, *shapes, **options)[1]
    stack, wide = list(values), dtypes.working(dtype)
    for places, _, text, *_ in steps:
        *inputs, kept = (tuple(map(ord, word)) for word in text.replace("->", ",").split(","))
        terms = [
            _diagonals(stack.pop(at), labels) for at, labels in zip(places, inputs, strict=True)
        ]
        if len(terms) == 1:
            stack.append(_alone(*terms[0], kept, wide if stack else dtype))
            continue
        while len(terms) > 2:
            (x, left), (y, right), *terms = terms
            needed = {*kept, *(label for _, labels in terms for label in labels)}
            between = tuple(label for label in dict.fromkeys((*left, *right)) if label in needed)
            terms.insert(0, (product(x, left, y, right, between, wide, None), between))
        stack.append(product(*terms[0], *terms[1], kept, *(wide, None) if stack else (dtype, spec)))
    return stack[0]


@public(stores=False)
def _einsum(
    subscripts: str, pytree: Any, optimize: Any, dtype: DTypeLike | None, out_sharding: Any
) -> Array:
    values = [arguments.array("einsum", x, "operands") for x in pytree]
    path = "auto" if optimize is False else optimize  # JAX cannot follow a step of three operands
    twin = functools.partial(
        jnp.einsum,
        subscripts,
        optimize=path,
        preferred_element_type=dtype,
        out_sharding=out_sharding,
    )
    return as_twin_does(twin, values, functools.partial(_along_path, subscripts, optimize))


def einsum(
    subscripts: Any,
    /,
    *operands: Any,
    out: None = None,
    optimize: Any = "auto",
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    _dot_general: Any = lax.dot_general,
    out_sharding: Any = None,
    reduction_order: Any = None,
) -> Array:
    """`jax.numpy.einsum`. With one or two operands, each output is rounded once.

    More operands are contracted in pairs, and each pair's result is rounded once, to float32 or
    wider. By default the order follows from the subscripts alone, so a row has the same bits in any
    batch. With `optimize="optimal"` or `"greedy"`, it is the cheapest for the shapes.

    >>> print(jr.einsum("ij,j->i", jnp.array([[3e8, 1.0, -3e8]]), jnp.ones(3)))
    [1.]
    """
    arguments.no_out("einsum", out)
    if not isinstance(subscripts, str):
        subscripts, operands = opt_einsum.parser.convert_interleaved_input((subscripts, *operands))
    for x in operands:
        if not jax.tree_util.all_leaves([x]):
            arguments.array("einsum", x, "operands")  # which raises
    return _einsum(subscripts, operands, optimize, preferred_element_type, out_sharding)

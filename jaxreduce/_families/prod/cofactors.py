"""The gradient of a product: for each factor, the product of all the others.

Dividing the product by a factor fails at zeros, at infinities and out of range. So those factors
are counted, and the product of the rest is held as a mantissa and an exponent.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxreduce._families.extremes import real_extreme
from jaxreduce._families.prod import jets
from jaxreduce._kernels import dtypes
from jaxreduce._kernels.call import Call, Operands, Outputs
from jaxreduce._kernels.catalogue import find
from jaxreduce._primitives.derivative import differentiable
from jaxreduce._primitives.elementwise import keep, ldexp, nan_where, split, times
from jaxreduce._primitives.groups import Groups
from jaxreduce._primitives.stand_ins import XlaReductions, stands_in_for
from jaxreduce._primitives.symmetric import Symmetric


@stands_in_for("prod")
def _(xla: XlaReductions, call: Call, operands: Operands[Array]) -> Outputs:
    if not dtypes.is_inexact(call.dtype):
        operands = operands.map(lambda x: x.astype(dtypes.native(call.dtype)))
    value = xla.prod(operands.x) * (1 if operands.initial is None else operands.initial)
    if not dtypes.is_inexact(call.dtype):
        return {"value": value}
    mantissa, exponent = split(value)
    return {"value": value, "mantissa": mantissa, "exponent": exponent}


class _Factors(NamedTuple):
    """For each factor. A special one is 0, infinite or NaN, and NaN counts as 0 times infinity."""

    special: Array
    mantissa: Array  # its own, or its sign if it is special
    exponent: Array
    others_mantissa: Array  # of the product of all the others' mantissas and exponents
    others_exponent: Array
    other_zeros: Array
    other_infinities: Array

    def others_special(self) -> Array:
        """The product of the other special factors, without its sign."""
        infinite = self.other_infinities > 0
        size = jnp.where(infinite, jnp.inf, (self.other_zeros == 0).astype(self.exponent.dtype))
        return nan_where(infinite & (self.other_zeros > 0), size)


def _take_apart(groups: Groups, x: Array) -> _Factors:
    is_complex, real = dtypes.is_complex(x.dtype), dtypes.real_of(x.dtype)
    infinite = ~jnp.isfinite(x)
    zero = (split(x)[0] == 0) | (infinite if is_complex else jnp.isnan(x))
    special = zero | infinite
    plain = jnp.where(special, 1 if is_complex else jnp.where(x < 0, -1, 1).astype(real), x)
    mantissa, exponent = split(plain)
    whole = groups.reduce(find("prod", x.dtype), {"mantissa": x.dtype, "exponent": real}, plain)
    zeros, infinities = (
        groups.spread(groups.count(flags, x.shape, real)) - flags.astype(real)
        for flags in (zero, infinite)
    )
    others = (
        groups.spread(whole["mantissa"]) / mantissa,
        groups.spread(whole["exponent"]) - exponent,
    )
    return _Factors(special, mantissa, exponent, *others, zeros, infinities)


@differentiable
def cofactors(groups: Groups, x: Array) -> Array:
    """`x` has ones where it does not count."""
    f = _take_apart(groups, x)
    return ldexp(times(f.others_mantissa, f.others_special()), f.others_exponent)


@cofactors.derivative
def _(groups: Groups, x: Array, dx: Array) -> tuple[Array, Array]:
    """d cofactor_i = sum over j but i of dx_j times the product without i and j."""
    return cofactors(groups, x), _derivative(groups, x, [dx])


def _sum_of_others(groups: Groups, mantissa: Array, exponent: Array) -> tuple[Array, Array]:
    """For each element, the sum of the others in its group, as a mantissa and an exponent."""

    def add(members: Array) -> tuple[Array, Array, Array]:
        lowest = jnp.finfo(exponent.dtype).min
        top = groups.spread(
            real_extreme(groups, keep(members, exponent, lowest), None, lowest=False)
        )
        terms = keep(members, ldexp(keep(members, mantissa), exponent - top))
        return groups.spread(groups.total(terms)), terms, top

    whole, terms, top = add(mantissa != 0)
    # Taking a term that stands out from the sum of all would cancel, so it gets a sum without it.
    leads = (mantissa != 0) & (exponent == top)
    leads &= groups.spread(groups.count(leads, leads.shape, exponent.dtype)) == 1
    rest, _, second = add((mantissa != 0) & ~leads)
    return jnp.where(leads, rest, whole - terms), jnp.where(leads, second, top)


def _first_derivative(groups: Groups, x: Array, direction: Array) -> Array:
    """The product without i and j is the cofactor of i over x_j."""
    f = _take_apart(groups, x)
    mantissa, exponent = split(direction)
    mantissa, exponent = mantissa / f.mantissa, exponent - f.exponent

    def over(partners: Array, special: Array) -> Array:
        size, power = _sum_of_others(groups, keep(partners, mantissa), exponent)
        return ldexp(
            times(size * f.others_mantissa, keep(size != 0, special)), power + f.others_exponent
        )

    # A special partner takes itself out. If other special factors remain, only zeros give a number.
    specials = groups.spread(groups.count(f.special, x.shape, x.dtype)) - f.special.astype(
        f.exponent.dtype
    )
    remaining = nan_where(
        (specials > 1) & (f.other_infinities > 0), (specials == 1).astype(f.exponent.dtype)
    )
    return over(~f.special, f.others_special()) + over(f.special, remaining)


def _evaluate(groups: Groups, x: Array, directions: list[Array]) -> Array:
    if 0 in x.shape:
        return directions[0]
    if len(directions) == 1:
        return _first_derivative(groups, x, directions[0])
    rows, ids, restore = groups.as_rows(x)
    return restore(jets.product_of_others(rows, [groups.as_rows(v)[0] for v in directions], ids))


_derivative: Symmetric = Symmetric(
    _evaluate, lambda groups, x, directions, dx: _derivative(groups, x, [*directions, dx])
)

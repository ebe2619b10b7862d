"""What every primitive starts from."""

import functools

from jax.extend.core import Primitive
from jax.interpreters import xla


def new_primitive(name: str, prefix: str = "jaxreduce_") -> Primitive:
    primitive = Primitive(prefix + name)
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    return primitive

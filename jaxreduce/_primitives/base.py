"""What every primitive starts from."""

import functools

from jax.extend.core import Primitive
from jax.interpreters import xla


def new_primitive(name: str) -> Primitive:
    primitive = Primitive(f"jaxreduce_{name}")
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    return primitive

"""Holds reductions to their promises, with one program for all the instruction sets."""

import functools

import jax
from catalogue import assert_keeps_promise
from oracle import slices

import jaxreduce as jr


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(names, axis, x, where):
    return [getattr(jr, name)(x, axis, where=where) for name in names]


def check(names, x, axis=None, where=None):
    rows = slices(x, axis, where)
    for name, result in zip(names, _run(tuple(names), axis, x, where), strict=True):
        assert_keeps_promise(name, result, rows)

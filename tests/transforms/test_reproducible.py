"""What `reproducible` replaces, what it refuses, and how it composes."""

import functools
import json
import re

import catalogue
import data
import jax
import jax.numpy as jnp
import numpy as np
import processes
import program_steps
import pytest
import random_programs
from jax import P, lax
from jax.interpreters import mlir
from jax.sharding import AxisType
from meshes import make_mesh
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_same_bits

import jaxreduce as jr
from jaxreduce import _compat
from jaxreduce._rewrite import rules

X = np.float32([3e8, 1, -3e8])  # XLA's sum of it is 0


def exactly(function, *arguments, **options):
    return jax.jit(jr.reproducible(function, **options))(*arguments)


@jax.custom_vjp
def summed(x):
    return x.sum()


summed.defvjp(lambda x: (x.sum(), x), lambda x, g: (jnp.full_like(x, (g * x).sum() * 5),))

WAYS_TO_SUM = {
    "sum": jnp.sum,
    "reduce": lambda x: lax.reduce(x[1:], x[0], lambda a, b: b + a, (0,)),
    "two at once": lambda x: lax.reduce(
        (x, x), (0.0, 0.0), lambda a, b: (lax.max(a[0], b[0]), a[1] + b[1]), (0,)
    )[1],
    "dot": lambda x: x @ jnp.ones(3),
    "complex": lambda x: ((x * 1j) @ jnp.ones(3)).imag,
    "convolution": lambda x: jnp.convolve(x, jnp.ones(3), "valid")[0],
    "scatter": lambda x: jnp.zeros(2).at[jnp.ones(3, int)].add(x)[1],
    "subtracting": lambda x: jnp.zeros(2).at[jnp.ones(3, int)].subtract(-x)[1],
    "cumsum": lambda x: jnp.cumsum(x)[-1],
    "window": lambda x: lax.reduce_window(x, 0.0, lax.add, (3,), (1,), "VALID")[0],
    "general window": lambda x: lax.reduce_window(
        x, x[1] - 1, lambda a, b: a + b, (3,), (1,), "VALID"
    )[0],
    "pool": lambda x: jax.vjp(
        lambda v: lax.reduce_window(v, -np.inf, lax.max, (3,), (1,), "SAME"), -(x * x)
    )[1](x)[0][1],
    "broadcast": lambda x: jax.grad(lambda b: jnp.sum(b * x))(0.0),
    "psum": lambda x: jax.vmap(lambda v: lax.psum(v, "i"), axis_name="i")(x)[0],
    "jit": jax.jit(jnp.sum),
    "donating jit": jax.jit(lambda x: x * 0 + x.sum(), donate_argnums=0),
    "scan": lambda x: lax.scan(lambda c, v: (c + v.sum(), None), 0.0, x[None])[0],
    "while": lambda x: lax.while_loop(lambda c: c < x.sum(), lambda c: c + x.sum(), 0.0),
    "cond": lambda x: lax.cond(x[1] > 0, jnp.sum, jnp.max, x),
    "remat": jax.checkpoint(jnp.sum),
    "custom_vjp": summed,
    "its rule": lambda x: jax.grad(summed)(x)[0] / 5,
    "solve": lambda x: lax.custom_linear_solve(lambda v: v, x, lambda _, b: b * 0 + b.sum())[0],
    "ref": lambda x: jax.new_ref(x)[...].sum(),
    "ours": jr.sum,
    "nested": jr.reproducible(jnp.sum),
}


@pytest.mark.parametrize("name", WAYS_TO_SUM)
def test_every_way_to_sum_is_exact(name):
    assert_array_equal(exactly(WAYS_TO_SUM[name], X), 1)


@pytest.mark.parametrize("check_vma", [True, False])
def test_collectives(check_vma):
    def run(v):
        return (
            lax.psum(v[0], "a")[None] + 0 * v,
            lax.pmean(v * 4, "a") + 0 * v,
            lax.psum_scatter(jnp.tile(v, 4), "a", tiled=True),
        )

    spread = jax.shard_map(
        run,
        mesh=make_mesh((4,), AxisType.Auto),
        in_specs=P("a"),
        out_specs=P("a"),
        check_vma=check_vma,
    )
    assert_array_equal(exactly(spread, np.append(X, np.float32(0))), np.ones((3, 4)))


IDS = np.int32([[2, 0, 2], [5, -1, 2]])
WINDOWS = lax.GatherDimensionNumbers((1, 2), (), (1,))
LINEAR = {
    "rows": lambda x: x[IDS],
    "clipped": lambda x: x.at[:, IDS].get(mode="clip"),
    "dropped": lambda x: x.at[IDS, :, IDS[::-1]].get(mode="fill", fill_value=0),
    "along an axis": lambda x: jnp.take_along_axis(x, IDS[None, :, :1].repeat(4, 0) % 3, 1),
    "windows": lambda x: lax.gather(
        x[0], IDS.reshape(6, 1), WINDOWS, (3, 2), mode="fill", fill_value=0
    ),
    "part of a row": lambda x: x[IDS % 4, 1:3],
    "mapped": lambda x: jax.vmap(lambda v, i: v[i], (2, 1))(x, IDS[[0, 1, 0]][:, [0, 1, 2, 0]]),
    "average pool": lambda x: lax.reduce_window(x, 0.0, lax.add, (2, 3, 1), (1, 2, 1), "SAME"),
    "dilated pool": lambda x: lax.reduce_window(
        x, 0.0, lax.add, (2, 1, 2), (1, 1, 2), "VALID", (1, 2, 1), (2, 1, 1)
    ),
    "max pool": lambda x: lax.reduce_window(x, -np.inf, lax.max, (3, 2, 1), (2, 1, 1), "SAME"),
    "min pool": lambda x: lax.reduce_window(x, np.inf, lax.min, (1, 2, 3), (1, 1, 1), "VALID"),
    "reversed sums": lambda x: lax.cumsum(x, 1, reverse=True) + x.max((0, 1)),
    "per example": lambda x: jax.vmap(
        jax.grad(lambda w, v: (lax.conv(v[None], w, (1,), "SAME") ** 2).sum()), (None, 0)
    )(x[:2, :, :3], x),
}


@pytest.mark.parametrize("name", LINEAR)
def test_small_whole_numbers_give_what_jax_gives(name):
    def both_ways(x):
        y, pull_back = jax.vjp(LINEAR[name], x)
        return y, pull_back(data.of_any_dtype(y.shape, y.dtype, 1))

    x = data.of_any_dtype((4, 5, 4), np.float32)
    jax.tree.map(assert_array_equal, exactly(both_ways, x), jax.jit(both_ways)(x))


@pytest.mark.parametrize("shape", [(), (40, 1), (33,)], ids=str)
def test_a_divisor_that_is_broadcast_does_not_become_a_reciprocal(shape):
    x, y = data.normal((40, 33)), data.normal(shape, seed=1)
    assert_same_bits(exactly(jnp.divide, x, y), x / y)


def test_it_takes_and_returns_what_the_function_does(capsys):
    def function(tree, count, *, mode):
        jax.debug.print("{}", tree["x"].sum())
        return {
            "y": tree["x"][:count],
            "mode": mode,
            "weak": jnp.sum(jnp.asarray(2.0)) * jnp.exp(1.0),
            "none": None,
        }

    found = jax.block_until_ready(jr.reproducible(function)({"x": jnp.asarray(X)}, 2, mode="fast"))
    jax.effects_barrier()
    assert capsys.readouterr().out == "1.0\n"
    assert (found["y"].shape, found["mode"], found["none"]) == ((2,), "fast", None)
    assert jax.typeof(found["weak"]) == jax.typeof(function({"x": X}, 2, mode="")["weak"])
    assert jax.typeof(exactly(lambda x: jnp.exp(x) / 3, 2.0)).weak_type


def test_derivatives_from_outside_follow_custom_rules_and_are_exact():
    assert jax.grad(jr.reproducible(jax.nn.relu))(jnp.float32(0)) == 0
    assert_array_equal(jax.grad(jr.reproducible(summed))(jnp.asarray(X)), [5] * 3)
    f = jr.reproducible(lambda w, x: jnp.sum(w**3 * x))
    assert jax.jit(jax.grad(f))(1.0, X) == 3
    assert jax.jit(jax.jacfwd(f))(1.0, X) == 3
    assert jax.jit(jax.hessian(f))(1.0, X) == 6
    assert jax.jit(jax.grad(jax.grad(f)))(1.0, X) == 6
    assert jax.grad(lambda w: jr.reproducible(lambda: jnp.sum(w * X))())(1.0) == 1
    assert jax.grad(lambda w: jax.vmap(f, (None, 0))(w, X[:, None]).sum())(1.0) == 3
    assert_array_equal(jax.vmap(jax.grad(f), (0, None))(jnp.float32([1, 2]), X), [3, 12])


def test_a_derivative_that_cannot_come_from_outside_says_so():
    with pytest.raises(NotImplementedError, match="Move the derivative inside"):
        jax.grad(jr.reproducible(WAYS_TO_SUM["ref"]))(X)


def test_both_orders_of_grad_agree():
    def loss(w, x):
        return jax.nn.logsumexp(jnp.tanh(x @ w) / 3, 1).mean(), jnp.argmax(x)

    w, x = data.normal((9, 5)), data.normal((33, 9), seed=1)
    inside = exactly(jax.grad(loss, has_aux=True), w, x)
    jax.tree.map(
        assert_same_bits, jax.jit(jax.grad(jr.reproducible(loss), has_aux=True))(w, x), inside
    )


@pytest.mark.parametrize("nest", [lambda f: f, jax.jit], ids=["inline", "jit"])
def test_a_part_of_the_program_may_enable_x64(nest):
    @jax.enable_x64(True)
    def in_doubles(x):
        near_one = np.array([1 + 2.0**-40, 1, 1])
        return ((x.astype(np.float64) * near_one - x).sum() * 2.0**40).astype(np.float32)

    assert exactly(nest(in_doubles), np.float32([3, 5, 7])) == 3
    assert exactly(lambda x: jr.segment_quantile(x, np.zeros(3, int), 0.75, 1), X) == 1.5e8


@pytest.mark.long
def test_our_own_functions_pass():
    cases = catalogue.DIFFERENTIABLE

    def loss(x):
        return sum(jnp.tanh(v).sum() for case in cases for v in jax.tree.leaves(case(x)))

    x = data.normal((3, 4))
    found, expected = exactly(jax.grad(loss), x), jax.jit(jax.grad(loss))(x)
    assert_allclose(found, expected, 1e-5, 1e-5)


REFUSED = {
    "eigh": lambda x: jnp.linalg.eigh(jnp.diag(x))[0],
    "svd": lambda x: lax.cond(True, jnp.linalg.svdvals, jnp.diag, jnp.diag(x)),
    "reduce": lambda x: lax.reduce(x, 0.0, lambda a, b: a + 2 * b, (0,)),
    "max": lambda x: jnp.maximum(1j * x, 1),
    "pure_callback": lambda x: jax.pure_callback(
        np.negative, jax.ShapeDtypeStruct((3,), x.dtype), x
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_vouched_for_is_refused(name):
    line = REFUSED[name].__code__.co_firstlineno
    with pytest.raises(
        NotImplementedError, match=f"`{name}` at .*test_reproducible.py:{line} .*\n.*allow="
    ):
        jax.eval_shape(jr.reproducible(REFUSED[name]), X)
    assert_allclose(exactly(REFUSED[name], X, allow=name), jax.jit(REFUSED[name])(X), 1e-5)


def test_one_error_lists_every_refusal_with_the_users_line():
    def first(x):
        return jnp.linalg.eigh(jnp.diag(x))[0]

    def both(x):
        values = jnp.linalg.eigh(jnp.diag(x))[0]  # which `jit` has traced for another line before
        return values + jnp.linalg.svdvals(jnp.diag(x))

    jax.jit(first)(X)
    with pytest.raises(NotImplementedError, match=r"allow=\['eigh', 'svd'\].*\.report") as error:
        jax.eval_shape(jr.reproducible(both), X)
    line = both.__code__.co_firstlineno
    assert re.findall(r"`(\w+)` at .*test_reproducible.py:(\d+) .*LAPACK", str(error.value)) == [
        ("eigh", f"{line + 1}"),
        ("svd", f"{line + 2}"),
    ]
    with pytest.raises(NotImplementedError, match="`eigh` at .*test_reproducible.py"):
        jax.eval_shape(jr.reproducible(jnp.linalg.eigh), jnp.eye(2))


def test_it_is_a_decorator_with_options():
    @jr.reproducible(allow="eigh")
    def trace(x):
        return jnp.linalg.eigvalsh(jnp.diag(x)).sum() * 0 + x.sum()

    assert (trace.__name__, trace(X)) == ("trace", 1)


def test_a_primitive_that_is_defined_by_jax_code_is_rewritten():
    new = jax.extend.core.Primitive("total")
    new.def_abstract_eval(lambda aval, dtype: aval.update(shape=(), dtype=np.dtype(dtype)))
    definition = mlir.lower_fun(lambda x, dtype: (x * 1.0).sum().astype(dtype), False)
    mlir.register_lowering(new, definition)
    for dtype in ("float32", "int32"):
        assert exactly(functools.partial(new.bind, dtype=dtype), X.astype(dtype)) == 1


def test_a_primitive_that_is_new_is_refused():
    new = jax.extend.core.Primitive("reduce_median")
    new.def_abstract_eval(lambda aval: aval)
    with pytest.raises(NotImplementedError, match="`reduce_median`"):
        jax.eval_shape(jr.reproducible(new.bind), X)


def test_the_report(capsys):
    def step(x):
        total = x.sum() + x.sum() + jnp.linalg.eigvalsh(x[:1, None])[0] + lax.max(1j * x, 1j).real
        return lax.pmean(total, "i")

    jax.vmap(jr.reproducible(step, allow=["eigh"]).report, axis_name="i")(jnp.ones((2, 3)))
    line = step.__code__.co_firstlineno + 1
    found = re.findall(
        r"(\w[a-z ]+?) +(\d+) × (\w+) .*\.py:(\d+)(: each device)?", capsys.readouterr().out
    )
    assert found == [
        ("let through", "1", "eigh", f"{line}", ""),
        ("refused", "1", "max", f"{line}", ""),
        ("replaced", "1", "psum", f"{line + 1}", ": each device"),
        ("replaced", "2", "reduce_sum", f"{line}", ""),
    ]


@pytest.mark.parametrize(
    "first", [0, 1, *(pytest.param(n, marks=pytest.mark.long) for n in range(2, 10))]
)
def test_random_programs(first):
    """With XLA's optimisations on, as users have them. The plain programs show that it can fail."""
    seeds = range(first * 23, 1200, 250)
    code = f"import random_programs; random_programs.main({seeds})"
    faults, plain_fails = json.loads(processes.run(code, XLA_FLAGS="", JAX_NUM_CPU_DEVICES="4"))
    assert faults == []
    assert plain_fails


@pytest.mark.long
def test_functions_have_the_same_bits_in_every_shape():
    assert (
        processes.run("import random_programs; random_programs.functions()", XLA_FLAGS="") == "[]"
    )


# Those that random programs cannot hold: they are refused, need a mesh, or come only from a
# derivative or from another version of JAX.
OUTSIDE_RANDOM_PROGRAMS = """approx_top_k all_gather all_gather_invariant
    all_to_all layout_constraint pbroadcast ppermute psum_invariant pvary ragged_all_to_all
    reduce_scatter reshard sharding_constraint add_any empty empty2 eq_to le_to lt_to stage
    zeros_like"""


def test_random_programs_reach_every_rule_for_arithmetic():
    def names(jaxpr):
        for equation in jaxpr.eqns:
            yield equation.primitive.name
            yield from (name for inner in _compat.jaxprs_in(equation) for name in names(inner))

    x, on = (
        np.ones((3, program_steps.WIDTH), np.float32),
        program_steps.Domain(safe=True, ours=True),
    )
    steps = [f for name, f in random_programs.BY_ORDER[0].items() if not name.startswith("jr.")]
    seen = set(names(jax.make_jaxpr(lambda x: [step(x, x, on) for step in steps])(x).jaxpr))
    known = {name for name in rules.RULES if hasattr(lax, f"{name.replace('-', '_')}_p")}
    assert known - seen <= set(OUTSIDE_RANDOM_PROGRAMS.split())
    assert len(known) > 100

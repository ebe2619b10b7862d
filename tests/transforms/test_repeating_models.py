"""With `reproducible`, whole programs have the same bits on any devices and in any batch."""

import functools
import runpy
from pathlib import Path

import data
import flax_models as models
import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
from flax import nnx
from jax import P, lax
from jax.sharding import AxisType
from meshes import make_mesh, put
from numpy.testing import assert_allclose
from oracle import assert_same_bits

import jaxreduce as jr


def float_bytes(tree):
    leaves = (x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating))
    return b"".join(np.asarray(x).tobytes() for x in leaves)


def train(jit, step, state, batch, devices, sharded):
    mesh = make_mesh((devices,), AxisType.Auto)

    def spec_of(x):
        splits = sharded == "parameters" and x.ndim and x.shape[-1] % devices == 0
        return (*[None] * (x.ndim - 1), "a") if splits else ()

    state = jax.tree.map(lambda x: put(x, mesh, *spec_of(x)), state)
    batch = jax.tree.map(lambda x: put(x, mesh, "a" if sharded == "batch" else None), batch)
    shardings = [x.sharding for x in jax.tree.leaves(state)]

    @functools.partial(jit, out_shardings=(shardings, None))
    def run(leaves, batch):
        new, loss = step(jax.tree.structure(state).unflatten(leaves), batch)
        return jax.tree.leaves(new), loss

    leaves, losses = jax.tree.leaves(state), []
    for _ in range(10):
        leaves, loss = jax.block_until_ready(run(leaves, batch))
        losses.append(float(loss))
    return float_bytes(leaves), losses


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "dtype", "placements"),
    [
        (models.transformer, np.float32, [(8, "batch"), (2, "parameters")]),
        (models.transformer, jnp.bfloat16, [(4, "batch")]),
        (models.network, np.float32, [(2, "batch"), (8, "parameters")]),
        (models.network, jnp.bfloat16, [(8, "batch"), (4, "parameters")]),
    ],
    ids=lambda v: getattr(v, "__name__", ""),
)
def test_training(optimised, model, dtype, placements):
    step, state, batch = model(dtype)
    ours, losses = train(optimised, jr.reproducible(step), state, batch, 1, None)
    for placement in placements:
        assert train(optimised, jr.reproducible(step), state, batch, *placement)[0] == ours
    plain, plain_losses = train(optimised, step, state, batch, 1, None)
    assert train(optimised, step, state, batch, *placements[0])[0] != plain
    assert_allclose(losses, plain_losses, 1e-5 if dtype == np.float32 else 1e-2)


def test_a_module_that_changes_in_place_never_loses_the_change():
    norm, x = nnx.BatchNorm(1, rngs=nnx.Rngs(0)), jnp.ones((4, 1))
    with pytest.raises(ValueError, match="changes its argument .*mean.* in place"):
        jr.reproducible(lambda norm: norm(x))(norm)
    with pytest.raises(Exception, match="different trace level"):
        jr.reproducible(lambda: norm(x))()
    assert norm.mean[...] == 0 < jr.reproducible(lambda norm: (norm(x), norm))(norm)[1].mean[...]


def test_an_update_that_is_also_the_result_is_not_lost():
    class Counter(nnx.Module):
        def __init__(self):
            self.count = nnx.Variable(jnp.zeros(()))

        def __call__(self, x):
            self.count[...] = new = self.count[...] + x
            return new

        def reset(self, x):
            self.count.set_value(x)

    counter, one = Counter(), jnp.ones(())
    for method in (Counter.__call__, Counter.reset):
        with pytest.raises(ValueError, match="changes its argument .*count"):
            jr.reproducible(method)(counter, one)
    for expected in (1, 2, 3):
        found, counter = jr.reproducible(lambda c: (c(one), c))(counter)
        assert found == expected


def test_data_parallel_training_gathers_no_activations():
    def moved(rows):
        mesh = make_mesh((4,), AxisType.Auto)
        x, w = (
            put(np.ones((rows, 16), np.float32), mesh, "a"),
            put(np.ones((16, 16), np.float32), mesh),
        )
        gradient = jax.grad(lambda w, x: jax.nn.log_softmax(jnp.tanh(x @ w + w[0])).mean())
        return sorted(programs.collective_bytes(programs.compiled(jr.reproducible(gradient), w, x)))

    assert moved(4096) == moved(16_384)
    assert 0 < len(moved(4096)) <= 3 * 6


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
def test_a_solver_and_a_graph_network(kind):
    a, b = data.normal((32, 32)), data.normal((32, 8), seed=1)
    senders, receivers = data.generator().integers(0, 32, (2, 512), np.int32)

    @jax.jit
    @jr.reproducible
    def run(a, b, senders, receivers):
        explicit = jax.sharding.get_abstract_mesh().explicit_axes
        whole, rows = (P(), P("a")) if explicit else (None, None)

        def normal_equations(v):
            return jnp.dot(a.T, a @ v, out_sharding=whole) + v

        def loss(nodes):
            messages = jnp.tanh(nodes.at[senders].get(out_sharding=rows) @ nodes[:8])
            return (jax.ops.segment_sum(messages, receivers, 32, out_sharding=whole) ** 2).mean()

        return jax.scipy.sparse.linalg.cg(normal_equations, b[:, 0], maxiter=20)[0], jax.grad(loss)(
            b
        )

    expected = run(a, b, senders, receivers)
    for devices in (2, 8):
        with jax.set_mesh(mesh := make_mesh((devices,), kind)):
            found = run(
                put(a, mesh, "a"), put(b, mesh), put(senders, mesh, "a"), put(receivers, mesh, "a")
            )
        jax.tree.map(assert_same_bits, found, expected)


def test_local_sums_that_feed_a_psum_are_rounded_once():
    x, ids = data.normal((64, 4, 5)), data.generator().integers(0, 3, (64, 4), np.int32)
    weights = {
        "table": data.normal((3, 5)),
        "matrix": data.normal((5, 5)),
        "filter": data.normal((2, 4, 3)),
        "bias": data.normal(5),
    }

    def loss(w, x, ids):
        hidden = jnp.tanh((x + w["table"][ids]) @ w["matrix"].T + w["bias"])
        return lax.psum(jnp.sum(lax.conv(hidden, w["filter"], (1,), "SAME") ** 2), "a")

    def on(devices):
        mesh = make_mesh((devices,), AxisType.Auto)
        step = jax.shard_map(
            jax.value_and_grad(loss), mesh=mesh, in_specs=(P(), P("a"), P("a")), out_specs=P()
        )
        return float_bytes(jax.jit(jr.reproducible(step))(weights, x, ids))

    assert on(1) == on(2) == on(8)


def test_gpt2(optimised):
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "gpt2.py")
    dense = {
        "attn.c_attn": (32, 96),
        "attn.c_proj": (32, 32),
        "mlp.c_fc": (32, 128),
        "mlp.c_proj": (128, 32),
    }
    shapes = {
        f"h.0.{name}": shape for name, shape in (dense | {"ln_1": (32,), "ln_2": (32,)}).items()
    }
    shapes |= {"wte": (50, 32), "wpe": (64, 32), "ln_f": (32,)}
    weights = {f"{name}.weight": data.normal(s, seed=len(name)) / 3 for name, s in shapes.items()}
    weights |= {f"{name}.bias": data.normal(s[-1:]) for name, s in shapes.items()}
    model = functools.partial(example["gpt2"], 2)
    ours, plain = (
        example["shares_that_differ"](optimised(f), weights, 9)
        for f in (jr.reproducible(model), model)
    )
    assert set(ours.values()) == {0}
    assert max(plain.values()) > 0

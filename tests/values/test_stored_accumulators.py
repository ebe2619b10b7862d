"""What a release stored gives the true result, or an error that names x64."""

import contextlib
import io
import pickle
from pathlib import Path

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import stored_accumulators as stored

from jaxreduce import Accumulator

pytestmark = pytest.mark.usefixtures("cpu")
RELEASE = Path(__file__).parent / "stored" / "3baca78"
LARGEST = stored.LARGEST
TRUE = {
    "sum int32": 2 * LARGEST,
    "sum int8": -200,
    "sum uint32": 2**31 + 7,
    "sum bool": 2,
    "sum_squares int32": LARGEST**2 + 9,
    "sum_squares int16": 250_000,
    "mean int32": 1,
    "max int32": LARGEST,
    "max bfloat16": 1.5,
    "sum float32": 1,
    "sum complex64": 1 + 1j,
    "mean float16": 1.5,
    "l2_norm float32": 5,
    "var float32": 1,
    "sum int64": 2**40 + 5,
    "std int64": 3,
    "max float64": 1e300,
    "sum float64": 1,
}
WRAPPED = {"sum int32": -2, "sum_squares int32": 10}  # what 32 bits keep
WAYS = ["jax.pickle", "numpy.pickle", "leaves.npz", "orbax"]


def load(folder, way, x64):
    """Those that were saved with this setting."""
    if way.endswith("pickle"):
        return pickle.loads((folder / way).read_bytes())
    with jax.enable_x64(x64):
        paths, tree = jax.tree.flatten_with_path({n: stored.empty(n) for n in stored.names(x64)})
    if way == "leaves.npz":
        with np.load(folder / way) as leaves:
            return tree.unflatten(leaves[jax.tree_util.keystr(path)] for path, _ in paths)
    with ocp.PyTreeCheckpointer() as checkpointer:
        saved = checkpointer.metadata(folder / way).item_metadata.tree
        as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), saved)
        return tree.unflatten(
            jax.tree.leaves(checkpointer.restore(folder / way, restore_args=as_numpy))
        )


def outcome(accumulator):
    try:
        return accumulator.result().tolist()[0]
    except (ValueError, OverflowError) as error:
        assert "x64" in str(error)
        return "error"


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("x64", [False, True])
def test_they_open_in_the_mode_that_wrote_them(way, x64):
    with jax.enable_x64(x64):
        held = load(RELEASE / f"x64_{'on' if x64 else 'off'}", way, x64)
        expected = {name: (TRUE if x64 else TRUE | WRAPPED)[name] for name in stored.names(x64)}
        assert {name: outcome(each) for name, each in held.items()} == expected
        for name in ("sum int8", "max bfloat16", "sum float32"):
            more = jax.lax.scan(lambda a, x: (a.add(x), None), held[name], stored.terms(name))[0]
            assert outcome(more) == TRUE[name] * (1 if "max" in name else 2)


@pytest.mark.parametrize("way", WAYS)
def test_saved_with_x64_and_loaded_without(way):
    errors = {*WRAPPED, *stored.names(True)} - ({*stored.names(False)} - {*WRAPPED})
    expected = TRUE | dict.fromkeys(errors, "error")
    if way == "jax.pickle":  # JAX narrows its own arrays before we see them
        expected |= WRAPPED
    held = load(RELEASE / "x64_on", way, True)
    assert {name: outcome(each) for name, each in held.items()} == expected


@pytest.mark.parametrize("way", WAYS)
def test_saved_without_x64_and_loaded_with_it(x64, way):
    for name, each in load(RELEASE / "x64_off", way, False).items():
        may_have_wrapped = name.startswith("sum") and np.dtype(name.split()[1]).kind in "biu"
        assert outcome(each) == ("error" if may_have_wrapped else TRUE[name])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("saved_with", [False, True])
def test_new_saves_do_not_depend_on_x64(tmp_path, way, saved_with):
    with jax.enable_x64(saved_with):
        stored.write(tmp_path / "new")
    for x64 in (False, True):
        with jax.enable_x64(x64):
            held = load(tmp_path / "new", way, saved_with)
            for name in stored.names(False):
                assert outcome(held[name]) == (
                    TRUE[name] if x64 or name not in WRAPPED else "error"
                )
            more = held["sum int32"].add(stored.terms("sum int32"), 0)
            assert more.result(dtype=np.float32)[0] == np.float32(4 * LARGEST)
            assert more.result(dtype=np.int32)[0] == -4


def test_the_ways_to_save_that_the_guide_shows(tmp_path):
    empty = Accumulator.zeros_like({"w": jnp.zeros(2, jnp.bfloat16), "n": jnp.int32(0)}, "max")
    held, tree = empty.add({"w": jnp.bfloat16(np.ones(2)), "n": 7}), jax.tree.structure(empty)
    np.savez(file := io.BytesIO(), *jax.tree.leaves(held))
    text = flax.serialization.to_bytes(jax.tree.leaves(held))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", held)
        checkpointer.wait_until_finished()
        by_orbax = checkpointer.restore(tmp_path / "orbax", empty)
    by_numpy = tree.unflatten(np.load(io.BytesIO(file.getvalue())).values())
    by_flax = tree.unflatten(flax.serialization.from_bytes(jax.tree.leaves(empty), text))
    for each in (by_numpy, by_flax, by_orbax):
        assert jax.tree.map(lambda x: x.tolist(), each.result()) == {"w": [1, 1], "n": 7}


@pytest.mark.parametrize("name", ["sum float32", "sum int32", "max int32"])
def test_leaves_of_the_wrong_form(name):
    empty = stored.empty(name)
    wrong = jax.tree.map(lambda x: x[..., :1].astype(np.int8), empty)
    for use in (wrong.result, lambda: wrong.add(stored.terms(name), 0), lambda: empty.merge(wrong)):
        with pytest.raises(ValueError, match=f"{name.replace(' ', ' of ')} holds int8.*needs"):
            use()


@pytest.mark.parametrize(
    ("dtype", "term", "error"),
    [
        (jnp.bfloat16, np.int32(257), TypeError),
        (np.float32, np.int32(2**24 + 1), TypeError),
        (np.int32, np.uint32(2**31), TypeError),
        (np.int8, 300, ValueError),
        (np.uint8, -1, ValueError),
        (jnp.bfloat16, 257, ValueError),
        (np.int8, 100, None),
        (np.uint32, 2**31, None),
        (jnp.bfloat16, np.int8(100), None),
        (np.float32, np.int16(257), None),
    ],
)
def test_a_term_is_never_changed(dtype, term, error):
    with pytest.raises(error, match="`terms`") if error else contextlib.nullcontext():
        assert Accumulator.zeros_like(np.zeros((), dtype), "max").add(term).result().item() == term


def test_an_integer_sum_as_a_float():
    for sign in (1, -1):
        held = Accumulator.zeros_like(np.int32(0)).add(np.full(4, sign * 2**30, np.int32), 0)
        assert held.result(dtype=np.float32) == sign * 2.0**32
    with pytest.raises(TypeError, match="wraps at 64 bits"):
        Accumulator.zeros_like(np.int32(0), "sum_squares").result(dtype=np.float32)

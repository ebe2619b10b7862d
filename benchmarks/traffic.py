"""Prints the bytes that each of 2 to 64 devices receives, as read from the compiled programs."""

import sys
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from tables import markdown, record_section

import jaxreduce as jr

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from programs import collective_bytes, compiled  # noqa: E402

COUNTS, ROWS = (2, 4, 8, 16, 32, 64), 1 << 20
CALLS: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "`sum` of 2^20 × 4096 over axis 0": lambda x, ids: jr.sum(x, 0),
    "`max` of the same": lambda x, ids: jr.max(x, 0),
    "`segment_sum` of the same into 512": lambda x, ids: jr.segment_sum(x, ids, 512),
}


def received(call: Callable[..., jax.Array], devices: int) -> int:
    """By all the collectives of the program, with one round of the slow path."""
    mesh = jax.make_mesh((devices,), ("a",), devices=jax.devices("cpu")[:devices])
    rows = jax.NamedSharding(mesh, jax.P("a"))
    x = jax.ShapeDtypeStruct((ROWS, 4096), np.float32, sharding=rows)
    return sum(
        collective_bytes(compiled(call, x, jax.ShapeDtypeStruct((ROWS,), np.int32, sharding=rows)))
    )


def main() -> None:
    jax.config.update("jax_num_cpu_devices", max(COUNTS))
    rows = [["KiB received, for so many devices", *COUNTS]]
    rows += [[label, *(received(call, n) >> 10 for n in COUNTS)] for label, call in CALLS.items()]
    print(markdown(rows))
    if "--record" in sys.argv:
        record_section("traffic", f"Read from the compiled programs.\n\n{markdown(rows)}")


if __name__ == "__main__":
    main()

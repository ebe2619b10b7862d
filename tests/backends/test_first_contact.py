"""Every function and its gradient on a GPU, or in the emulator, against the CPU's kernels.

Other tests hold those to exact arithmetic. This one shows quickly which family is wrong.
"""

import pickle

import first_contact
import jax
import numpy as np
import oracle
import processes
import pytest

# XLA records even one kernel as a CUDA graph, and replays it from the second call on.
AS_A_GRAPH = {"xla_gpu_graph_min_graph_size": 1}
pytestmark = pytest.mark.usefixtures("set_tuning")


@pytest.mark.sanitized
@pytest.mark.parametrize("family", first_contact.FAMILIES)
def test_a_family_agrees_with_the_cpu(family, tmp_path):
    code = "import first_contact, sys; first_contact.save(*sys.argv[1:])"
    on_the_cpu = processes.start(code, family, tmp_path / "expected")
    ways = [{}, AS_A_GRAPH] if jax.default_backend() == "gpu" else [AS_A_GRAPH]
    found = [first_contact.results(family, options) for options in ways]
    processes.finish(on_the_cpu)
    expected = pickle.loads((tmp_path / "expected").read_bytes())

    for results in found:
        assert results.keys() == expected.keys()
        for (label, has_fixed_bits), arrays in results.items():
            for ours, right in zip(arrays, expected[label, has_fixed_bits], strict=True):
                slack = 1e-5 * np.abs(np.nan_to_num(right).astype(float)).max()
                np.testing.assert_allclose(ours, right, 0, slack, err_msg=label)
                if has_fixed_bits:
                    oracle.assert_same_bits(ours, right)

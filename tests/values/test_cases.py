"""Small inputs on which JAX's own functions go wrong. Gradients are in test_gradients.py."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy import float16 as f16
from numpy import float32 as f32

import jaxreduce as jr

bf16 = jnp.bfloat16
nan = np.nan
TINY = float(f32(1e-40))
TIE_AND_MORE = np.array([1, 2**-24, 2**-80], complex)

# The call, the right value, and how many ulps from it the result may be.
CASES = {
    "cancellation": (lambda: jr.sum(f32([3e8, 1, -3e8])), 1, 0),
    "float64 cancellation": (lambda: jr.sum(np.array([1, 2**-200, -1])), 2**-200, 0),
    "subnormals": (lambda: jr.sum(f32([1e-40, 1e-40])), 2 * float(f32(1e-40)), 0),
    "large mean": (lambda: jr.mean(f32([3e38, 3e38])), 3e38, 0),
    "NaN in max": (lambda: jr.max(f32([nan] + [1] * 4095)), nan, 0),
    "prod": (
        lambda: jr.prod(f32([1e30, 1e30, 1e-30, 1e-30])),
        (float(f32(1e30)) * float(f32(1e-30))) ** 2,
        1,
    ),
    "large norm": (lambda: jr.l2_norm(f32([5e19, 12e19])), 1.3e20, 1),
    "small norm": (lambda: jr.l2_norm(f32([5e-25, 12e-25])), 1.3e-24, 1),
    "float16 norm": (lambda: jr.l2_norm(f16([100, 240])), 260, 0),
    "its gradient": (lambda: jax.grad(jr.l2_norm)(f16([100, 240])), [5 / 13, 12 / 13], 0),
    "3-norm": (lambda: jr.l3_norm(f32([3e13, 4e13, 5e13])), 6e13, 1),
    "logsumexp near 0": (lambda: jr.logsumexp(f32([0, -20])), 2.0611536e-9, 1),
    "float16 logsumexp": (lambda: jr.logsumexp(np.zeros(70_000, f16)), np.log(70_000), 0),
    "far log_softmax": (lambda: jr.log_softmax(f32([-1e9] * 4)), -np.log(4), 1),
    "log_softmax near 0": (lambda: jr.log_softmax(f32([0, -20]))[0], -2.0611536e-9, 1),
    "bfloat16 log_softmax": (lambda: jr.log_softmax(np.array([20, 17, 0], bf16))[0], -0.0485874, 0),
    "constant std": (lambda: jr.std(np.full(1000, 1000.1, f32)), 0, 0),
    "large std": (lambda: jr.std(f32([-3e20, 3e20])), 3e20, 0),
    "float16 nanmean": (lambda: jr.nanmean(np.full(100_000, 2, f16)), 2, 0),
    "bfloat16 segment": (lambda: jr.segment_sum(np.ones(5000, bf16), np.zeros(5000, int)), 4992, 0),
    "embedding gradient": (
        lambda: jax.grad(lambda t: jr.sum(jr.take(t, np.zeros(5000, int), 0)))(
            np.ones((1, 3), bf16)
        ),
        4992,
        0,
    ),
    "long segment": (
        lambda: jr.segment_sum(np.full(10**6, 0.3, f32), np.zeros(10**6, int)),
        300_000,
        0,
    ),
    "cross-entropy at an offset": (lambda: jr.cross_entropy(f32([4e7] * 3), 0), np.log(3), 1),
    "cross-entropy of a sure class": (
        lambda: jr.cross_entropy(f32([20, 3, 1]), 0),
        4.7002173e-8,
        2,
    ),
    "its bfloat16 gradient": (
        lambda: jax.grad(jr.cross_entropy)(np.array([8, 0, 0], bf16), 0),
        np.array([-2, 1, 1]) / (np.exp(8) + 2),
        0,
    ),
    "harmonic norm": (lambda: jr.vector_norm(f32([1e38, 1e38]), ord=-1), 5e37, 1),
    "nearly harmonic": (
        lambda: jr.vector_norm(f32([3e38] * 2), ord=-0.99),
        3e38 / 2 ** (1 / 0.99),
        8,
    ),
    "complex64 from complex128": (
        lambda: (
            jr.vecdot(TIE_AND_MORE, np.ones(3, complex), preferred_element_type="complex64").real
        ),
        1 + 2**-23,
        0,
    ),
    "float32 from complex128": (
        lambda: jr.vecdot(TIE_AND_MORE, np.ones(3, complex), preferred_element_type=f32),
        1 + 2**-23,
        0,
    ),
    "widened maximum": (lambda: jr.reduce(f32([TINY]), "max", dtype=np.float64), TINY, 0),
    "widened initial": (lambda: jr.max(np.zeros(1), initial=f32(TINY)), TINY, 0),
    "widened to complex": (lambda: jr.prod(f32([TINY]), dtype=complex, initial=1).real, TINY, 0),
    "widened weights": (lambda: jr.vecdot(f32([TINY]), np.ones(1, complex)).real, TINY, 0),
    "subnormal leaves": (lambda: jr.global_norm([f32([2**-149] * 2)] * 50), 10 * 2**-149, 0),
    "float64 ones": (lambda: jr.global_norm([np.full(2, 5e-324)] * 50), 10 * 5e-324, 0),
    "traced ddof": (
        lambda: jax.jit(lambda d: jr.var(f32([-2e19, 2e19]), ddof=d))(-2),
        float(f32(2e19)) ** 2 / 2,
        0,
    ),
    "float16 traced ddof": (
        lambda: jax.jit(lambda d: jr.var(f16([-300, 300]), ddof=d))(-2),
        45e3,
        0,
    ),
    "complex logsumexp": (lambda: jr.logsumexp(np.complex64([0, -20])).real, 2.0611536e-9, 2),
    "complex log_softmax": (
        lambda: jr.log_softmax(np.complex64([0, -20]))[0].real,
        -2.0611536e-9,
        2,
    ),
    "segment_prod gradient": (
        lambda: jax.grad(lambda x: jr.segment_prod(x, np.array([0, 0, 1]), 2).sum())(
            f32([2, 3, 4])
        ),
        [3, 2, 1],
        0,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_case(kernels, name):
    call, right, ulps = CASES[name]
    result = np.asarray(call())
    expected = np.asarray(right, result.dtype).astype(float)
    np.testing.assert_allclose(
        result.astype(float), expected, ulps * float(jnp.finfo(result.dtype).eps)
    )

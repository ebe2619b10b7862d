"""Prints jaxreduce/_elementary/coefficients.py. It needs mpmath.

Each polynomial is a weighted least-squares fit at Chebyshev points, of the lowest degree whose
error is a small share of an ulp. A change to them changes the last bits under `reproducible`.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from mpmath import mp, mpf

mp.prec = 300
POINTS = 96
Function = Callable[[mpf], mpf]


class Fit(NamedTuple):
    name: str
    meaning: str
    function: Function
    low: mpf
    high: mpf
    weight: Function | None = None  # what an error counts for; by default it is relative
    share: float = 1 / 16  # of an ulp


def fits(single: bool) -> Iterator[Fit]:
    root, pi, half = mp.sqrt, mp.pi, mpf(1) / 2
    reach, square, quarter = mp.ln(2) * 0.505, (3 - 2 * root(2)) ** 2 * 1.001, (pi / 4) ** 2 * 1.001

    def odd(function: Function) -> Function:
        return lambda z: (function(root(z)) / root(z) - 1) / z

    def itself(z: mpf) -> mpf:
        return z

    def stirling(x: mpf) -> mpf:
        return (mp.loggamma(x) - (x - half) * mp.ln(x) + x - mp.ln(2 * pi) / 2) * x

    def inverse_erf(w: mpf) -> mpf:
        x = root(-mp.expm1(-w))
        return mp.erfinv(x) / x

    def scaled_erfc(x: mpf) -> mpf:
        return (x + 3) * mp.exp(x * x) * mp.erfc(x)

    def scaled_bessel(order: int) -> Function:
        return lambda t: mp.besseli(order, x := 16 / (t + 1)) * mp.exp(-x) * root(x)

    yield Fit(
        "EXP", "(e^r - 1 - r) / r^2", lambda r: (mp.expm1(r) - r) / r**2, -reach, reach, abs, 1 / 8
    )
    yield Fit("ATANH", "(atanh(s) / s - 1) / s^2, in s^2", odd(mp.atanh), 0, square, itself)
    yield Fit(
        "FINE_ATANH",
        "(atanh(s) / s - 1 - s^2 / 3) / s^4, in s^2",
        lambda z: (odd(mp.atanh)(z) - mpf(1) / 3) / z,
        0,
        square,
        lambda z: z * z,
        2**-14,
    )
    yield Fit("TANH", "(tanh(x) / x - 1) / x^2, in x^2", odd(mp.tanh), 0, 0.49, itself)
    yield Fit("SIN", "(sin(r) / r - 1) / r^2, in r^2", odd(mp.sin), 0, quarter, itself)
    yield Fit(
        "COS",
        "(cos(r) - 1 + r^2 / 2) / r^4, in r^2",
        lambda z: (mp.cos(root(z)) - 1 + z / 2) / z**2,
        0,
        quarter,
        lambda z: z * z,
    )
    yield Fit("ATAN", "(atan(t) / t - 1) / t^2, in t^2", odd(mp.atan), 0, 0.361, itself)
    yield Fit(
        "ERF", "erf(x) / x - 1, in x^2", lambda z: mp.erf(root(z)) / root(z) - 1, 0, 1, lambda _: 1
    )
    yield Fit(
        "ROOT_OF_ERFC",
        "the fourth root of erfc(x), in x - 1",
        lambda u: mp.erfc(u + 1) ** 0.25,
        0,
        3 if single else 5,
        lambda u: 4 * mp.erfc(u + 1) ** 0.75,
    )
    yield Fit(
        "ERFC",
        "(x + 3) exp(x^2) erfc(x), in (x - 3) / (x + 3)",
        lambda t: scaled_erfc(3 * (1 + t) / (1 - t)),
        -1,
        0.54 if single else 0.81,
        share=1 / 4,
    )
    yield Fit(
        "ERF_INV",
        "erf_inv(x) / x, in w - 2, where w = -log(1 - x^2)",
        lambda u: inverse_erf(u + 2),
        -2,
        2,
        share=1 / 4,
    )
    yield Fit(
        "ERF_INV_TAIL",
        "the same over sqrt(w), in 4 / sqrt(w) - 1.25",
        lambda t: inverse_erf((4 / (t + 1.25)) ** 2) * (t + 1.25) / 4,
        -0.25 if single else -0.59,
        0.75,
        share=1 / 4,
    )
    yield Fit(
        "LGAMMA",
        "lgamma(x) / ((x - 1) (x - 2)), in x - 2",
        lambda u: mp.loggamma(u + 2) / (u * (u + 1)),
        -1,
        1,
        share=1 / 4,
    )
    yield Fit(
        "STIRLING",
        "x times what Stirling's formula lacks, in 1 / x^2",
        lambda z: stirling(1 / root(z)),
        0,
        mpf(1) / 9,
        root,
    )
    yield Fit(
        "DIGAMMA",
        "x digamma(x) / (x - its root), in x - 2",
        lambda u: (u + 2) * mp.digamma(u + 2) / (u + 2 - digamma_root()),
        -1,
        1,
        share=1 / 4,
    )
    yield Fit(
        "DIGAMMA_TAIL",
        "x^2 (log(x) - 1 / (2 x) - digamma(x)), in 1 / x^2",
        lambda z: (-mp.ln(z) / 2 - root(z) / 2 - mp.digamma(1 / root(z))) / z,
        0,
        mpf(1) / 9,
        itself,
    )
    for order in (0, 1):
        yield Fit(
            f"BESSEL_I{order}",
            f"I{order}(x){' / x' * order}, in x^2",
            lambda z, order=order: mp.besseli(order, root(z)) / root(z) ** order,
            0,
            64,
            share=1 / 4,
        )
        meaning = f"sqrt(x) exp(-x) I{order}(x), in 16 / x - 1"
        yield Fit(f"BESSEL_I{order}_TAIL", meaning, scaled_bessel(order), -1, 1, share=1 / 4)


def digamma_root() -> mpf:
    return mp.findroot(mp.digamma, 1.46)


def solve(fit: Fit, dtype: type) -> list[float]:
    """The coefficients, from the constant one up."""
    middle, radius = (mpf(fit.low) + fit.high) / 2, (mpf(fit.high) - fit.low) / 2
    points = [middle + radius * mp.cospi(mpf(2 * i + 1) / (2 * POINTS)) for i in range(POINTS)]
    values = [fit.function(x) for x in points]
    weights = [fit.weight(x) if fit.weight else 1 / v for x, v in zip(points, values, strict=True)]
    wanted = [v * w for v, w in zip(values, weights, strict=True)]
    columns: list[list[mpf]] = []

    def best(columns: list[list[mpf]], wanted: list[mpf]) -> list[mpf]:
        gram = mp.matrix([[mp.fdot(a, b) for b in columns] for a in columns])
        return list(mp.lu_solve(gram, [mp.fdot(a, wanted) for a in columns]))

    while True:
        columns.append([w * x ** len(columns) for x, w in zip(points, weights, strict=True)])
        found = best(columns, wanted)
        error = max(abs(mp.fdot(found, row) - v) for *row, v in zip(*columns, wanted, strict=True))
        if error < fit.share * float(np.finfo(dtype).eps) / 2:
            break
    # The later coefficients make up for the rounding of the earlier ones.
    rounded: list[float] = []
    for at, column in enumerate(columns):
        rounded.append(float(dtype(float(best(columns[at:], wanted)[0]))))
        wanted = [v - rounded[-1] * c for v, c in zip(wanted, column, strict=True)]
    return rounded


def in_two(value: mpf, dtype: type, spare_bits: int) -> list[float]:
    """A head whose last bits are zeros, so that its products with small integers are exact."""
    with mp.workprec(np.finfo(dtype).nmant + 1 - spare_bits):
        head = +value
    return [float(head), float(dtype(float(value - head)))]


def show(name: str, meaning: str, rows: list[list[float]]) -> None:
    print(f"\n# {meaning}\n{name} = {{")
    for bits, row in zip((32, 64), rows, strict=True):
        words = [f"{str(np.float32(c)) if bits == 32 else c}," for c in row]
        print(f"    {bits}: (")
        for at in range(0, len(words), 3 if bits == 64 else 5):
            print("        " + " ".join(words[at : at + (3 if bits == 64 else 5)]))
        print("    ),")
    print("}")


def main() -> None:
    print('"""Written by scripts/derive_coefficients.py. The keys are the bits of a float.\n')
    print('Polynomials begin with their constant term. Other numbers are a head and a tail.\n"""')
    print("\n# fmt: off")
    dtypes = np.float32, np.float64
    for pair in zip(fits(True), fits(False), strict=True):
        show(pair[0].name, pair[0].meaning, [*map(solve, pair, dtypes)])
    constants = {
        "LN2": ("log(2); an exponent times its head is exact", mp.ln(2), 12),
        "QUARTER_PI": ("pi / 4; up to 4 times its head is exact", mp.pi / 4, 2),
        "THIRD": ("1 / 3", mpf(1) / 3, 0),
        "DIGAMMA_ROOT": ("where digamma is 0", digamma_root(), 0),
    }
    for name, (meaning, value, spare_bits) in constants.items():
        show(name, meaning, [in_two(value, dtype, spare_bits) for dtype in dtypes])
    with mp.workprec(1400):
        digits = f"{int(2 / mp.pi * 2**1280):x}"
    print("\n# the first 1,280 bits of 2 / pi\nTWO_OVER_PI = int(")
    for at in range(0, len(digits), 80):
        print(f'    "{digits[at : at + 80]}"{"," * (at + 80 >= len(digits))}')
    print("    16,\n)")


if __name__ == "__main__":
    main()

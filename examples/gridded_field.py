"""Monthly and moving statistics of a temperature field with gaps, checked with fractions."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxreduce as jr

DAYS = [31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31]
MONTH = np.repeat(np.arange(12), DAYS)
LATITUDE = np.radians(np.linspace(-85, 85, 18))
AREA = np.cos(LATITUDE).astype(np.float32)[:, None]


def observations() -> np.ndarray:
    """Kelvins, by day, latitude and longitude. A fifth of them are missing."""
    rng, shape = np.random.default_rng(0), (365, 18, 12)
    season = np.cos(np.arange(365) / 365 * 2 * np.pi)[:, None, None] * np.sin(LATITUDE)[:, None]
    field = 255 + 45 * AREA - 15 * season + 2 * rng.standard_normal(shape)
    return np.where(rng.random(shape) < 0.2, np.nan, field).astype(np.float32)


@jax.jit
def monthly(field: Array) -> dict[str, Array]:
    months, area = (jnp.broadcast_to(v, field.shape) for v in (MONTH[:, None, None], AREA))
    daily = jr.average(field, (1, 2), AREA, skip_nan=True)
    return {
        "daily": daily,
        "mean": jr.segment_mean(field, months, 12, weights=area, skip_nan=True),
        "variance": jr.segment_var(daily, MONTH, 12),
        "warmest": jr.segment_argmax(daily, MONTH, 12),
        "median": jr.segment_median(daily, MONTH, 12),
        "weekly variance": jr.move_var(field, 7, min_count=2, axis=0),
        "poles": jr.corrcoef(*(jr.nanmean(field[:, at], 1) for at in (0, -1)))[0, 1],
        "histogram": jr.histogram(daily, 5)[0],
    }


def is_nearest(found: np.float32, true: Fraction) -> bool:
    neighbours = (np.nextafter(found, np.float32(side)) for side in (-np.inf, np.inf))
    return all(
        abs(Fraction(float(found)) - true) <= abs(Fraction(float(x)) - true) for x in neighbours
    )


def fractions(values: np.ndarray) -> np.ndarray:
    return np.array([Fraction(x) for x in values.tolist()])


def main() -> None:
    field = observations()
    found = jax.device_get(monthly(field))
    print("month  mean (K)  variance of the daily means  warmest day  nearest to the truth")
    for month in range(12):
        present = ~np.isnan(field) & (month == MONTH)[:, None, None]
        values, weights = (
            fractions(np.broadcast_to(v, field.shape)[present]) for v in (field, AREA)
        )
        daily = fractions(found["daily"][month == MONTH])
        mean, variance, day = (found[name][month] for name in ("mean", "variance", "warmest"))
        week = field[max(day - 6, 0) : day + 1, 0, 0]
        pairs = [
            (mean, values @ weights / weights.sum()),
            (variance, daily.var()),
            (found["median"][month], np.median(daily)),
            (found["weekly variance"][day, 0, 0], fractions(week[~np.isnan(week)]).var()),
        ]
        right = all(is_nearest(*pair) for pair in pairs)
        print(f"{month + 1:5}  {mean:8.4f}  {variance:27.6f}  {day + 1:11}  {right}")
    print(f"The correlation of the two polar rows is {found['poles']:.3f}.")
    print(f"The days fall into five even ranges of their mean as {found['histogram']}.")


if __name__ == "__main__":
    main()

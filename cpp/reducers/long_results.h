// The last steps of a slow path that divides: the root, the rounding and the unit.
#pragma once

#include "math/long_float.h"
#include "reducers/reducer.h"

namespace jaxreduce::inline JR_TARGET {

// A magnitude for each live lane.
struct LongResults {
  LongFloat of[kLanes];
  int live_lanes;

  JR_OUTLINE F64 rounded(const Options& options, const F64& unit) const {
    F64 result(0);
    for (int at = 0; at < live_lanes; ++at) {
      LongFloat value = of[at];
      if (value.mantissa == 0) continue;
      if (options.root) value.take_root();
      value.exponent -= int(bits_of(lane(unit, at)) >> 52) - 1023;
      set_lane(result, at, value.round(options.format));
    }
    return result;
  }

  // The result, the same in its unit, and that unit. Where `special` is not 0, it is the result.
  template <class T>
  JR_INLINE Finished<T, 3> with_unit(const Options& options, const F64& special) const {
    const F64 value = select(special == 0.0, rounded(options, F64(1)), special);
    if (options.results == 1) return {{cast<T>(value)}};
    const F64 unit = unit_of_result(value, options.format);
    const F64 scaled = all_of(unit == 1.0) ? value : rounded(options, unit);
    return {{cast<T>(value), cast<T>(select(special == 0.0, scaled, special)), cast<T>(unit)}};
  }
};

// The same from a fast path. It leaves any unit but 1 to the slow one, since that is rare.
template <class T>
JR_INLINE Finished<T, 3> with_unit_of_one(Lanes<T> value, MaskOf<T> certain, MaskOf<T> is_zero,
                                          const Options& options, bool wants_unit) {
  if (!wants_unit) return {{value}, certain};
  const auto unit = cast<T>(unit_of_result(cast<double>(value), options.format));
  return {{value, value, unit}, MaskOf<T>(certain & ((unit == T(1)) | is_zero))};
}

// A mask for lanes of T, from one for doubles.
template <class T>
JR_INLINE MaskOf<T> mask_for(MaskOf<double> mask) {
  if constexpr (sizeof(T) == 8) {
    return mask;
  } else {
    return cast<float>(select(mask, F64(1), F64(0))) != 0.f;
  }
}

}  // namespace jaxreduce::inline JR_TARGET

// Loads of any dtype.
#pragma once

#include "math/half.h"

namespace jaxreduce::inline JR_TARGET {

// Loads a vector of T, in the narrowest type of lanes that holds it.
template <class T>
JR_INLINE auto load_lanes(const char* from) {
#if JR_VECTOR_BYTES >= 32
  if constexpr (std::is_same_v<T, Float16>) {
    F32 x;
    x.part[0] = JR_X86(cvtph_ps)(native::load_half<long long>(from));
    return x;
  } else
#endif
      if constexpr (sizeof(T) >= 4) {
    return Lanes<T>::load(from);
  } else if constexpr (kIsFloat<T>) {
    I32 bits;
    bits.part[0] = native::load_small<uint16_t>(from);
    return from_bits(Tag<T>{}, bits_of(bits));
  } else {
    I32 x;
    x.part[0] = native::load_small<T>(from);
    return x;
  }
}

}  // namespace jaxreduce::inline JR_TARGET

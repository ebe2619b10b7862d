// The part of a block (see IsBlock) that both back ends share.
#pragma once

#include <cstddef>

#include "reducers/reducer.h"

namespace jaxreduce::inline JR_TARGET {

// `Block` supplies size, raw, valid, visit_each, peek_each and kGuarded: whether any term can be
// invalid.
template <class Block, class T>
struct BlockReading {
  JR_INLINE Lanes<T> get(int i, Lanes<T> fill, int role = kFirst) const {
    if constexpr (Block::kGuarded) {
      return select(self().valid(i), self().raw(i, role), fill);
    } else {
      return self().raw(i, role);
    }
  }

  JR_INLINE F64 wide(int i, Lanes<T> fill, int role = kFirst) const {
    return cast<double>(get(i, fill, role));
  }

  JR_INLINE Lanes<T> any_term(Lanes<T> fill, int role = kFirst) const {
    if constexpr (Block::kGuarded) {
      self().peek_each([&](int i) JR_LAMBDA { fill = get(i, fill, role); });
      return fill;
    } else {
      return self().raw(0, role);
    }
  }

  template <class Visit>
  JR_INLINE F64 for_each(Visit visit) const {
    Lanes<IntOf<T>> count(0);
    self().visit_each([&](int i) JR_LAMBDA {
      if constexpr (Block::kGuarded) count = select(self().valid(i), count + 1, count);
      visit(i);
    });
    return Block::kGuarded ? cast<double>(cast<int32_t>(count)) : F64(self().size());
  }

 private:
  JR_INLINE const Block& self() const { return static_cast<const Block&>(*this); }
};

// Terms that lie end to end in memory, and a second operand that is the same for all of them.
template <class T>
struct ArrayBlock : BlockReading<ArrayBlock<T>, T> {
  static constexpr bool kGuarded = false;

  const char* terms;
  int count;
  Lanes<T> second;
  ptrdiff_t prefetch_bytes;

  JR_INLINE ArrayBlock(const void* terms, int count, Lanes<T> second = 0,
                       ptrdiff_t prefetch_bytes = 0)
      : terms(static_cast<const char*>(terms)),
        count(count),
        second(second),
        prefetch_bytes(prefetch_bytes) {}

  JR_INLINE int size() const { return count; }
  JR_INLINE MaskOf<T> valid(int) const { return Lanes<IntOf<T>>(0) == 0; }

  JR_INLINE Lanes<T> raw(int i, int role = kFirst) const {
#ifdef JR_VECTOR_BYTES
    return role == kFirst ? Lanes<T>::load(terms + i * sizeof second) : second;
#else
    return role == kFirst ? reinterpret_cast<const T*>(terms)[i] : second;
#endif
  }

  template <class Visit>
  JR_INLINE void peek_each(Visit visit) const {
    for (int i = 0; i < count; ++i) visit(i);
  }

  template <class Visit>
  JR_INLINE void visit_each(Visit visit) const {
#ifdef JR_VECTOR_BYTES
#pragma GCC unroll 2
#endif
    for (int i = 0; i < count; ++i) {
#ifdef JR_VECTOR_BYTES
      for (size_t line = 0; line < sizeof second; line += 64)
        __builtin_prefetch(terms + i * sizeof second + prefetch_bytes + line, 0, 2);
#endif
      visit(i);
    }
  }
};

}  // namespace jaxreduce::inline JR_TARGET

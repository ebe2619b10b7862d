// The part of a block (see IsBlock) that both back ends share.
#pragma once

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

  JR_INLINE Lanes<T> any_term() const {
    if constexpr (Block::kGuarded) {
      Lanes<T> term(0);
      self().peek_each([&](int i) JR_LAMBDA { term = get(i, term); });
      return term;
    } else {
      return self().raw(0);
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

}  // namespace jaxreduce::inline JR_TARGET

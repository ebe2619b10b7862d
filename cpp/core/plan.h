// The shape of a reduction, simplified, as both back ends see it.
#pragma once

#include <cstdint>

#include "core/integers.h"

namespace jaxreduce {

enum OperandRole { kFirst, kSecond, kMask, kRoles };

// One element offset, or stride, for each operand.
struct Offsets {
  int64_t of[kRoles];

  JR_INLINE int64_t operator[](int role) const { return of[role]; }
  JR_INLINE friend Offsets operator+(const Offsets& a, const Offsets& b) {
    return {{a[0] + b[0], a[1] + b[1], a[2] + b[2]}};
  }
  JR_INLINE friend Offsets operator*(const Offsets& a, int64_t n) {
    return {{a[0] * n, a[1] * n, a[2] * n}};
  }
};

struct Axis {
  int64_t size;
  Offsets stride;  // 0 for an operand that is broadcast along this axis
};

// Axes in row-major order. There is always at least one.
struct Axes {
  static constexpr int kCapacity = 24;

  int rank;
  int64_t count;  // the product of the sizes
  Axis axis[kCapacity];

  JR_INLINE const Axis& last() const { return axis[rank - 1]; }

  // Where the position `index`, counted over the first `leading` axes, lies. `quotient(n, i)`
  // divides n by the size of axis i.
  template <class Quotient>
  JR_INLINE Offsets locate(int64_t index, int leading, Quotient quotient) const {
    Offsets offsets{};
    JR_UNROLL_IF(false)
    for (int i = leading - 1; i > 0; --i) {
      const int64_t outer = quotient(index, i);
      offsets = offsets + axis[i].stride * (index - outer * axis[i].size);
      index = outer;
    }
    return leading > 0 ? offsets + axis[0].stride * index : offsets;
  }
  JR_INLINE Offsets locate(int64_t index, int leading) const {
    return locate(index, leading,
                  [&](int64_t n, int i) JR_LAMBDA { return divide(n, axis[i].size); });
  }
  JR_INLINE Offsets locate(int64_t index) const { return locate(index, rank); }
};

// Output `o` reduces the terms `t` at kept.locate(o) + reduced.locate(t).
struct Plan {
  Axes kept;
  Axes reduced;
  bool innermost_reduced;  // whether neighbours in memory belong to one output
};

// Builds a plan from the innermost axis outwards. It drops axes of size 1, and merges neighbours
// of one kind on which all operands agree.
class PlanBuilder {
 public:
  explicit PlanBuilder(Plan& plan);

  // Returns false when the plan has no room for the axis.
  bool add_outer(const Axis& axis, bool reduced);
  void finish();

 private:
  Plan& plan_;
};

}  // namespace jaxreduce

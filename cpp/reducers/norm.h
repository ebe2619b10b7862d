// Norms and dot products.
#pragma once

#include "reducers/bounded_sum.h"
#include "reducers/integer_sum.h"
#include "reducers/power_sum.h"

namespace jaxreduce::inline JR_TARGET {

template <class Registrar>
void register_norm(Registrar r) {
  constexpr Complex kBoth = Complex::kBothParts;
  using Squares32 = ExactSum<Square<float>>;
  using Squares64 = ExactSum<Square<double>>;
  r.template add<ExactSum<Magnitude<float>>, ExactSum<Magnitude<double>>>("l1_norm");
  using enum IntegerTerm;
  r.template add<IntegerSum<int32_t, kMagnitude>, IntegerSum<int64_t, kMagnitude>>("l1_norm");
  r.template add<IntegerSum<int32_t, kSquare>, IntegerSum<int64_t, kSquare>>("sum_squares");
  r.template add<ScaledPowerSum<Modulus>>("l1_norm", {.complex = Complex::kAsPair});
  r.template add<Squares32, Squares64>("sum_squares", {.complex = kBoth});
  r.template add<Squares32, Squares64>("l2_norm", {.complex = kBoth, .root = true});
  r.template add<NarrowPowerSum<Cubed>, ScaledPowerSum<Cubed>>("l3_norm", {.root = true});
  r.template add<ScaledPowerSum<CubedModulus>>("l3_norm",
                                               {.complex = Complex::kAsPair, .root = true});
  r.template add<ExactSum<Product<float>>, ExactSum<Product<double>>>("dot", {.complex = kBoth});
  r.template add<ExactSum<Product<float>>, ExactSum<Product<double>>>(
      {"dot", "zipped_dot", Variant::kPacked}, {.complex = Complex::kAsPair});
  r.template add<IntegerSum<int32_t, kProduct>, IntegerSum<int64_t, kProduct>>("dot");
}

}  // namespace jaxreduce::inline JR_TARGET

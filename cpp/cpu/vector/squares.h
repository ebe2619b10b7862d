// Reads a side of a matrix product in squares: a vector of lanes for each of a few terms.
#pragma once

#include "cpu/runtime/matmul.h"
#include "cpu/vector/loads.h"
#include "cpu/vector/transposer.h"

namespace jaxreduce::inline JR_TARGET {

inline constexpr int kSquareTerms = 16;

template <class Stored>
using HeldAs = std::conditional_t<sizeof(Stored) == 8, double, float>;

// Lanes that do not exist get zeros, or copies of the last one.
template <class Stored>
JR_INLINE void read_square(const cpu::Submatrix& submatrix, int first_lane, int first_term,
                           int count, Lanes<HeldAs<Stored>>* square) {
  using Held = HeldAs<Stored>;
  const cpu::Place *lanes = submatrix.lanes + first_lane, *terms = submatrix.terms + first_term;
  const int live = lesser_of(submatrix.lane_count - first_lane, kLanes);
  const auto at = [data = submatrix.data, lanes, terms](int lane, int term) JR_LAMBDA {
    return data + (lanes[lane].offset + terms[term].offset) * sizeof(Stored);
  };
  const auto prefetch = [ahead = submatrix.prefetch_bytes](const char* from) JR_LAMBDA {
    __builtin_prefetch(from + ahead, 0, 2);
    if (sizeof(Stored) == 8) __builtin_prefetch(from + ahead + 64, 0, 2);
  };

  if (lanes->run >= kLanes) {
    for (int term = 0; term < count; ++term) {
      prefetch(at(0, term));
      square[term] = load_lanes<Stored>(at(0, term));
    }
  } else if (terms->run >= kSquareTerms) {
    Held widened[kLanes][kSquareTerms];
    const char* runs[kLanes];
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) {
      runs[lane] = at(lesser_of(lane, live - 1), 0);
      prefetch(runs[lane]);
      if constexpr (sizeof(Stored) == 2) {
        for (int term = 0; term < kSquareTerms; term += kLanes)
          load_lanes<Stored>(runs[lane] + term * 2).store(&widened[lane][term]);
        runs[lane] = reinterpret_cast<const char*>(widened[lane]);
      }
    }
    for (int part = 0; part < Lanes<Held>::kParts; ++part) {
      Transposer<Held>::micro_panel(
          [&](int lane) JR_LAMBDA { return runs[part * native::kCount<Held> + lane]; },
          kSquareTerms, reinterpret_cast<char*>(&square->part[part]), sizeof *square);
    }
  } else {
    char gathered[kSquareTerms][kLanes * sizeof(Stored)] = {};
    for (int lane = 0; lane < live; ++lane) {
      for (int term = 0; term < count; ++term)
        memcpy(gathered[term] + lane * sizeof(Stored), at(lane, term), sizeof(Stored));
    }
    for (int term = 0; term < count; ++term) square[term] = load_lanes<Stored>(gathered[term]);
  }
}

// Calls visit(first lane, first term, terms, square), in the order in which the submatrix lies in
// memory. Each lane gets its terms in order.
template <class Stored, class Visit>
JR_INLINE void for_each_square(const cpu::Submatrix& submatrix, Visit visit) {
  const int band = submatrix.lanes->run >= kLanes ? submatrix.lane_count : kLanes;
  for (int first = 0; first < submatrix.lane_count; first += band) {
    for (int term = 0; term < submatrix.depth; term += kSquareTerms) {
      const int count = lesser_of(submatrix.depth - term, kSquareTerms);
      for (int lane = first; lane < first + band; lane += kLanes) {
        Lanes<HeldAs<Stored>> square[kSquareTerms];
        read_square<Stored>(submatrix, lane, term, count, square);
        visit(lane, term, count, square);
      }
    }
  }
}

}  // namespace jaxreduce::inline JR_TARGET

// Cumulative sums. A block moves along its sequences a tile at a time, and scans bounds on the
// sums. If there are too few sequences to fill the card, a first launch adds up pieces of them.
//
// The bounds leave a prefix undecided only if the terms span more than 100 bits. Then a flag lets
// the launches that follow do the call again, in fixed point.
#include "sequences/cumsum.h"

#include <bit>

#include "cuda/driver.h"
#include "cuda/flat.cuh"
#include "cuda/floats.cuh"

namespace jaxreduce::cuda {
namespace {

// A thread has so many neighbouring steps of one sequence.
constexpr int kStepBits = 4, kSteps = 1 << kStepBits, kTile = kThreads * kSteps;
constexpr int kAnyBits = -1;
constexpr int64_t kWantedBlocks = 1056;  // two waves of four on 132 multiprocessors
constexpr int64_t kEnoughBlocks = 264;   // with fewer, pieces are worth their second read
constexpr int64_t kWantedSubsequences = 1 << 16, kLeastPieceSteps = 64;

// Brent and Kung's scan, in place, of 2^lane_bits arrays. All the threads of a block call it.
template <class Add>
__device__ __forceinline__ void scan(int count, int lane_bits, Add add) {
  const auto level = [&](int span, int start) JR_LAMBDA {
    __syncthreads();
    JR_UNROLL_IF(false)
    for (int t = threadIdx.x, to; (to = (t >> lane_bits) * 2 * span + start) < count; t += kThreads)
      add(t & ((1 << lane_bits) - 1), to, to - span);
  };
  int span = 1;
  for (; 2 * span <= count; span *= 2) level(span, 2 * span - 1);
  while (span /= 2) level(span, 3 * span - 1);
  __syncthreads();
}

using Sum = PrefixSum<double>;

// A tile is [outer][groups][kSteps][inner], and each of these is a power of two.
struct Tiling {
  int inner_bits, group_bits;
  int64_t across, lines;  // the tiles that cover the inner axis; and both it and the outer one
  int64_t pieces, piece_steps;
  Sum* totals;  // [pieces][sequences]
  uint32_t* undecided;
  // A thread moves element k of kSteps from the place of its first, plus these.
  int64_t offsets[kSteps];
  int outers[kSteps], steps[kSteps];

  JR_INLINE int lane_bits() const { return kThreadBits - group_bits; }
  JR_INLINE int tile_steps() const { return kSteps << group_bits; }
  JR_INLINE int inner_of(int slot) const { return slot & ((1 << inner_bits) - 1); }
  JR_INLINE int step_of(int slot) const { return slot >> inner_bits & (tile_steps() - 1); }
  JR_INLINE int outer_of(int slot) const { return slot >> (inner_bits + kStepBits + group_bits); }
};

// A slot's place in shared memory, where the gaps keep the threads of a warp in different banks.
JR_INLINE int padded(int slot, int inner_bits) {
  return slot + (slot >> (kStepBits + inner_bits) << inner_bits);
}

Tiling tiling_for(const CumsumProblem& problem, std::span<char> scratch) {
  const Sequences& x = problem.x;
  const auto bits = [](int64_t n) { return int(std::bit_width(uint64_t(n - 1))); };
  Tiling tiling{};
  const int length_bits = bits(ceil_div(x.length, kSteps));
  tiling.inner_bits = std::min(bits(x.inner), std::max(kWarpBits, kThreadBits - length_bits));
  tiling.group_bits = std::min(length_bits, kThreadBits - tiling.inner_bits);
  tiling.across = ceil_div(x.inner, 1 << tiling.inner_bits);
  tiling.lines = tiling.across * ceil_div(x.outer, tiling.outer_of(kTile));
  const int64_t tiles = ceil_div(x.length, tiling.tile_steps());
  const int64_t wanted = tiling.lines < kEnoughBlocks ? kWantedBlocks / tiling.lines : 1;
  const int64_t most = std::min<int64_t>(wanted, scratch.size() / sizeof(Sum) / x.count());
  tiling.piece_steps = ceil_div(tiles, std::max<int64_t>(most, 1)) * tiling.tile_steps();
  tiling.pieces = ceil_div(x.length, tiling.piece_steps);
  tiling.totals = reinterpret_cast<Sum*>(scratch.data());
  for (int k = 0; k < kSteps; ++k) {
    const int outer = tiling.outers[k] = tiling.outer_of(k * kThreads);
    const int step = tiling.steps[k] = tiling.step_of(k * kThreads);
    tiling.offsets[k] = (outer * x.length + (problem.reverse ? -step : step)) * x.inner;
  }
  return tiling;
}

// The tiles of one block, between memory and shared memory, with neighbouring threads on
// neighbouring elements.
template <class T, int kInnerBits>
class TileMover {
 public:
  __device__ __forceinline__ TileMover(const CumsumProblem& problem, const Tiling& tiling,
                                       int64_t outer, int64_t column, T* tile)
      : problem_(problem), tiling_(tiling), tile_(tile + padded(threadIdx.x, inner_bits(tiling))) {
    outer += tiling.outer_of(threadIdx.x), column += tiling.inner_of(threadIdx.x);
    origin_ = outer * problem.x.length * problem.x.inner + column;
    outers_ = column < problem.x.inner ? lesser_of(problem.x.outer - outer, int64_t{kTile}) : 0;
  }

  // If it is known when compiling, the places in shared memory are too.
  __device__ __forceinline__ static int inner_bits(const Tiling& tiling) {
    return kInnerBits == kAnyBits ? tiling.inner_bits : kInnerBits;
  }

  __device__ __forceinline__ void load(int64_t first) const {
    T terms[kSteps] = {};
    visit_terms<T>(problem_.x.dtype, [&]<class Stored>(Tag<Stored>) JR_LAMBDA {
      Stored stored[kSteps] = {};
      for_each(reinterpret_cast<const Stored*>(problem_.x.data), first,
               [&](int k, const Stored* from) JR_LAMBDA { stored[k] = *from; });
      JR_UNROLL
      for (int k = 0; k < kSteps; ++k) terms[k] = widen(stored[k]);
    });
    JR_UNROLL
    for (int k = 0; k < kSteps; ++k)
      shared(k) = problem_.skip_nan && is_nan(terms[k]) ? 0 : terms[k];
  }

  __device__ __forceinline__ void store(int64_t first) const {
    visit_float<T>(problem_.result.dtype, [&]<class Stored>(Tag<Stored>) JR_LAMBDA {
      for_each(reinterpret_cast<Stored*>(problem_.result.data), first,
               [&](int k, Stored* to) JR_LAMBDA { *to = narrow<Stored>(shared(k)); });
    });
  }

 private:
  __device__ __forceinline__ T& shared(int k) const {
    return tile_[padded(k * kThreads, inner_bits(tiling_))];
  }

  template <class Stored, class Visit>
  __device__ __forceinline__ void for_each(Stored* data, int64_t first, Visit visit) const {
    const Sequences& x = problem_.x;
    const int64_t step = first + tiling_.step_of(threadIdx.x);
    const int steps = lesser_of(x.length - step, int64_t{kTile});
    data += origin_ + (problem_.reverse ? x.length - 1 - step : step) * x.inner;
    JR_UNROLL
    for (int k = 0; k < kSteps; ++k) {
      if (tiling_.outers[k] < outers_ && tiling_.steps[k] < steps)
        visit(k, data + tiling_.offsets[k]);
    }
  }

  const CumsumProblem& problem_;
  const Tiling& tiling_;
  T* tile_;
  int64_t origin_;
  int outers_;  // that exist, from its first on
};

// A thread's steps, in shared memory. For floats, two directed sums nearly always decide.
template <class T>
struct Steps {
  T* terms;
  int stride;

  __device__ __forceinline__ Sum total() const {
    if constexpr (sizeof(T) == 4) {
      NarrowBounds bounds{};
      JR_UNROLL
      for (int k = 0; k < kSteps; ++k) bounds.add(terms[k * stride]);
      if (bounds.upper + bounds.negated == 0) return {bounds.upper, 0, 0, 0};
    }
    Sum sum{};
    JR_UNROLL_IF(sizeof(T) == 8)
    for (int k = 0; k < kSteps; ++k) sum.add(terms[k * stride]);
    return sum;
  }

  // Replaces the terms by their prefix sums, and returns whether all are decided.
  __device__ __forceinline__ bool prefixes(Sum sum, FloatFormat format) const {
    if constexpr (sizeof(T) == 4) {
      if (format.precision == 24 ? quickly(sum, format_of(DType::kF32)) : quickly(sum, format))
        return true;
    }
    bool decided = true;
    JR_UNROLL_IF(false)
    for (int k = 0; k < kSteps; ++k) {
      sum.add(terms[k * stride]);
      const auto [value, certain] = sum.round(format);
      terms[k * stride] = canonical_nan(T(value));
      decided &= certain;
    }
    return decided;
  }

 private:
  __device__ __forceinline__ bool quickly(const Sum& start, FloatFormat format) const {
    NarrowBounds bounds{start.error * 2, start.error * 2};
    bounds.add(start.tail), bounds.add(start.head);
    float sums[kSteps];
    bool decided = start.special == 0;
    JR_UNROLL
    for (int k = 0; k < kSteps; ++k) {
      bounds.add(terms[k * stride]);
      const Interval ends = bounds.enclosure();
      const auto round = [&](double x) JR_LAMBDA {
        return float(format.precision == 24 ? x : round_to(format, x));
      };
      sums[k] = round(ends.high);
      decided &= bits_of(round(ends.low)) == bits_of(sums[k]);
    }
    if (!decided || !is_finite(bounds.upper)) return false;
    JR_UNROLL
    for (int k = 0; k < kSteps; ++k) terms[k * stride] = sums[k];
    return true;
  }
};

template <class T>
__device__ __attribute__((noinline)) Sum given_start(const CumsumProblem& problem,
                                                     int64_t sequence) {
  const RecordLayout layout{Holds::kSums, sizeof(T) == 8};
  const Record<const uint32_t> record{problem.starts + sequence * layout.words(), layout};
  Cumsum<T> cumsum;
  cumsum.start_from(
      [&](auto& exact) { record.to_state({reinterpret_cast<char*>(&exact)}, layout); }, 1);
  const auto [head, tail, error, special] = cumsum.running();
  return {head, tail, error, special};
}

template <class T, int kInnerBits, bool kTotals>
__global__ void __launch_bounds__(kThreads, 3)
    scan_tiles(const __grid_constant__ CumsumProblem problem,
               const __grid_constant__ Tiling tiling) {
  __shared__ T tile[kTile + kThreads];
  __shared__ Sum sums[kThreads];  // [groups][lanes]
  const Sequences& x = problem.x;
  const int column = tiling.inner_of(threadIdx.x), groups = 1 << tiling.group_bits;
  const int slot = (threadIdx.x - column) * kSteps + column;
  const int group = tiling.step_of(slot) / kSteps, lane_bits = tiling.lane_bits();
  const int lane = tiling.outer_of(slot) << tiling.inner_bits | column;
  using Mover = TileMover<T, kInnerBits>;
  const int inner_bits = Mover::inner_bits(tiling);
  const Steps<T> own{tile + padded(slot, inner_bits), 1 << inner_bits};
  const auto sum_of = [&](int g) JR_LAMBDA -> Sum& { return sums[g << lane_bits | lane]; };
  const auto scan_groups = [&](const Sum& sum) JR_LAMBDA {
    sum_of(group) = sum;
    scan(groups, lane_bits, [&](int at, int to, int from) JR_LAMBDA {
      sums[to << lane_bits | at].merge(sums[from << lane_bits | at]);
    });
  };

  for (int64_t line = blockIdx.x; line < tiling.lines; line += gridDim.x) {
    const int64_t band = divide(line, tiling.across), first_outer = band * tiling.outer_of(kTile);
    const int64_t first_column = (line - band * tiling.across) << tiling.inner_bits;
    const Mover mover(problem, tiling, first_outer, first_column, tile);
    const int64_t outer = first_outer + tiling.outer_of(slot);
    const int64_t sequence = outer * x.inner + first_column + column;
    const bool exists = outer < x.outer && first_column + column < x.inner;

    Sum carry{};
    if (!kTotals && exists && problem.starts && group == 0)
      carry = given_start<T>(problem, sequence);
    if (!kTotals && blockIdx.y > 0) {
      for (int64_t piece = group; exists && piece < blockIdx.y; piece += groups)
        carry.merge(tiling.totals[piece * x.count() + sequence]);
      scan_groups(carry);
      carry = sum_of(groups - 1);
    }
    const int64_t begin = blockIdx.y * tiling.piece_steps;
    const int64_t end = lesser_of(begin + tiling.piece_steps, x.length);
    for (int64_t first = begin; first < end; first += tiling.tile_steps()) {
      __syncthreads();
      mover.load(first);
      __syncthreads();
      Sum total = own.total();
      if constexpr (kTotals) {
        carry.merge(total);
      } else {
        if (group == 0) total.merge(carry);
        scan_groups(total);
        if (!own.prefixes(group == 0 ? carry : sum_of(group - 1), problem.format))
          atomicMax(tiling.undecided, 1u);
        carry = sum_of(groups - 1);
        __syncthreads();
        mover.store(first);
      }
    }
    if constexpr (kTotals) {
      scan_groups(carry);
      if (exists && group == groups - 1)
        tiling.totals[blockIdx.y * x.count() + sequence] = sum_of(group);
    }
  }
}

template <class T, int kInnerBits>
void run_tiles(const CumsumProblem& problem, const Tiling& tiling, cudaStream_t stream) {
  const unsigned lines = std::min<int64_t>(tiling.lines, 1 << 20), pieces = tiling.pieces;
  if (pieces > 1)
    launch_grid<scan_tiles<T, kInnerBits, true>>({{lines, pieces - 1}}, stream, problem, tiling);
  launch_grid<scan_tiles<T, kInnerBits, false>>({{lines, pieces}}, stream, problem, tiling);
}

// The slow path. A thread has a piece of a sequence, and `wanted` is null or the flag.

template <class T>
struct SubsequenceSource {
  const CumsumProblem& problem;
  Subsequence subsequence;

  JR_INLINE void load(int64_t first, int steps, T* terms) const {
    for (int i = 0; i < steps; ++i) {
      const T term = read_float(problem.x.data, problem.x.dtype, subsequence.at(first + i));
      terms[i] = problem.skip_nan && is_nan(term) ? 0 : term;
    }
  }
};

// Each record gets the total of the piece before its own, and the first one the given start.
template <class T>
__global__ void total_pieces(const __grid_constant__ CumsumProblem problem,
                             const CumsumPieces pieces, const uint32_t* wanted) {
  for_each_index(*wanted ? pieces.subsequences() : 0, [&](int64_t i) {
    const int64_t line = divide(i, pieces.inner), words = pieces.layout.words();
    if (modulo(line, pieces.count) == 0) {
      const int64_t sequence = i - (line - divide(line, pieces.count)) * pieces.inner;
      for (int k = 0; k < words; ++k)
        pieces.records[i * words + k] = problem.starts ? problem.starts[sequence * words + k] : 0;
      return;
    }
    const SubsequenceSource<T> source{problem, pieces.subsequence(i - pieces.inner)};
    Cumsum<T> cumsum;
    cumsum.start_from_zero();
    set_total(pieces, i,
              {reinterpret_cast<const char*>(&cumsum.catch_up(source, source.subsequence.length))});
  });
}

__global__ void scan_pieces(const CumsumPieces pieces, const uint32_t* wanted) {
  const int64_t sequences = *wanted ? pieces.outer * pieces.inner : 0;
  for (int64_t i = blockIdx.x; i < sequences; i += gridDim.x) {
    const int64_t first = i + divide(i, pieces.inner) * (pieces.count - 1) * pieces.inner;
    const auto words = [&](int piece) {
      return pieces.records + (first + piece * pieces.inner) * pieces.layout.words();
    };
    scan(pieces.count, 0, [&](int, int to, int from) {
      Record<uint32_t>{words(to), pieces.layout}.add_record(words(from));
    });
  }
}

template <class T>
__global__ void redo_pieces(const __grid_constant__ CumsumProblem problem,
                            const CumsumPieces pieces, const uint32_t* wanted) {
  constexpr int kAtOnce = Cumsum<T>::kMaxSteps;
  for_each_index(!wanted || *wanted ? pieces.subsequences() : 0, [&](int64_t i) {
    const SubsequenceSource<T> source{problem, pieces.subsequence(i)};
    Cumsum<T> cumsum;
    cumsum.start_from_zero();
    if (pieces.starts) {
      cumsum.start_from(
          [&](auto& exact) { get_start(pieces, i, {reinterpret_cast<char*>(&exact)}); }, 1);
    }
    for (int64_t first = 0; first < source.subsequence.length; first += kAtOnce) {
      const int steps = lesser_of(source.subsequence.length - first, int64_t{kAtOnce});
      T sums[kAtOnce];
      cumsum.advance(source, first, steps, problem.format, 1, sums);
      for (int k = 0; k < steps; ++k)
        write_float(problem.result.data, problem.result.dtype, source.subsequence.at(first + k),
                    sums[k]);
    }
  });
}

template <class T>
void run_as(const CumsumProblem& problem, std::span<char> scratch, cudaStream_t stream) {
  uint32_t* const undecided = scratch.size() >= 256 ? take_zeros(scratch, 1, stream) : nullptr;
  if (undecided) {
    Tiling tiling = tiling_for(problem, scratch);
    tiling.undecided = undecided;
    if (sizeof(T) == 4 && tiling.inner_bits == 0) {
      run_tiles<float, 0>(problem, tiling, stream);
    } else if (sizeof(T) == 4 && tiling.inner_bits == kWarpBits) {
      run_tiles<float, kWarpBits>(problem, tiling, stream);
    } else {
      run_tiles<T, kAnyBits>(problem, tiling, stream);
    }
  }
  const int64_t record_bytes = 4 * RecordLayout{Holds::kSums, problem.x.wide()}.words();
  const int64_t room = undecided ? scratch.size() / record_bytes : 0;
  CumsumPieces pieces(problem, std::min(kWantedSubsequences, room), kLeastPieceSteps);
  if (pieces.count > 1) {
    pieces.keep_in(reinterpret_cast<uint32_t*>(scratch.data()));
    launch<total_pieces<T>>(pieces.subsequences(), stream, problem, pieces, undecided);
    launch<scan_pieces>((problem.x.count() - 1) * kThreads, stream, pieces, undecided);
  }
  launch<redo_pieces<T>>(pieces.subsequences(), stream, problem, pieces, undecided);
}

}  // namespace

template <>
void run(const CumsumProblem& problem, std::span<char> scratch, cudaStream_t stream) {
  if (problem.x.size > 0)
    (problem.x.wide() ? run_as<double> : run_as<float>)(problem, scratch, stream);
}

}  // namespace jaxreduce::cuda

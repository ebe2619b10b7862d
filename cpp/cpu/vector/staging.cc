// Conversion and transposition of cache-sized tiles. Compiled for each instruction set.
#include "cpu/runtime/kernel.h"
#include "cpu/vector/id_loops.h"
#include "cpu/vector/loads.h"
#include "cpu/vector/pieces.h"
#include "cpu/vector/transposer.h"
#include "math/half.h"

namespace jaxreduce::inline JR_TARGET {
namespace {

using cpu::Runs;

template <class To, class From, bool kTruth>
JR_INLINE auto convert_lanes(const char* from) {
  const auto x = load_lanes<From>(from);
  if constexpr (kTruth) {
    using Element = ElementOf<decltype(x)>;
    return cast<To>(select(x != Element(0), Lanes<IntOf<Element>>(1), 0));
  } else {
    return cast<To>(x);
  }
}

template <class To, class From, bool kTruth = false>
void convert_runs(const Runs runs, char* to) {
  constexpr int kBytes = kLanes * sizeof(From);
  const auto convert_one = [&to](const char* from) JR_LAMBDA {
    const auto x = convert_lanes<To, From, kTruth>(from);
    x.store(to);
    to += sizeof x;
  };
  for (int run = 0; run < runs.runs; ++run) {
    const char* from = runs.data + run * runs.pitch;
    for (int i = 0; i < runs.length / kLanes; ++i, from += kBytes) {
      for (int line = 0; line < kBytes; line += 64) {
        __builtin_prefetch(from + runs.prefetch_bytes + line, 0, 2);
      }
      convert_one(from);
    }
    if (const int tail = runs.length % kLanes) {
      alignas(JR_VECTOR_BYTES) char padded[2 * JR_VECTOR_BYTES];
      native::load_partial(padded, from, tail * sizeof(From));
      convert_one(padded);
    }
  }
}

void convert(const Runs& runs, DType from_type, char* to, DType to_type, bool truth) {
  visit_dtype(from_type, [&]<class From>(Tag<From>) {
    if (truth && to_type == DType::kI32) return convert_runs<int32_t, From, true>(runs, to);
    if (truth) return convert_runs<int64_t, From, true>(runs, to);
    if (to_type == DType::kF32) return convert_runs<float, From>(runs, to);
    if (to_type == DType::kF64) return convert_runs<double, From>(runs, to);
    if constexpr (!kIsFloat<From>) {
      if (to_type == DType::kI32) return convert_runs<int32_t, From>(runs, to);
      return convert_runs<int64_t, From>(runs, to);
    }
  });
}

template <class T>
void transpose_runs(const Runs runs, char* to, ptrdiff_t to_pitch) {
  constexpr int kCount = native::kCount<T>;
  int first = 0;
  for (; !runs.starts && first + kCount <= runs.runs; first += kCount, to += JR_VECTOR_BYTES) {
    const char* from = runs.data + first * runs.pitch;
    if (runs.prefetch_bytes) {  // every other line: the fold asks for the rest
      for (int line = intptr_t(from) & 64; line < runs.length * JR_VECTOR_BYTES; line += 128) {
        __builtin_prefetch(from + runs.prefetch_bytes + line, 0, 2);
      }
    }
    Transposer<T>::micro_panel([&](int r) JR_LAMBDA { return from + r * runs.pitch; }, runs.length,
                               to, to_pitch);
  }
  for (; first < round_up(runs.runs, kLanes); first += kCount, to += JR_VECTOR_BYTES) {
    const char* run_at[kCount];
    for (int r = 0; r < kCount; ++r) {
      const int run = lesser_of(first + r, runs.runs - 1);
      run_at[r] = runs.data + (runs.starts ? runs.starts[run] : run) * runs.pitch;
    }
    Transposer<T>::micro_panel([&](int r) JR_LAMBDA { return run_at[r]; }, runs.length, to,
                               to_pitch);
  }
}

void transpose(const Runs& runs, int element_bytes, char* to, ptrdiff_t to_pitch) {
  (element_bytes == 4 ? transpose_runs<float> : transpose_runs<double>)(runs, to, to_pitch);
}

template <class To, class From>
void store_as(const char* from, char* to, int count) {
  if constexpr (sizeof(To) == sizeof(From)) {
    memcpy(to, from, count * sizeof(To));
  } else {
    using Bits = std::conditional_t<kIsFloat<To> && sizeof(To) == 2, uint16_t, To>;
    for (int i = 0; i < count; i += kLanes) {
      const auto narrowed = [&](auto x) JR_LAMBDA {
#if JR_VECTOR_BYTES == 64
        if constexpr (sizeof(Bits) == 1)
          return native::Register<Bits, 16>(_mm512_cvtepi32_epi8(__m512i(x.part[0])));
        else
#endif
          return __builtin_convertvector(x.part[0], native::Register<Bits, kLanes * sizeof(Bits)>);
      };
      const auto x = cast<std::conditional_t<kIsFloat<To>, float, int32_t>>(
          Lanes<From>::load(from + i * sizeof(From)));
      native::Register<Bits, kLanes * sizeof(Bits)> packed;
      if constexpr (std::is_same_v<Bits, To>) {
        packed = narrowed(x);
      } else {
        packed = narrowed(to_bits(Tag<To>{}, x));
      }
      if (i + kLanes <= count) {
        memcpy(to + i * sizeof(To), &packed, sizeof packed);
      } else {
        memcpy(to + i * sizeof(To), &packed, (count - i) * sizeof(To));
      }
    }
  }
}

void store(const char* from, DType from_type, char* to, DType to_type, int count) {
  visit_dtype(to_type, [&]<class To>(Tag<To>) {
    using Narrow = std::conditional_t<kIsFloat<To>, float, int32_t>;
    using Wide = std::conditional_t<kIsFloat<To>, double, int64_t>;
    if constexpr (sizeof(To) <= 4) {
      if (size_of(from_type) == 4) return store_as<To, Narrow>(from, to, count);
    }
    store_as<To, Wide>(from, to, count);
  });
}

}  // namespace

extern const cpu::Staging kStaging = {kLanes,        convert,   transpose, store,
                                      copy_pieces<>, make_keys, ids_ascend};

}  // namespace jaxreduce::inline JR_TARGET

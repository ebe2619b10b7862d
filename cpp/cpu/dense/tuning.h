// How the dense walk reads memory. Figures are speeds of a float32 sum of 256 MiB on two cores, as
// multiples of jax.numpy's. The benchmark's suite `walks` measures them.
#pragma once

#include <atomic>
#include <cstdint>

namespace jaxreduce::cpu {

// How many distant places are read in turn. One stream may leave a core's share of memory unused.
//
//                                              1 stream   4 streams   8 streams
//   narrow columns, Zen 4                          1.60        1.79        1.79
//   the whole array, Zen 4                         1.08        1.05        1.04
//   rows of 4096, Zen 4                            1.03        1.01        0.99
//   the whole array, Zen 3                         0.84                    0.86
//   rows of 4096, Zen 3                            0.88                    0.85
//   the whole array, Ice Lake, a bare loop         0.97                    1.28  (of 1 GiB)
inline constexpr int kStreams = 8;
#ifdef __x86_64__
inline std::atomic<bool> streams_rows = __builtin_cpu_is("intel");
inline const bool prefetches_near = __builtin_cpu_is("znver3");
#else
inline std::atomic<bool> streams_rows = false;
inline const bool prefetches_near = false;
#endif

// Distant runs that are read side by side prefetch the next patch, or else so far along themselves.
//
//                                       the next patch   1024 bytes   256 bytes
//   4096 columns, Zen 3                      0.78           0.76         0.87
//   the same in bfloat16, Zen 3              0.43           0.50         0.61
//   a middle axis, Zen 3                     1.10           1.28         1.50
inline constexpr int kNearBytes = 256;

// The bare loop on Ice Lake gave 1.00 with streams 4 KiB apart, 1.19 at 16 KiB and 1.28 at 256 KiB.
inline constexpr int64_t kLeastStreamBytes = 32 << 10, kStreamBytes = 128 << 10;

// What a stream gives at a time, along rows and across them. On Zen 4, half or twice as much is the
// same within the noise.
inline constexpr int kTurnBytes = 512, kStepBytes = 2048;

// Less than this probably lies in a cache, where streams only add work.
inline constexpr int64_t kUncachedBytes = 4 << 20;

}  // namespace jaxreduce::cpu

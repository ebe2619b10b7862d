// Whether this x86-64 processor runs an instruction set. CMake asks too, for a source install.
#pragma once

// Every processor with these has F16C and BMI2 as well.
#define JR_RUNS_AVX2 (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
#define JR_RUNS_AVX512                                                                         \
  (JR_RUNS_AVX2 && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") && \
   __builtin_cpu_supports("avx512dq"))

// Function qualifiers for code that both the host compiler and nvcc read.
#pragma once

#ifdef __CUDACC__
#define JR_SHARED __host__ __device__
#else
#define JR_SHARED
#endif

#ifdef __CUDA_ARCH__
#define JR_PRAGMA(text) _Pragma(#text)
#define JR_UNROLL JR_PRAGMA(unroll)
// nvcc unrolls any loop of known length, and takes minutes over the long ones of the slow path.
#define JR_UNROLL_IF(condition) JR_PRAGMA(unroll((condition) ? 32 : 1))
#else
#define JR_UNROLL
#define JR_UNROLL_IF(condition)
#endif

// Instrumenting the kernels after they are inlined takes far too long.
#ifdef JR_SANITIZED
#define JR_LAMBDA
#else
#define JR_LAMBDA __attribute__((always_inline))
#endif
#define JR_INLINE JR_SHARED inline JR_LAMBDA
#define JR_OUTLINE JR_SHARED inline __attribute__((noinline))

// Code that is compiled once per instruction set lives in this namespace. Otherwise the linker
// could hand the AVX-512 copy of an inline function to a machine without AVX-512.
#ifndef JR_TARGET
#define JR_TARGET scalar
#endif

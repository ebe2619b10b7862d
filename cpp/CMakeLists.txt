file(GLOB core_sources CONFIGURE_DEPENDS core/*.cc ffi/*.cc)
add_library(core STATIC ${core_sources})
target_include_directories(core SYSTEM PUBLIC "${JAXLIB_DIR}/include")
target_link_libraries(core PUBLIC settings)

file(GLOB driver_sources CONFIGURE_DEPENDS cpu/runtime/*.cc cpu/dense/*.cc cpu/segments/*.cc cpu/matmul/*.cc
     cpu/sequences/*.cc)
add_library(cpu STATIC ${driver_sources})
target_link_libraries(cpu PUBLIC core)

# GCC must split large states into registers, and interleave the long chains of unrolled loops.
set(keep_in_registers --param=sra-max-scalarization-size-Ospeed=2048 -fschedule-insns -fsched-pressure)

# Parsing these takes a quarter of the time of a unit of vector code.
set(slow_headers <algorithm> <math.h> <string_view>)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT JAXREDUCE_BASELINE_ONLY)
  set(has_avx ON)
  list(APPEND slow_headers <immintrin.h>)
endif()

# Compiles units of vector code in a namespace of their own, with the flags that follow.
# With `vector_bytes` of 0, a lane is a single number.
function(add_vector_code name vector_bytes units)
  foreach(unit ${units})
    set(target ${name}_${unit})
    if(unit IN_LIST FAMILIES)
      add_family(${target} cpu/vector/kernels.cc ${unit})
    else()
      add_library(${target} OBJECT cpu/vector/${unit}.cc)
    endif()
    target_compile_definitions(${target} PRIVATE JR_TARGET=${name} $<$<BOOL:${vector_bytes}>:JR_VECTOR_BYTES=${vector_bytes}>)
    target_compile_options(${target} PRIVATE ${ARGN} "$<$<CXX_COMPILER_ID:GNU>:${keep_in_registers}>")
    target_link_libraries(${target} PRIVATE settings)
    target_sources(cpu PRIVATE $<TARGET_OBJECTS:${target}>)
    if(first)
      target_precompile_headers(${target} REUSE_FROM ${first})
    elseif(units MATCHES ";")
      target_precompile_headers(${target} PRIVATE ${slow_headers})
      set(first ${target})
    endif()
  endforeach()
endfunction()

set(all_units staging scatter products row_softmax scan ranks ${FAMILIES})
add_vector_code(baseline 16 "${all_units}")
add_vector_code(baseline_single 0 scatter)
if(has_avx)
  target_compile_definitions(cpu PRIVATE JR_HAS_AVX)
  # GCC clears small structs with `rep stos`, which takes longer than a small reduction.
  target_compile_options(settings INTERFACE "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-mstringop-strategy=libcall>")
  set(avx2 -mavx2 -mfma -mf16c -mbmi2)
  add_vector_code(avx2 32 "${all_units}" ${avx2})
  add_vector_code(avx2_half 16 scatter ${avx2})
  add_vector_code(avx2_single 0 scatter ${avx2})
  add_vector_code(avx512 64 "${all_units}" ${avx2} -mavx512f -mavx512vl -mavx512bw -mavx512dq
                  # GCC 12 warns about the deliberately undefined values in its own intrinsics.
                  "$<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized$<SEMICOLON>-Wno-maybe-uninitialized>")
endif()

add_executable(stress EXCLUDE_FROM_ALL ../tests/backends/native/stress.cc ../tests/backends/native/sequences.cc)
target_link_libraries(stress PRIVATE cpu)

# It keeps its symbols, for profilers and for a test of which function has which instructions.
nanobind_add_module(_cpu STABLE_ABI NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS cpu/module.cc)
target_compile_definitions(_cpu PRIVATE JR_JAXLIB_VERSION="${JAXLIB_VERSION}")
target_link_libraries(_cpu PRIVATE cpu)
install(TARGETS _cpu LIBRARY DESTINATION jaxreduce)

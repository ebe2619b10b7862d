add_library(core STATIC core/plan.cc core/registry.cc ffi/call.cc)
target_include_directories(core SYSTEM PUBLIC "${JAXLIB_DIR}/include")
target_link_libraries(core PUBLIC settings)

file(GLOB driver_sources CONFIGURE_DEPENDS cpu/runtime/*.cc cpu/dense/*.cc cpu/segments/*.cc)
add_library(cpu STATIC ${driver_sources})
target_link_libraries(cpu PUBLIC core)

# GCC must split large states into registers, and interleave the long chains of unrolled loops.
set(keep_in_registers --param=sra-max-scalarization-size-Ospeed=2048 -fschedule-insns -fsched-pressure)

# Compiles the vector code once more, in a namespace of its own, with the flags that follow.
function(add_instruction_set name vector_bytes)
  foreach(unit staging ${FAMILIES})
    set(target ${name}_${unit})
    if(unit STREQUAL staging)
      add_library(${target} OBJECT cpu/vector/staging.cc)
    else()
      add_family(${target} cpu/vector/kernels.cc ${unit})
    endif()
    target_compile_definitions(${target} PRIVATE JR_TARGET=${name} JR_VECTOR_BYTES=${vector_bytes})
    target_compile_options(${target} PRIVATE ${ARGN} "$<$<CXX_COMPILER_ID:GNU>:${keep_in_registers}>")
    target_link_libraries(${target} PRIVATE settings)
    target_sources(cpu PRIVATE $<TARGET_OBJECTS:${target}>)
  endforeach()
endfunction()

add_instruction_set(baseline 16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT JAXREDUCE_BASELINE_ONLY)
  target_compile_definitions(cpu PRIVATE JR_HAS_AVX)
  # GCC clears small structs with `rep stos`, which takes longer than a small reduction.
  target_compile_options(settings INTERFACE "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-mstringop-strategy=libcall>")
  set(avx2 -mavx2 -mfma -mf16c -mbmi2)
  add_instruction_set(avx2 32 ${avx2})
  add_instruction_set(avx512 64 ${avx2} -mavx512f -mavx512vl -mavx512bw -mavx512dq)
endif()

add_executable(stress EXCLUDE_FROM_ALL ../tests/backends/native/stress.cc)
target_link_libraries(stress PRIVATE cpu)

# It keeps its symbols, for profilers and for a test of which function has which instructions.
nanobind_add_module(_cpu STABLE_ABI NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS cpu/module.cc)
target_compile_definitions(_cpu PRIVATE JR_JAXLIB_VERSION="${JAXLIB_VERSION}")
target_link_libraries(_cpu PRIVATE cpu)
install(TARGETS _cpu LIBRARY DESTINATION jaxreduce)

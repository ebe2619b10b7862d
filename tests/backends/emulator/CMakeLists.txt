# The CUDA back end, compiled for the host against this folder's stand-in for the CUDA runtime.
add_library(emulated INTERFACE)
target_include_directories(emulated BEFORE INTERFACE .)
target_compile_definitions(emulated INTERFACE JR_EMULATED_CUDA JR_TARGET=emulated)
target_compile_options(emulated INTERFACE -O1 -U_FORTIFY_SOURCE -include cuda_runtime_api.h)
target_link_libraries(emulated INTERFACE settings)

nanobind_add_module(emulated_cuda STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS emulator.cc ${CUDA_DEVICE_SOURCES}
                    ${CUDA_HOST_SOURCES})
set_target_properties(emulated_cuda PROPERTIES OUTPUT_NAME _cuda)
target_compile_definitions(emulated_cuda PRIVATE JR_JAXLIB_VERSION="${JAXLIB_VERSION}")
target_link_libraries(emulated_cuda PRIVATE core emulated)
install(TARGETS emulated_cuda LIBRARY DESTINATION jaxreduce_emulator)

set_source_files_properties(${CUDA_DEVICE_SOURCES} ../../../cuda/kernels.cu PROPERTIES LANGUAGE CXX)
foreach(family ${FAMILIES})
  add_family(emulated_${family} ../../../cuda/kernels.cu ${family})
  target_link_libraries(emulated_${family} PRIVATE emulated)
  target_sources(emulated_cuda PRIVATE $<TARGET_OBJECTS:emulated_${family}>)
endforeach()

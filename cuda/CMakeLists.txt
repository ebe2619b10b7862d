find_package(CUDAToolkit ${LEAST_CUDA_VERSION} REQUIRED)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)

nanobind_add_module(_cuda STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${CUDA_HOST_SOURCES})
list(JOIN CMAKE_CUDA_ARCHITECTURES " " built_for)
string(REPLACE "-real" "" built_for "${built_for}")
target_compile_definitions(_cuda PRIVATE JR_JAXLIB_VERSION="${JAXLIB_VERSION}" JR_ARCHITECTURES="${built_for}")
target_link_libraries(_cuda PRIVATE core CUDA::cudart_static)
if(SKBUILD_PROJECT_NAME MATCHES "cuda([0-9]+).plugin")
  if(NOT CMAKE_MATCH_1 EQUAL CUDAToolkit_VERSION_MAJOR)
    message(FATAL_ERROR "The plugin is for CUDA ${CMAKE_MATCH_1}, but nvcc is ${CUDAToolkit_VERSION}.")
  endif()
  install(TARGETS _cuda LIBRARY DESTINATION ${SKBUILD_PROJECT_NAME} COMPONENT plugin)
else()
  install(TARGETS _cuda LIBRARY DESTINATION jaxreduce)
endif()

# Error-free transformations break if multiplications and additions are fused unasked.
add_library(device_settings INTERFACE)
target_link_libraries(device_settings INTERFACE settings)
target_compile_options(device_settings INTERFACE --fmad=false --expt-relaxed-constexpr -Xcompiler=-Wall,-Wextra
                       $<$<BOOL:${JAXREDUCE_WERROR}>:-Werror=all-warnings -Xcompiler=-Werror>)

add_library(cuda_others OBJECT ${CUDA_DEVICE_SOURCES})
target_link_libraries(cuda_others PRIVATE device_settings)
target_sources(_cuda PRIVATE $<TARGET_OBJECTS:cuda_others>)

foreach(family ${FAMILIES})
  add_family(cuda_${family} kernels.cu ${family})
  target_link_libraries(cuda_${family} PRIVATE device_settings)
  target_sources(_cuda PRIVATE $<TARGET_OBJECTS:cuda_${family}>)
endforeach()

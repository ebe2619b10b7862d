cmake_minimum_required(VERSION 3.26)
project(jaxreduce LANGUAGES CXX)

option(JAXREDUCE_WERROR "Treat warnings as errors" OFF)
set(JAXREDUCE_SANITIZE "" CACHE STRING "Sanitizers to build with, as for -fsanitize=")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})

function(ask_python variable expression)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import jaxlib.version, nanobind; print(${expression})"
    OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${answer}" PARENT_SCOPE)
endfunction()
ask_python(JAXLIB_DIR "jaxlib.__path__[0]")
ask_python(JAXLIB_VERSION "jaxlib.version.__version__")
ask_python(nanobind_ROOT "nanobind.cmake_dir()")
find_package(nanobind CONFIG REQUIRED)

file(STRINGS cpp/core/registry.h family_line REGEX "define JR_FOR_EACH_FAMILY")
string(REGEX MATCHALL "X\\([a-z_]+\\)" FAMILIES "${family_line}")
list(TRANSFORM FAMILIES REPLACE "X\\((.*)\\)" "\\1")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS cpp/core/registry.h)

# Error-free transformations break if the compiler fuses operations or assumes a rounding mode.
set(HOST_FLAGS -ffp-contract=off -frounding-math -fno-math-errno -Wall -Wextra -Wno-psabi
    $<$<BOOL:${JAXREDUCE_WERROR}>:-Werror>)
add_library(settings INTERFACE)
target_include_directories(settings INTERFACE cpp)
target_compile_options(settings INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${HOST_FLAGS}>")
if(JAXREDUCE_SANITIZE)
  target_compile_options(settings INTERFACE -fsanitize=${JAXREDUCE_SANITIZE} -fno-sanitize-recover=all -O1 -g1)
  target_link_options(settings INTERFACE -fsanitize=${JAXREDUCE_SANITIZE})
endif()

add_subdirectory(cpp)

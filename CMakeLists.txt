cmake_minimum_required(VERSION 3.18)
project(pylla LANGUAGES CXX)

option(PYLLA_WERROR "Turn on the compiler's warnings and make them errors" OFF)
set(PYLLA_EMULATE "" CACHE STRING "For tests: build only the tiles of `neon` or `avx512`, in portable code")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP REQUIRED)

include_directories(csrc)
if(PYLLA_WERROR)
  add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Werror)
endif()

# NO_EXTRAS turns off link-time optimisation, which could move code between instruction sets.
pybind11_add_module(_native NO_EXTRAS csrc/module.cpp csrc/runtime.cpp)
target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)
install(TARGETS _native DESTINATION pylla)

# Compiles csrc/kernels.cpp into the namespace pylla::<name>; further arguments are its flags.
function(add_instruction_set name vector_bytes registers)
  add_library(${name} OBJECT csrc/kernels.cpp)
  target_compile_definitions(
    ${name} PRIVATE PYLLA_ISA=${name} PYLLA_VECTOR_BYTES=${vector_bytes} PYLLA_REGISTERS=${registers})
  target_compile_options(${name} PRIVATE -ffp-contract=fast -fno-math-errno ${ARGN})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

# Narrowest first. Of an inline function that several objects emit (std::min, say) the linker keeps
# the first copy, so in this order no object ever calls code for a wider set than its own.
if(PYLLA_EMULATE STREQUAL "avx512")
  add_instruction_set(baseline 64 32 -Wno-psabi)
elseif(PYLLA_EMULATE AND NOT PYLLA_EMULATE STREQUAL "neon")
  message(FATAL_ERROR "PYLLA_EMULATE must be neon or avx512, got ${PYLLA_EMULATE}")
elseif(NOT PYLLA_EMULATE AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(baseline 16 16)
  add_instruction_set(avx2 32 16 -mavx2 -mfma)
  add_instruction_set(avx512 64 32 -mavx512f -mavx512vl -mavx512dq -mavx512bw -mfma)
  target_compile_definitions(_native PRIVATE PYLLA_X86)
else()
  add_instruction_set(baseline 16 32)
endif()

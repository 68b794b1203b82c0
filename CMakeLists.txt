cmake_minimum_required(VERSION 3.18)
project(fastlife LANGUAGES CXX)

option(FASTLIFE_SANITIZE "Build with the address and undefined-behaviour sanitizers" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)  # it would mix the instruction sets

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP REQUIRED)

add_compile_options(-Wall -ffp-contract=fast -fno-math-errno)
if(FASTLIFE_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

pybind11_add_module(_native NO_EXTRAS csrc/module.cpp)
target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)

function(add_instruction_set name)
  add_library(${name} OBJECT csrc/kernels.cpp)
  target_compile_definitions(${name} PRIVATE FASTLIFE_ISA=${name})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(${name} PRIVATE OpenMP::OpenMP_CXX)
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_instruction_set(portable)  # NEON on Arm, SSE2 on x86
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma)
  add_instruction_set(avx512 -mavx512f -mavx512vl -mavx512dq -mfma -mprefer-vector-width=512)
endif()

# The module does not link libtorch: tensors arrive as DLPack capsules, so one binary serves every torch.
cmake_minimum_required(VERSION 3.24)
project(mid_fast LANGUAGES CXX)

option(MID_FAST_CUDA "Compile the CUDA kernels when nvcc is found" ON)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP COMPONENTS CXX)

pybind11_add_module(_native NO_EXTRAS csrc/bindings.cpp csrc/rank_cpu.cpp csrc/reward_cpu.cpp
                    csrc/search_bindings.cpp csrc/search_cpu.cpp csrc/augment.cpp)
if(OpenMP_CXX_FOUND)
  target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)
endif()

if(MID_FAST_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(MID_FAST_CUDA AND CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDAARCHS})
  # sm_90 came with nvcc 11.8, and sm_70 went with 13. Other cards compile the nearest PTX on first use.
  execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --list-gpu-arch OUTPUT_VARIABLE known ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+" CMAKE_CUDA_ARCHITECTURES "${known}")
  list(FILTER CMAKE_CUDA_ARCHITECTURES INCLUDE REGEX "^(70|75|80|90)$")
  if(NOT CMAKE_CUDA_ARCHITECTURES)
    message(WARNING "${CMAKE_CUDA_COMPILER} names no architecture that mid_fast knows: building without CUDA")
    set(MID_FAST_CUDA OFF)
  endif()
endif()
if(MID_FAST_CUDA AND CMAKE_CUDA_COMPILER)
  message(STATUS "CUDA architectures: ${CMAKE_CUDA_ARCHITECTURES}")
  enable_language(CUDA)
  target_sources(_native PRIVATE csrc/rank_cuda.cu)
  target_compile_definitions(_native PRIVATE MID_FAST_CUDA)
  set_target_properties(_native PROPERTIES CUDA_RUNTIME_LIBRARY Static
                                           CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")
endif()

cmake_minimum_required(VERSION 3.26)
project(hotrows LANGUAGES CXX)

set(HOTROWS_CUDA AUTO CACHE STRING "AUTO builds the CUDA backend if there is an nvcc; ON insists; OFF")
set(HOTROWS_CUDA_ARCHITECTURES "" CACHE STRING "Such as 86 or 86;90. By default, those of a release")
set(HOTROWS_OPENSSL AUTO CACHE STRING "AUTO gives lanes TLS if OpenSSL 3 has headers; ON insists; OFF")
option(HOTROWS_QUICK_BUILD "For CI: takes far less processor time, and makes slower code" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

file(GLOB_RECURSE engine_sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} native/*.cpp)
list(FILTER engine_sources EXCLUDE REGEX "^native/(cuda|bindings)/")
add_library(engine STATIC ${engine_sources})
target_include_directories(engine PUBLIC native)
target_link_libraries(engine PUBLIC Threads::Threads)
# Without fused multiply-adds, both backends round alike. The other two let loops vectorise, and
# change no result.
target_compile_options(engine PUBLIC
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-ffp-contract=off;-fno-math-errno;-fno-trapping-math>")
# Parsing these headers would otherwise be half of most files' time.
target_precompile_headers(engine PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${PROJECT_SOURCE_DIR}/native/base/precompiled.h>")
# Matrix products are no part of a table's bits, and would take twice as long.
set_source_files_properties(native/cpu/dense/matmul.cpp PROPERTIES
  COMPILE_OPTIONS -ffp-contract=fast SKIP_PRECOMPILE_HEADERS ON)

string(TOUPPER "${HOTROWS_OPENSSL}" HOTROWS_OPENSSL)
if(HOTROWS_OPENSSL)
  find_package(OpenSSL 3 QUIET COMPONENTS SSL)
endif()
if(OPENSSL_FOUND)
  target_link_libraries(engine PRIVATE OpenSSL::SSL)
  set_source_files_properties(native/lanes/tls.cpp PROPERTIES
    COMPILE_DEFINITIONS HOTROWS_OPENSSL SKIP_PRECOMPILE_HEADERS ON)
elseif(HOTROWS_OPENSSL AND NOT HOTROWS_OPENSSL STREQUAL "AUTO")
  message(FATAL_ERROR "HOTROWS_OPENSSL is ON, but the headers of OpenSSL 3 are missing. Install libssl-dev, or set OPENSSL_ROOT_DIR.")
else()
  message(WARNING "hotrows: building lanes without TLS (no headers of OpenSSL 3, or HOTROWS_OPENSSL is OFF)")
endif()

string(TOUPPER "${HOTROWS_CUDA}" HOTROWS_CUDA)
if(HOTROWS_CUDA)
  include(CheckLanguage)
  if(NOT CMAKE_CUDA_COMPILER)
    unset(CMAKE_CUDA_COMPILER CACHE)  # Look again: it may have been installed since.
  endif()
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE about)
    string(REGEX MATCH "release (1[2-9]|[2-9][0-9])\\." usable_nvcc "${about}")
  endif()
endif()

if(usable_nvcc)
  set(CMAKE_CUDA_ARCHITECTURES 80-real 86-real 89-real 90)
  if(HOTROWS_CUDA_ARCHITECTURES)
    set(CMAKE_CUDA_ARCHITECTURES ${HOTROWS_CUDA_ARCHITECTURES})
  endif()
  enable_language(CUDA)
  string(REGEX REPLACE "-(real|virtual)" "" architectures "${CMAKE_CUDA_ARCHITECTURES}")
  string(REGEX REPLACE "([0-9]+)" "sm_\\1" architectures "${architectures}")
  string(REPLACE ";" " " architectures "${architectures}")
  message(STATUS "hotrows: building the CUDA backend for ${architectures}")

  file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS native/cuda/*.cpp native/cuda/*.cu)
  list(FILTER cuda_sources EXCLUDE REGEX "absent\\.cpp$")
  target_sources(engine PRIVATE ${cuda_sources})
  set_target_properties(engine PROPERTIES
    CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}" CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden)
  set_source_files_properties(native/cuda/backend.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON
    COMPILE_DEFINITIONS "HOTROWS_CUDA_ARCHITECTURES=\"${architectures}\"")
  target_compile_options(engine PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--expt-relaxed-constexpr;--threads=0>")
  # CMake links the static cudart by itself. FindCUDAToolkit would also insist on libcudart.so,
  # which the compiler from PyPI lacks.
  target_include_directories(engine SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  # By itself CMake would look for cudart in a path that it has cut short at the first space.
  target_link_directories(engine PUBLIC ${CMAKE_CUDA_HOST_IMPLICIT_LINK_DIRECTORIES})
  target_link_libraries(engine PUBLIC ${CMAKE_DL_LIBS})
elseif(HOTROWS_CUDA AND NOT HOTROWS_CUDA STREQUAL "AUTO")
  message(FATAL_ERROR "HOTROWS_CUDA is ON, but there is no working nvcc 12 or later. Put one on PATH, or set CUDACXX.")
else()
  message(WARNING "hotrows: building the CPU backend alone (no nvcc 12 or later, or HOTROWS_CUDA is OFF)")
  target_sources(engine PRIVATE native/cuda/absent.cpp)
endif()

pybind11_add_module(_native NO_EXTRAS native/bindings/all.cpp)
target_link_libraries(_native PRIVATE engine)
# Keeps our static cudart apart from the one that CuPy or torch loads.
target_link_options(_native PRIVATE "LINKER:--exclude-libs,ALL")
install(TARGETS _native DESTINATION hotrows_server)

if(HOTROWS_QUICK_BUILD)
  # Most of a file's time goes on the standard headers, which nvcc reads three times over. So each
  # folder is compiled as one unit. These files stay apart, for a private name that a neighbour also
  # has. CMake itself keeps apart those with flags of their own.
  set(apart cuda/dense/kernels/map.cu cuda/dense/kernels/transpose.cu
    cuda/dense/libraries/cudnn_convolution.cpp)
  set_target_properties(engine PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  get_target_property(sources engine SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source)
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR}/native OUTPUT_VARIABLE name)
    if(NOT name IN_LIST apart)
      cmake_path(GET name PARENT_PATH folder)
      string(MAKE_C_IDENTIFIER ${folder} group)
      set_property(SOURCE ${source} PROPERTY UNITY_GROUP ${group})
    endif()
  endforeach()
  # The engine's C++ stays optimised, since GCC gives some warnings only when it optimises.
  target_compile_options(_native PRIVATE -Og)
  # No kernel runs without a GPU, and nor does the code that launches it.
  target_compile_options(engine PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:--Ofast-compile=max;-Xcompiler=-O0>")
endif()

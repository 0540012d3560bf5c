# Finds what Fusium is built from, and gets what is missing or too old: from conda-forge if a conda tool is installed,
# and otherwise from the project's release.
include(FetchContent)

find_package(OpenMP REQUIRED COMPONENTS CXX)
find_program(FUSIUM_CONDA NAMES micromamba mamba conda DOC "Gets missing dependencies; OFF takes their releases")

macro(fusium_fetch package url sha256)
  message(STATUS "Getting ${package} from ${url}")
  FetchContent_Declare(${package} URL ${url} URL_HASH SHA256=${sha256} DOWNLOAD_EXTRACT_TIMESTAMP ON SYSTEM)
  FetchContent_MakeAvailable(${package})
  # Its own programs and install rules are not wanted.
  string(TOLOWER ${package} lower)
  set_property(DIRECTORY ${${lower}_SOURCE_DIR} PROPERTY EXCLUDE_FROM_ALL ON)
endmacro()

macro(fusium_find_hwy prefix)
  find_package(hwy 1.4 CONFIG QUIET HINTS ${prefix})
endmacro()

macro(fusium_find_fmt prefix)
  find_package(fmt 10 CONFIG QUIET HINTS ${prefix})
endmacro()

# DLPack's package states a stale version, so its header is read instead.
function(fusium_has_exchange_api result folder)
  file(STRINGS ${folder}/dlpack/dlpack.h lines REGEX DLPackExchangeAPIHeader)
  if(NOT lines)
    set(${result} OFF PARENT_SCOPE)
  endif()
endfunction()

macro(fusium_find_dlpack prefix)
  find_path(dlpack_INCLUDE dlpack/dlpack.h HINTS ${prefix}/include VALIDATOR fusium_has_exchange_api)
  if(dlpack_INCLUDE)
    set(dlpack_FOUND ON)
    add_library(dlpack::dlpack INTERFACE IMPORTED)
    target_include_directories(dlpack::dlpack INTERFACE ${dlpack_INCLUDE})
  endif()
endmacro()

macro(fusium_require package conda_spec url sha256)
  set(prefix ${PROJECT_BINARY_DIR}/_conda/${package})
  cmake_language(CALL fusium_find_${package} ${prefix})
  if(NOT ${package}_FOUND AND FUSIUM_CONDA)
    message(STATUS "Getting ${conda_spec} from conda-forge")
    execute_process(
      COMMAND ${FUSIUM_CONDA} create --yes --quiet --no-deps --override-channels --channel conda-forge
              --prefix ${prefix} ${conda_spec}
      OUTPUT_QUIET)
    cmake_language(CALL fusium_find_${package} ${prefix})
  endif()
  if(NOT ${package}_FOUND)
    fusium_fetch(${package} ${url} ${sha256})
  endif()
endmacro()

foreach(unwanted HWY_ENABLE_CONTRIB HWY_ENABLE_EXAMPLES HWY_ENABLE_INSTALL HWY_ENABLE_TESTS FMT_INSTALL BUILD_MOCK
                 INSTALL_GTEST)
  option(${unwanted} "" OFF)
endforeach()

fusium_require(hwy libhwy=1.4.0 https://github.com/google/highway/archive/refs/tags/1.4.0.tar.gz
               e72241ac9524bb653ae52ced768b508045d4438726a303f10181a38f764a453c)
if(NOT TARGET hwy::hwy)
  add_library(hwy::hwy ALIAS hwy)
endif()
fusium_require(fmt fmt=12.2.0 https://github.com/fmtlib/fmt/archive/12.2.0.tar.gz
               8b852bb5aa6e7d8564f9e81394055395dd1d1936d38dfd3a17792a02bebd7af0)
if(FUSIUM_BUILD_PYTHON)
  fusium_require(dlpack dlpack=1.3 https://github.com/dmlc/dlpack/archive/v1.3.tar.gz
                 f3d567f885f6c142183afc91a58873b31d0e0b36faa2e45c232b98c74596404f)
endif()
if(FUSIUM_BUILD_TESTS)
  # conda-forge's build needs a newer libstdc++ than Debian 12 has.
  find_package(GTest 1.12 CONFIG QUIET)
  if(NOT GTest_FOUND)
    fusium_fetch(GTest https://github.com/google/googletest/archive/refs/tags/v1.18.0.tar.gz
                 6e3191c1455468b3fc35a417fb565c1c5071aee1b7e7f85e30cf48a98d37d8b5)
  endif()
endif()

# Where Highway or fmt is a shared library, what is installed takes a copy along.
function(fusium_install_dependencies destination)
  foreach(library hwy::hwy fmt::fmt)
    get_target_property(type ${library} TYPE)
    if(type STREQUAL SHARED_LIBRARY)
      install(FILES $<TARGET_FILE:${library}> DESTINATION ${destination} RENAME $<TARGET_SONAME_FILE_NAME:${library}>)
    endif()
  endforeach()
endfunction()

# Of CUDA, the build needs only cuda.h and nvrtc.h: a toolkit's, or those in NVIDIA's wheels.
find_package(Python 3.10 COMPONENTS Interpreter)
set(wheels ${PROJECT_BINARY_DIR}/_cuda)
set(roots $ENV{CUDA_HOME} $ENV{CUDA_PATH} /usr/local/cuda)
if(NOT FUSIUM_CUDA_FROM_WHEELS)
  find_path(FUSIUM_CUDA_INCLUDE cuda.h HINTS ${roots} PATH_SUFFIXES include)
  find_path(FUSIUM_NVRTC_INCLUDE nvrtc.h HINTS ${roots} PATH_SUFFIXES include)
endif()
if(NOT FUSIUM_CUDA_INCLUDE OR NOT FUSIUM_NVRTC_INCLUDE)
  # Under `pip install` they are among the build's requirements, and so on Python's path.
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import sys; print(*sys.path, sep=';', end='')" OUTPUT_VARIABLE paths)
  macro(find_in_wheels)
    find_path(FUSIUM_CUDA_INCLUDE cuda.h PATHS ${paths} ${wheels} PATH_SUFFIXES nvidia/cu13/include NO_DEFAULT_PATH ${ARGN})
    find_path(FUSIUM_NVRTC_INCLUDE nvrtc.h PATHS ${paths} ${wheels} PATH_SUFFIXES nvidia/cu13/include NO_DEFAULT_PATH ${ARGN})
  endmacro()
  find_in_wheels()
  if(NOT FUSIUM_CUDA_INCLUDE OR NOT FUSIUM_NVRTC_INCLUDE)
    message(STATUS "Getting CUDA's headers from NVIDIA's wheels")
    execute_process(COMMAND ${Python_EXECUTABLE} -m pip install --quiet --no-deps --target ${wheels}
                            nvidia-cuda-runtime==13.0.* nvidia-cuda-nvrtc==13.0.*)
    find_in_wheels(REQUIRED)
  endif()
endif()

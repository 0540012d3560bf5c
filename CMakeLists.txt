cmake_minimum_required(VERSION 3.25)
project(fusium VERSION 0.1.0 LANGUAGES CXX)

option(FUSIUM_BUILD_EXAMPLES "Build the examples" OFF)
option(FUSIUM_BUILD_TESTS "Build the C++ tests" OFF)
option(FUSIUM_BUILD_PYTHON "Build the Python module" OFF)

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

include(cmake/Dependencies.cmake)
add_compile_options(-Wall -Wextra -Wno-psabi)

# The kernels' source, as strings in the library.
file(GLOB kernel_headers CONFIGURE_DEPENDS src/cuda/kernels/* src/core/portable/*)
add_custom_command(
  OUTPUT embedded.cpp
  COMMAND ${CMAKE_COMMAND} "-DHEADERS=${kernel_headers}" -DROOT=${PROJECT_SOURCE_DIR}/src -DOUTPUT=embedded.cpp
          -P ${PROJECT_SOURCE_DIR}/cmake/Embed.cmake
  DEPENDS ${kernel_headers} cmake/Embed.cmake
  VERBATIM)

# The library with its internals in reach, for the tests and the Python module.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
add_library(fusium_objects OBJECT ${sources} ${CMAKE_CURRENT_BINARY_DIR}/embedded.cpp)
target_include_directories(fusium_objects PUBLIC include src)
target_include_directories(fusium_objects SYSTEM PUBLIC ${FUSIUM_CUDA_INCLUDE} ${FUSIUM_NVRTC_INCLUDE})
target_link_libraries(fusium_objects PUBLIC hwy::hwy fmt::fmt OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
# Each instruction set costs a compilation of every kernel. These are AVX-512 with and without bf16, AVX2, NEON with
# and without bf16, and the baselines.
target_compile_definitions(fusium_objects PUBLIC
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_AVX3_DL|HWY_AVX3_SPR|HWY_AVX10_2|HWY_ALL_SVE|HWY_NEON|HWY_SCALAR)")

add_library(fusium SHARED)
add_library(fusium::fusium ALIAS fusium)
target_link_libraries(fusium PRIVATE $<BUILD_INTERFACE:fusium_objects>)
target_include_directories(fusium PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_compile_features(fusium PUBLIC cxx_std_20)
set_target_properties(fusium PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0 INSTALL_RPATH $ORIGIN)

if(SKBUILD)
  set_target_properties(fusium PROPERTIES EXCLUDE_FROM_ALL ON)
else()
  install(TARGETS fusium EXPORT fusium LIBRARY DESTINATION lib)
  install(DIRECTORY include/ DESTINATION include)
  install(EXPORT fusium NAMESPACE fusium:: FILE fusium-config.cmake DESTINATION lib/cmake/fusium)
  include(CMakePackageConfigHelpers)
  write_basic_package_version_file(fusium-config-version.cmake COMPATIBILITY SameMinorVersion)
  install(FILES ${PROJECT_BINARY_DIR}/fusium-config-version.cmake DESTINATION lib/cmake/fusium)
  fusium_install_dependencies(lib)
endif()

if(FUSIUM_BUILD_EXAMPLES)
  add_subdirectory(examples)
endif()
if(FUSIUM_BUILD_PYTHON)
  add_subdirectory(python)
endif()
if(FUSIUM_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()

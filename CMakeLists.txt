cmake_minimum_required(VERSION 3.25)
project(fusium VERSION 0.1.0 LANGUAGES CXX)

option(FUSIUM_BUILD_EXAMPLES "Build the examples" OFF)
option(FUSIUM_BUILD_TESTS "Build the C++ tests" OFF)
option(FUSIUM_BUILD_SANITIZED "Build the C++ tests again, on a library with ASan and UBSan" OFF)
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
include(cmake/Unity.cmake)
add_compile_options(-Wall -Wextra -Wno-psabi)
# On Arm, GCC's C++ has _Float16 only from version 13.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL aarch64 AND CMAKE_COMPILER_IS_GNUCXX AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  add_compile_definitions(_Float16=__fp16)
endif()

# The kernels' source, as strings in the library.
file(GLOB kernel_headers CONFIGURE_DEPENDS src/cuda/kernels/* src/core/portable/* include/fusium/op_list.hpp)
add_custom_command(
  OUTPUT embedded.cpp
  COMMAND ${CMAKE_COMMAND} "-DHEADERS=${kernel_headers}" -DROOT=${PROJECT_SOURCE_DIR} -DOUTPUT=embedded.cpp
          -P ${PROJECT_SOURCE_DIR}/cmake/Embed.cmake
  DEPENDS ${kernel_headers} cmake/Embed.cmake
  VERBATIM)

# The library with its internals in reach, for the tests and the Python module.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
function(fusium_add_objects target)
  add_library(${target} OBJECT ${ARGN})
  fusium_unite(${target} src/core/element.cpp src/cpu/conv_lanewise.cpp src/cpu/conv_winograd.cpp
               src/cpu/elementwise.cpp src/cpu/linear_few_rows.cpp src/cpu/sdpa.cpp src/cpu/sdpa_backward.cpp
               src/cuda/runtime/driver.cpp src/cuda/sm90/gradient_tiling.cpp src/graph/nodes/store.cpp
               src/reference/sdpa_backward.cpp)
  target_sources(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/embedded.cpp)
  target_include_directories(${target} PUBLIC include src)
  target_include_directories(${target} SYSTEM PUBLIC ${FUSIUM_CUDA_INCLUDE} ${FUSIUM_NVRTC_INCLUDE})
  target_link_libraries(${target} PUBLIC hwy::hwy fmt::fmt OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
  # Each instruction set costs a compilation of every kernel. These are AVX-512 with and without bf16, AVX2, NEON with
  # and without bf16, and the baselines.
  target_compile_definitions(${target} PUBLIC
    "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_AVX3_DL|HWY_AVX3_SPR|HWY_AVX10_2|HWY_ALL_SVE|HWY_NEON|HWY_SCALAR)")
endfunction()
fusium_add_objects(fusium_objects ${sources})

if(FUSIUM_BUILD_SANITIZED)
  # The reference, which takes most of the tests' time, is the ordinary one.
  set(ordinary "src/reference/|unity_reference|src/core/element.cpp")
  list(FILTER sources EXCLUDE REGEX ${ordinary})
  fusium_add_objects(fusium_sanitized ${sources})
  target_link_libraries(fusium_sanitized INTERFACE $<FILTER:$<TARGET_OBJECTS:fusium_objects>,INCLUDE,${ordinary}>)
  # Instrumented kernels are slow to compile, so this copy has only the best instruction set of this processor.
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(fusium_sanitized PUBLIC -march=native -DHWY_COMPILE_ONLY_STATIC PRIVATE -O1 ${sanitizers})
  target_link_options(fusium_sanitized INTERFACE ${sanitizers})
  set_target_properties(fusium_sanitized PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  # These checks of every reference would keep each vector in memory, and take minutes to compile.
  set(lighter "-fno-sanitize=null,alignment,pointer-overflow,object-size,vptr;-fno-sanitize-address-use-after-scope")
  file(GLOB kernels src/cpu/*_kernels.cpp)
  set_source_files_properties(${kernels} PROPERTIES
    COMPILE_OPTIONS "$<$<STREQUAL:$<TARGET_PROPERTY:NAME>,fusium_sanitized>:${lighter}>")
endif()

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

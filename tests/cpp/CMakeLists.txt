# The tests are compiled once, and linked to each copy of the library.
file(GLOB tests CONFIGURE_DEPENDS *.cpp support/*.cpp)
add_library(fusium_test_objects OBJECT ${tests})
fusium_unite(fusium_test_objects fusion_test.cpp graph_test.cpp merge_test.cpp sdpa_backward_test.cpp
             sdpa_validation_test.cpp support/conv_cases.cpp support/draw_attention.cpp support/draw_caches.cpp
             support/draw_layers.cpp support/large_conv_cases.cpp support/sdpa_backward_cases.cpp support/sdpa_option_cases.cpp)
target_include_directories(fusium_test_objects PUBLIC .)
target_link_libraries(fusium_test_objects PUBLIC fusium_objects GTest::gtest_main)
# The tests' own code takes longer to optimize than to run.
target_compile_options(fusium_test_objects PUBLIC -O1)

function(fusium_add_test_program program library)
  add_executable(${program})
  target_link_libraries(${program} PRIVATE ${library} fusium_test_objects)
endfunction()

# Tests run in shards, so that ctest can use every core. What follows the filter is added to the environment.
function(fusium_add_shards label program filter)
  set(shards 8)
  foreach(shard RANGE 1 ${shards})
    math(EXPR index "${shard} - 1")
    add_test(NAME ${label}_${shard} COMMAND ${program} --gtest_brief=1 --gtest_filter=${filter})
    set_tests_properties(${label}_${shard} PROPERTIES LABELS ${label}
      ENVIRONMENT "GTEST_TOTAL_SHARDS=${shards};GTEST_SHARD_INDEX=${index};OMP_WAIT_POLICY=passive;${ARGN}")
    if(label STREQUAL gpu)
      set_tests_properties(${label}_${shard} PROPERTIES SKIP_REGULAR_EXPRESSION "there is no GPU here")
    endif()
  endforeach()
endfunction()

fusium_add_test_program(fusium_tests fusium_objects)
if(CMAKE_CROSSCOMPILING)
  # There is no NVRTC for the emulated processor, and qemu neither limits the address space nor maps much of it.
  set(need_nvrtc Cache.IsNotNeededToCompile:Cache.KeepsAnEntry*:Cache.ACompilerError*:*.AFullDisk*:*.TheCompilerIsNamed)
  fusium_add_shards(host fusium_tests -*Gpu*:${need_nvrtc}:Memory.ABuildThatRanOut* FUSIUM_TEST_PLANS_ONLY=1
                    FUSIUM_FAR_APART=0)
else()
  fusium_add_shards(host fusium_tests -*Gpu*)
  fusium_add_shards(gpu fusium_tests *Gpu*)
endif()

if(FUSIUM_BUILD_SANITIZED)
  fusium_add_test_program(fusium_sanitized_tests fusium_sanitized)
  add_dependencies(fusium_sanitized_tests fusium_objects)
  set_target_properties(fusium_sanitized_tests PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  # The Memory tests limit the address space and read malloc's counters, and ASan takes over both.
  fusium_add_shards(sanitized fusium_sanitized_tests -*Gpu*:Memory.* FUSIUM_TEST_PLANS_ONLY=1)
endif()

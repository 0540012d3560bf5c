file(GLOB tests CONFIGURE_DEPENDS *.cpp)
file(GLOB support CONFIGURE_DEPENDS support/*.cpp)
add_executable(fusium_tests ${tests} ${support})
# The tests' own code takes longer to optimize than to run.
set_source_files_properties(${tests} PROPERTIES COMPILE_OPTIONS -O1)
target_include_directories(fusium_tests PRIVATE .)
target_link_libraries(fusium_tests PRIVATE fusium_objects GTest::gtest_main)

# Tests that need a GPU have "Gpu" in their names. Each half runs in shards, so that ctest can use every core.
set(shards 4)
foreach(shard RANGE 1 ${shards})
  math(EXPR index "${shard} - 1")
  add_test(NAME host_${shard} COMMAND fusium_tests --gtest_brief=1 --gtest_filter=-*Gpu*)
  add_test(NAME gpu_${shard} COMMAND fusium_tests --gtest_brief=1 --gtest_filter=*Gpu*)
  set_tests_properties(host_${shard} gpu_${shard} PROPERTIES
    ENVIRONMENT "GTEST_TOTAL_SHARDS=${shards};GTEST_SHARD_INDEX=${index};OMP_WAIT_POLICY=passive")
  set_tests_properties(gpu_${shard} PROPERTIES LABELS gpu SKIP_REGULAR_EXPRESSION "there is no GPU here")
endforeach()

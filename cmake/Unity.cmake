# Most of a file's compilation goes into the headers that its neighbours include too, so the files of a folder are
# compiled, and linted, as one. Those named after the target stay alone, as a file must whose private names clash with a
# neighbour's.
function(fusium_unite target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    file(RELATIVE_PATH name ${CMAKE_CURRENT_SOURCE_DIR} ${source})
    if(name IN_LIST ARGN)
      continue()
    endif()
    # A file with Highway's kernels includes itself once for each instruction set.
    file(STRINGS ${source} includes_itself REGEX hwy/foreach_target.h)
    if(NOT includes_itself)
      cmake_path(GET source PARENT_PATH folder)
      cmake_path(GET folder FILENAME group)
      set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
    endif()
  endforeach()
endfunction()

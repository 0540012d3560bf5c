find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS native/*.cpp)
nanobind_add_module(_native NB_SUPPRESS_WARNINGS NOMINSIZE NOSTRIP ${sources})
fusium_unite(_native native/call.cpp native/module.cpp)
target_link_libraries(_native PRIVATE fusium_objects dlpack::dlpack)
set_source_files_properties(native/module.cpp PROPERTIES COMPILE_DEFINITIONS FUSIUM_VERSION="${PROJECT_VERSION}")
# A development build puts the module beside the package's sources, so that python/ can be imported as it is.
if(SKBUILD)
  set_target_properties(_native PROPERTIES INSTALL_RPATH $ORIGIN)
  install(TARGETS _native DESTINATION fusium)
  fusium_install_dependencies(fusium)
  # A machine without a compiler may lack libgomp. The copy keeps its name, so that PyTorch and Fusium load only one.
  if(OpenMP_gomp_LIBRARY)
    file(REAL_PATH ${OpenMP_gomp_LIBRARY} gomp)
    install(FILES ${gomp} DESTINATION fusium RENAME libgomp.so.1)
  endif()
else()
  set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/fusium)
endif()

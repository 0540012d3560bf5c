# A toolchain file: builds for 64-bit Arm with the GCC in CMAKE_CXX_COMPILER, and runs the programs under qemu-user.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_TRY_COMPILE_PLATFORM_VARIABLES CMAKE_CXX_COMPILER)

function(folder_of result library)
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=${library} OUTPUT_VARIABLE file
                  OUTPUT_STRIP_TRAILING_WHITESPACE)
  file(REAL_PATH ${file} file)
  cmake_path(GET file PARENT_PATH folder)
  set(${result} ${folder} PARENT_SCOPE)
endfunction()
folder_of(loader_folder ld-linux-aarch64.so.1)
folder_of(runtime_folder libstdc++.so.6)
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-aarch64 -L ${loader_folder}/.. -E LD_LIBRARY_PATH=${runtime_folder})

# The packages of this machine are for another processor.
set(CMAKE_FIND_ROOT_PATH ${loader_folder}/..)
set(CMAKE_FIND_ROOT_PATH_MODE_PACKAGE ONLY)

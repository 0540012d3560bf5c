# A project that knows Fusium only as an installed package.
cmake_minimum_required(VERSION 3.25)
project(outside LANGUAGES CXX)
find_package(fusium 0.1 REQUIRED)
add_executable(outside main.cpp)
target_link_libraries(outside PRIVATE fusium::fusium)

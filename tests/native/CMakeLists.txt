cmake_minimum_required(VERSION 3.18)
project(stoker_check LANGUAGES CXX)

add_subdirectory(../../csrc core)
add_executable(check check.cpp)
target_link_libraries(check PRIVATE stoker_core)

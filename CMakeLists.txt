cmake_minimum_required(VERSION 3.18)
project(stoker LANGUAGES CXX)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

add_subdirectory(csrc)

nanobind_add_module(_core NB_STATIC NB_SUPPRESS_WARNINGS
  csrc/bindings/cache.cpp
  csrc/bindings/engine.cpp
  csrc/bindings/mixing.cpp
  csrc/bindings/module.cpp
  csrc/bindings/ops.cpp
  csrc/bindings/plan.cpp
  csrc/bindings/targets.cpp
)
set_target_properties(_core PROPERTIES UNITY_BUILD ON)
target_link_libraries(_core PRIVATE stoker_core)
install(TARGETS _core LIBRARY DESTINATION stoker)

cmake_minimum_required(VERSION 3.18)
project(stoker LANGUAGES CXX)

# The last component is set for a wheel that has the stable ABI, and is empty otherwise.
find_package(Python 3.10 REQUIRED
  COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT}
)
find_package(nanobind CONFIG REQUIRED)

add_subdirectory(csrc)

nanobind_add_module(_core STABLE_ABI NB_STATIC NB_SUPPRESS_WARNINGS
  csrc/bindings/cache.cpp
  csrc/bindings/draws.cpp
  csrc/bindings/engine.cpp
  csrc/bindings/fields.cpp
  csrc/bindings/module.cpp
  csrc/bindings/ops.cpp
  csrc/bindings/render.cpp
)
set_target_properties(_core PROPERTIES UNITY_BUILD ON)
# Only this file sees the ops, so a change to one does not compile the others again.
set_source_files_properties(csrc/bindings/ops.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(_core PRIVATE stoker_core)
install(TARGETS _core LIBRARY DESTINATION stoker)

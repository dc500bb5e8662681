#pragma once

#include <span>
#include <tuple>

// Names a struct and lists its fields, so that the bindings can make a Python class with the same
// name and the same fields. Leaving a field out is a compile error.
#define STOKER_FIELDS(Name, ...)                       \
  static constexpr const char* kName = #Name;          \
  static constexpr const char* kFields = #__VA_ARGS__; \
  auto fields() { return std::tie(__VA_ARGS__); }      \
  void check_field_count() { __VA_OPT__([[maybe_unused]] auto& [__VA_ARGS__] = *this;) }

// Names the values of an enum, in order. Python passes such a value as its name.
#define STOKER_ENUM_NAMES(Enum, ...)                       \
  inline std::span<const char* const> enum_names(Enum) {   \
    static constexpr const char* kNames[] = {__VA_ARGS__}; \
    return kNames;                                         \
  }

namespace stoker {

template <class Enum>
const char* name_of(Enum value) {
  return enum_names(value)[static_cast<size_t>(value)];
}

}  // namespace stoker

#pragma once

#include <nanobind/stl/string.h>

#include <stdexcept>

#include "bindings/bindings.h"

// The building blocks for reading Python values into C++ structs. A struct joins in by having a
// `read_into` in its own namespace.

namespace stoker {

template <class T>
  requires std::is_arithmetic_v<T> || std::is_same_v<T, std::string>
void read_into(nb::handle from, T& to) {
  to = nb::cast<T>(from);
}

template <class T, size_t kCount>
void read_into(nb::handle from, std::array<T, kCount>& to) {
  for (size_t i = 0; i < kCount; ++i) read_into(from[i], to[i]);
}

template <class T>
void read_into(nb::handle from, std::optional<T>& to) {
  if (!from.is_none()) read_into(from, to.emplace());
}

template <class T>
void read_into(nb::handle from, std::vector<T>& to) {
  for (nb::handle item : from) read_into(item, to.emplace_back());
}

// The values of a dataclass's fields, or a tuple as it is.
inline nb::list values_of(nb::handle from) {
  if (nb::isinstance<nb::tuple>(from)) return nb::list(from);
  nb::list values;
  for (nb::handle name : from.attr("__dataclass_fields__")) values.append(from.attr(name));
  return values;
}

template <class... Fields>
void read_fields(nb::handle from, Fields&... to) {
  const nb::list values = values_of(from);
  if (values.size() != sizeof...(to)) throw std::invalid_argument("the fields do not match");
  size_t i = 0;
  (read_into(values[i++], to), ...);
}

// The number of names, if it is none of them.
inline size_t index_of(nb::handle name, std::span<const char* const> names) {
  return std::find(names.begin(), names.end(), nb::cast<std::string>(name)) - names.begin();
}

// `names` are in the order of the enumerators.
template <class Enum, size_t kCount>
void read_enum(nb::handle from, const char* const (&names)[kCount], Enum& to) {
  const size_t index = index_of(from, names);
  if (index == kCount) throw std::invalid_argument("unknown name: " + nb::cast<std::string>(from));
  to = static_cast<Enum>(index);
}

// `names` are those of the Python classes, in the order of the alternatives.
template <class... Types>
void read_variant(nb::handle from, const char* const (&names)[sizeof...(Types)],
                  std::variant<Types...>& to) {
  size_t index;
  read_enum(from.type().attr("__name__"), names, index);
  size_t i = 0;
  ((i++ == index ? read_into(from, to.template emplace<Types>()) : void()), ...);
}

}  // namespace stoker

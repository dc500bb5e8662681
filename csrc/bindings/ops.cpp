// Makes a Python class for each op in ops/table.h, and for each struct that their fields contain.
// Nothing here names an op: STOKER_FIELDS gives the names, and the fields' types say how to read.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include <cstring>
#include <sstream>

#include "bindings/bindings.h"
#include "ops/table.h"

namespace stoker {
namespace {

template <class T>
concept HasFields = requires { T::kFields; };

// The names of a struct and of its fields.
struct Schema {
  Schema(const char* struct_name, const char* field_list) : name(struct_name) {
    std::istringstream list(field_list);
    for (std::string field; std::getline(list >> std::ws, field, ',');)
      fields.push_back(nb::steal<nb::str>(PyUnicode_InternFromString(field.c_str())));
  }

  // Matches arguments to fields as a Python function would. Every field is required.
  nb::tuple arrange(const nb::args& positional, const nb::kwargs& named) const {
    if (positional.size() == fields.size() && named.size() == 0) return positional;
    nb::list values(positional);
    for (size_t i = positional.size(); i < fields.size(); ++i) {
      if (!named.contains(fields[i])) refuse(std::string(" lacks its field ") + fields[i].c_str());
      values.append(named[fields[i]]);
    }
    if (positional.size() + named.size() != fields.size())
      refuse(" takes only the fields " + joined(nb::list(names())));
    return nb::tuple(values);
  }

  nb::tuple names() const {
    nb::list all;
    for (const nb::str& field : fields) all.append(field);
    return nb::tuple(all);
  }

  static std::string joined(const nb::list& parts) {
    return nb::cast<std::string>(nb::str(", ").attr("join")(parts));
  }

  [[noreturn]] void refuse(const std::string& problem) const {
    throw nb::type_error((name + problem).c_str());
  }

  std::string name;
  std::vector<nb::str> fields;
};

// The Python side of a struct. It keeps the values that it was given, so that it can be compared,
// printed and pickled with no conversion back from C++.
struct Record {
  const Schema* schema;
  nb::tuple values;
};

struct OpRecord : Record {
  Op op;
};

// Each Python class needs a C++ type of its own.
template <class T>
struct BoundOp : OpRecord {};

template <class T>
struct BoundStruct : Record {
  T value;
};

// Reads Python values into fields, by the fields' types. Throws nb::cast_error if one does not fit.
struct FieldReader {
  template <class T>
    requires std::is_arithmetic_v<T> || std::is_same_v<T, std::string>
  static void read(nb::handle from, T& to) {
    to = nb::cast<T>(from);
  }

  template <class T>
    requires std::is_enum_v<T>
  static void read(nb::handle from, T& to) {
    const auto names = enum_names(T());
    const std::string_view wanted = nb::cast<const char*>(from);
    const auto found = std::ranges::find(names, wanted);
    if (found == names.end()) throw nb::cast_error();
    to = static_cast<T>(found - names.begin());
  }

  template <HasFields T>
  static void read(nb::handle from, T& to) {
    if (!nb::isinstance<BoundStruct<T>>(from)) throw nb::cast_error();
    to = nb::cast<const BoundStruct<T>&>(from).value;
  }

  static void read(nb::handle from, Op& to) {
    if (!nb::isinstance<OpRecord>(from)) throw nb::cast_error();
    to = nb::cast<const OpRecord&>(from).op;
  }

  // These four are pairs in Python, where a size is (height, width).
  static void read(nb::handle from, Size& to) { read_pair(from, to.height, to.width); }
  static void read(nb::handle from, Range& to) { read_pair(from, to.begin, to.end); }
  static void read(nb::handle from, Interval& to) { read_pair(from, to.low, to.high); }
  static void read(nb::handle from, Point& to) { read_pair(from, to.x, to.y); }

  template <class T>
  static void read_pair(nb::handle from, T& first, T& second) {
    std::tie(first, second) = nb::cast<std::pair<T, T>>(from);
  }

  template <class T>
  static void read(nb::handle from, std::optional<T>& to) {
    if (!from.is_none()) read(from, to.emplace());
  }

  template <class T>
  static void read(nb::handle from, std::vector<T>& to) {
    const nb::tuple items = sequence(from);
    to.resize(items.size());
    for (size_t i = 0; i < to.size(); ++i) read(items[i], to[i]);
  }

  static void read(nb::handle from, std::vector<uint8_t>& to) {
    if (!nb::isinstance<nb::bytes>(from)) throw nb::cast_error();
    const auto bytes = nb::borrow<nb::bytes>(from);
    const auto* const first = static_cast<const uint8_t*>(bytes.data());
    to.assign(first, first + bytes.size());
  }

  template <class T, size_t kCount>
  static void read(nb::handle from, std::array<T, kCount>& to) {
    const nb::tuple items = sequence(from);
    if (items.size() != kCount) throw nb::cast_error();
    for (size_t i = 0; i < kCount; ++i) read(items[i], to[i]);
  }

  template <class... Types>
  static void read(nb::handle from, std::variant<Types...>& to) {
    const bool found = ((nb::isinstance<BoundStruct<Types>>(from) &&
                         (read(from, to.template emplace<Types>()), true)) ||
                        ...);
    if (!found) throw nb::cast_error();
  }

  static nb::tuple sequence(nb::handle from) {
    if (!nb::isinstance<nb::tuple>(from) && !nb::isinstance<nb::list>(from)) throw nb::cast_error();
    return nb::tuple(from);
  }
};

template <class T>
T read_struct(const Record& record) {
  T value{};
  size_t i = 0;
  try {
    std::apply([&](auto&... field) { ((FieldReader::read(record.values[i], field), ++i), ...); },
               value.fields());
  } catch (const nb::cast_error&) {
    record.schema->refuse(std::string(".") + record.schema->fields[i].c_str() + " cannot be " +
                          nb::repr(record.values[i]).c_str());
  }
  return value;
}

struct FieldGetter {
  nb::object operator()(const Record& record) const { return record.values[index]; }
  size_t index;
};

// Makes the Python classes.
class Binder {
 public:
  explicit Binder(nb::module_& module)
      : ops_(module.def_submodule("ops")), params_(module.def_submodule("params")) {}

  template <class... Types>
  void bind_table(std::variant<Types...>*) {
    (bind_class<Types, BoundOp<Types>, OpRecord>(ops_), ...);
  }

  // These find the structs inside a field's type. Only the type of their argument is used.
  void bind_structs(const void*) {}

  template <HasFields T>
  void bind_structs(T*) {
    if (!nb::type<BoundStruct<T>>().is_valid()) bind_class<T, BoundStruct<T>, Record>(params_);
  }

  template <template <class...> class Container, class... Types>
  void bind_structs(Container<Types...>*) {
    (bind_structs(static_cast<std::remove_reference_t<Types>*>(nullptr)), ...);
  }

 private:
  template <class T, class Bound, class Base>
  void bind_class(nb::module_& module) {
    // It is never freed, since objects of the class may outlive the module.
    const Schema* const schema = new Schema(T::kName, T::kFields);
    nb::class_<Bound, Base> type(module, T::kName, nb::is_final());
    type.def("__init__", [schema](Bound* self, const nb::args& args, const nb::kwargs& named) {
      Record record{schema, schema->arrange(args, named)};
      T value = read_struct<T>(record);
      if constexpr (std::is_same_v<Base, OpRecord>) {
        new (self) Bound{{std::move(record), make_op(std::move(value))}};
      } else {
        new (self) Bound{std::move(record), std::move(value)};
      }
    });
    type.attr("fields") = schema->names();
    for (size_t i = 0; i < schema->fields.size(); ++i)
      type.def_prop_ro(schema->fields[i].c_str(), FieldGetter{i});
    bind_structs(static_cast<decltype(std::declval<T&>().fields())*>(nullptr));
  }

  nb::module_ ops_, params_;
};

std::string record_repr(const Record& record) {
  nb::list parts;
  for (size_t i = 0; i < record.values.size(); ++i)
    parts.append(nb::str("{}={!r}").format(record.schema->fields[i], record.values[i]));
  return record.schema->name + "(" + Schema::joined(parts) + ")";
}

nb::object replace_fields(nb::pointer_and_handle<Record> self, const nb::kwargs& changes) {
  nb::dict fields;
  for (size_t i = 0; i < self.p->values.size(); ++i)
    fields[self.p->schema->fields[i]] = self.p->values[i];
  fields.update(changes);
  return self.h.type()(**fields);
}

void bind_record(nb::module_& module) {
  nb::class_<Record>(module, "Record")
      .def(
          "__eq__",
          [](const Record& a, const Record& b) {
            return a.schema == b.schema && a.values.equal(b.values);
          },
          nb::is_operator())
      .def("__hash__", [](const Record& record) { return nb::hash(record.values); })
      .def("__repr__", &record_repr)
      .def("__reduce__",
           [](nb::pointer_and_handle<Record> self) {
             return nb::make_tuple(self.h.type(), self.p->values);
           })
      .def("replace", &replace_fields);
}

void bind_op_base(nb::module_& module) {
  using Sides = std::optional<std::pair<int, int>>;
  nb::class_<OpRecord, Record> type(module, "Op");
  type.def(
      "output_size",
      [](const OpRecord& self, Sides input) -> Sides {
        const MaybeSize size =
            self.op.output_size(input ? MaybeSize(Size{input->second, input->first}) : MaybeSize());
        return size ? Sides(std::pair(size->height, size->width)) : Sides();
      },
      nb::arg().none());
  const auto bind_trait = [&](const char* name, auto Traits::* trait) {
    type.def_prop_ro(name, [trait](const OpRecord& self) { return self.op.traits().*trait; });
  };
  bind_trait("is_random", &Traits::is_random);
  bind_trait("moves_pixels", &Traits::moves_pixels);
  bind_trait("warps", &Traits::warps);
  bind_trait("warps_image_only", &Traits::warps_image_only);
  bind_trait("reads_boxes", &Traits::reads_boxes);
  bind_trait("repeats_border", &Traits::repeats_border);
  bind_trait("erases", &Traits::erases);
  bind_trait("works_on_bytes", &Traits::works_on_bytes);
  bind_trait("works_on_floats", &Traits::works_on_floats);
  bind_trait("needs_batch_slot", &Traits::needs_batch_slot);
  bind_trait("remark", &Traits::remark);
}

template <class T>
T read_argument(nb::handle from, const char* expected) {
  T value{};
  try {
    FieldReader::read(from, value);
  } catch (const nb::cast_error&) {
    throw nb::type_error(nb::str("expected {}, not {!r}").format(expected, from).c_str());
  }
  return value;
}

}  // namespace

Ops read_ops(nb::handle ops) { return read_argument<Ops>(ops, "a list of ops"); }
Mix read_mix(nb::handle mix) { return read_argument<Mix>(mix, "a Mix"); }

void bind_ops(nb::module_& module) {
  bind_record(module);
  bind_op_base(module);
  Binder binder(module);
  binder.bind_table(static_cast<ops::Table*>(nullptr));
  binder.bind_structs(static_cast<Mix*>(nullptr));
}

}  // namespace stoker

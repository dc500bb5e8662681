#pragma once

#include <algorithm>
#include <string_view>

#include "base/buffer.h"
#include "jpeg/header.h"

namespace stoker::jpeg {

// Reads header fields, declining the file instead of passing the end.
class Cursor {
 public:
  explicit Cursor(Bytes bytes, bool big_endian = true) : rest_(bytes), big_endian_(big_endian) {}

  Bytes rest() const { return rest_; }
  bool empty() const { return rest_.empty(); }

  Bytes take(size_t count) {
    if (count > rest_.size()) throw Declined{"damaged JPEG header"};
    const Bytes taken = rest_.first(count);
    rest_ = rest_.subspan(count);
    return taken;
  }

  // Passes over `text` if that is what comes next.
  bool skip(std::string_view text) {
    const std::string_view rest(reinterpret_cast<const char*>(rest_.data()), rest_.size());
    if (!rest.starts_with(text)) return false;
    take(text.size());
    return true;
  }

  int byte() { return take(1)[0]; }

  int word() {
    const Bytes b = take(2);
    return big_endian_ ? b[0] << 8 | b[1] : b[1] << 8 | b[0];
  }

  uint32_t long_word() {
    const uint32_t first = word(), second = word();
    return big_endian_ ? first << 16 | second : second << 16 | first;
  }

 private:
  Bytes rest_;
  bool big_endian_;
};

}  // namespace stoker::jpeg

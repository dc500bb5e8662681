#include "jpeg/code.h"

#include <algorithm>

namespace stoker::jpeg {

Code make_code(CodeSpec spec, bool dc) {
  Code code{.limits = {}, .offsets = {}, .symbols = spec.symbols.data()};
  int next = 0, assigned = 0;
  for (int length = 1; length <= kMaxCodeLength; ++length) {
    code.offsets[length] = assigned - next;
    next += spec.counts[length - 1];
    assigned += spec.counts[length - 1];
    if (next >= 1 << length) throw Declined{"damaged Huffman table"};  // All ones is reserved.
    code.limits[length] = next << (kMaxCodeLength - length);
    next *= 2;
  }
  code.limits.back() = INT32_MAX;
  if (dc && std::ranges::any_of(spec.symbols, [](int symbol) { return symbol > 15; })) {
    throw Declined{"damaged Huffman table"};
  }
  return code;
}

void TabledCode::build(CodeSpec spec, bool dc) {
  code = make_code(spec, dc);
  auto next = symbols.begin();
  const uint8_t* value = spec.symbols.data();
  for (uint8_t length = 1; length <= kKeyBits; ++length) {
    for (int i = 0; i < spec.counts[length - 1]; ++i)
      next = std::fill_n(next, 1 << (kKeyBits - length), Symbol{*value++, length});
  }
  std::fill(next, symbols.end(), Symbol{});
}

}  // namespace stoker::jpeg

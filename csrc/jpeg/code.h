#pragma once

#include <array>
#include <cstdint>

#include "jpeg/header.h"

namespace stoker::jpeg {

// A canonical Huffman code, in the form that decodes symbols of any length.
struct Code {
  // A code of length n, padded to 16 bits, is less than limits[n].
  std::array<int32_t, kMaxCodeLength + 2> limits;
  // Its symbol is symbols[code + offsets[n]].
  std::array<int32_t, kMaxCodeLength + 1> offsets;
  const uint8_t* symbols;
};

// Throws Declined if it is not valid.
Code make_code(CodeSpec spec, bool dc);

// A code with a table that gives one symbol a lookup. It is quick to build, which suits the many
// short scans of a progressive file.
struct TabledCode {
  static constexpr int kKeyBits = 9;

  struct Symbol {
    uint8_t value;
    uint8_t length;  // 0 if the code is longer than the key
  };

  void build(CodeSpec spec, bool dc);

  Code code;
  std::array<Symbol, 1 << kKeyBits> symbols;
};

}  // namespace stoker::jpeg

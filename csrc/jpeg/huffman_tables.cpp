#include "jpeg/huffman_tables.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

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

void TabledCode::build(CodeSpec spec, bool dc, int max_size) {
  code = make_code(spec, dc);
  auto next = symbols.begin();
  const uint8_t* symbol = spec.symbols.data();
  for (int length = 1, word = 0; length <= kKeyBits; ++length, word *= 2) {
    for (int i = 0; i < spec.counts[length - 1]; ++i, ++word, ++symbol) {
      const int keys = 1 << (kKeyBits - length), size = *symbol & 15;
      const bool fits = size <= max_size && (size == 0 || keys > 1);
      next = std::fill_n(next, keys / 2,
                         fits ? Symbol::of(word, length, *symbol, dc, true) : Symbol{});
      next = std::fill_n(next, keys - keys / 2,
                         fits ? Symbol::of(word, length, *symbol, dc, false) : Symbol{});
    }
  }
  std::fill(next, symbols.end(), Symbol{});
}

namespace {

struct Symbol {
  int code;
  int length;  // of the code
  int size;    // bits of the value that follows it
  // The entries, as numbers.
  uint64_t negative, positive;
  bool can_be_first;
  bool ends_block;
  bool is_adjacent;  // It is a coefficient with no zeros before it.

  // How much of a key it needs.
  int key_bits() const { return length + (size > 0); }
};

constexpr uint64_t as_number(Entry entry) { return std::bit_cast<uint64_t>(entry); }

// Symbols in the order of their codes.
class Symbols {
 public:
  Symbols() {}

  Symbols(CodeSpec spec, bool dc) {
    constexpr int kEndPlaces = kBlockSize - HuffmanTables::kFirstEndPlace;
    for (int length = 1, code = 0; length <= kMaxCodeLength; ++length, code *= 2) {
      for (int i = 0; i < spec.counts[length - 1]; ++i, ++code, ++count_) {
        const int symbol = spec.symbols[count_], run = symbol >> 4, size = symbol & 15;
        symbols_[count_] = {.code = code,
                            .length = length,
                            .size = size,
                            .negative = as_number(Entry::of(code, length, symbol, dc, true)),
                            .positive = as_number(Entry::of(code, length, symbol, dc, false)),
                            .can_be_first = dc || (size != 0 && run < kEndPlaces),
                            .ends_block = !dc && size == 0 && run != 15,
                            .is_adjacent = size != 0 && run == 0};
      }
    }
  }

  // Those that can follow a coefficient in one entry. The place after a DC value is in its note.
  Symbols(const Symbols& all, bool after_dc) {
    for (const Symbol& symbol : all) {
      symbols_[count_] = symbol;
      count_ += symbol.ends_block || (symbol.is_adjacent && !after_dc);
    }
  }

  const Symbol* begin() const { return symbols_; }
  const Symbol* end() const { return symbols_ + count_; }
  int shortest() const { return count_ ? symbols_[0].length : kMaxCodeLength; }

 private:
  Symbol symbols_[256];
  int count_ = 0;
};

// Fills a table from its first key to its last.
class TableWriter {
 public:
  using Part = HuffmanTables::Part;

  TableWriter(Entry* entries, Part part)
      : entries_(entries),
        offset_(HuffmanTables::kOffsets[part]),
        key_bits_(HuffmanTables::kKeyBits[part]),
        max_bits_(part == Part::kLong ? kMaxLongEntryBits : kMaxEntryBits),
        first_long_key_(part == Part::kBody || part == Part::kEnd
                            ? (1 << key_bits_) - (1 << (key_bits_ - HuffmanTables::kLongOnes))
                            : INT32_MAX),
        next_(HuffmanTables::kFirstKeys[part]) {}

  void write(const Symbols& symbols, const Symbols& seconds) {
    for (const Symbol& symbol : symbols) {
      const int spare = key_bits_ - symbol.length;
      if (spare < 0) break;
      const int start = symbol.code << spare, end = start + (1 << spare);
      if (start < next_) {
        if (end > next_) leave_out(end);
      } else if (symbol.can_be_first && spare - symbol.size >= seconds.shortest()) {
        for (int raw = 0; raw < 1 << symbol.size; ++raw) {
          write_pairs(raw < (1 << symbol.size) / 2 ? symbol.negative : symbol.positive,
                      symbol.code << symbol.size | raw, spare - symbol.size, seconds);
        }
      } else if (symbol.key_bits() <= key_bits_ && symbol.length + symbol.size <= max_bits_) {
        fill(symbol.negative, (start + end) / 2);
        fill(symbol.positive, end);
      } else {
        leave_out(end);
      }
    }
    leave_out(1 << key_bits_);
  }

 private:
  // Writes the entries of all keys that start with the bits `known`, which `first` decodes.
  void write_pairs(uint64_t first, uint32_t known, int room, const Symbols& seconds) {
    const int start = next_;
    // The first value moves into the addend. The fields of the two entries then add up.
    const uint64_t base = first + (uint64_t{known} << 32);
    for (const Symbol& second : seconds) {
      const int spare = room - second.length, length = second.length + second.size;
      if (spare < 0) break;
      if (second.key_bits() > room || key_bits_ - room + length > max_bits_) continue;
      const int shift = second.ends_block ? 0 : 16;
      const uint64_t fields = (second.ends_block ? base & ~(uint64_t{63} << Entry::kAdvance)
                                                 : base + (1 << Entry::kIsPair));
      const auto joined = [&](uint64_t entry) {
        const uint32_t addend = (static_cast<uint32_t>(entry >> 32) - (known << length)) << shift;
        return fields + static_cast<uint32_t>(entry) - 32 + (uint64_t{addend} << 32);
      };
      fill(first, start + (second.code << spare));
      fill(joined(second.negative), next_ + (1 << spare) / 2);
      fill(joined(second.positive), start + ((second.code + 1) << spare));
    }
    fill(first, start + (1 << room));
  }

  void leave_out(int end) {
    fill(Entry::kMissing, std::clamp(first_long_key_, next_, end));
    fill(Entry::kLong, end);
  }

  // Most runs are short. Always writing eight avoids a badly predicted loop; the next run mends it.
  void fill(uint64_t entry, int end) {
    int at = std::exchange(next_, end);
    do {
      void* const to = entries_ + (offset_ + at);
      for (int i = 0; i < 8; ++i) std::memcpy(static_cast<char*>(to) + 8 * i, &entry, 8);
    } while ((at += 8) < end);
  }

  Entry* entries_;
  int offset_;
  int key_bits_;
  int max_bits_;
  int first_long_key_;
  int next_;
};

}  // namespace

void HuffmanTables::build(const Header& header) {
  entries_[0] = {Entry::kLong, 0};
  for (int c = 0; c < header.component_count; ++c) {
    const Component& component = header.components[c];
    const bool shared = c > 0 && component.dc.counts == header.components[c - 1].dc.counts &&
                        component.ac.counts == header.components[c - 1].ac.counts;
    slots_[c] = c == 0 ? 0 : slots_[c - 1] + !shared;
    if (!shared) build_slot(slots_[c], component);
  }
}

void HuffmanTables::build_slot(int slot, const Component& component) {
  codes_[slot] = {make_code(component.ac, false), make_code(component.dc, true)};
  wanted_.clear();
  for (const CodeSpec& spec : {component.dc, component.ac}) {
    wanted_.insert(wanted_.end(), spec.counts, spec.counts + kMaxCodeLength);
    wanted_.insert(wanted_.end(), spec.symbols.begin(), spec.symbols.end());
  }
  if (wanted_ == built_from_[slot]) return;
  wanted_.swap(built_from_[slot]);

  const Symbols dc(component.dc, true), ac(component.ac, false), none;
  Entry* const entries = entries_ + (slot << kSlotBits);
  TableWriter(entries, kStart).write(dc, Symbols(ac, true));
  TableWriter(entries, kBody).write(ac, Symbols(ac, false));
  TableWriter(entries, kEnd).write(ac, none);
  TableWriter(entries, kLong).write(ac, none);
}

}  // namespace stoker::jpeg

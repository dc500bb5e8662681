#include "jpeg/huffman_tables.h"

#include <algorithm>
#include <cstring>
#include <limits>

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

namespace {

constexpr int kLongestKey = std::ranges::max(HuffmanTables::kKeyBits);

struct Symbol {
  int code;
  int length;  // of the code
  int size;    // bits of the value that follows it
  int advance;
  bool is_coefficient;
  bool ends_block;
};

// The symbols that can fit a key, in the order of their codes.
class ShortSymbols {
 public:
  ShortSymbols(CodeSpec spec, bool dc) {
    int code = 0;
    for (int length = 1; length <= kLongestKey; ++length, code *= 2) {
      for (int i = 0; i < spec.counts[length - 1]; ++i, ++code, ++count_) {
        const int run = spec.symbols[count_] >> 4, size = spec.symbols[count_] & 15;
        const bool is_coefficient = dc || size != 0;
        const bool ends_block = !is_coefficient && run != 15;
        symbols_[count_] = {code,           length,    size, ends_block ? 1 : run + 1,
                            is_coefficient, ends_block};
      }
    }
  }

  const Symbol* begin() const { return symbols_; }
  const Symbol* end() const { return symbols_ + count_; }
  int shortest() const { return count_ ? symbols_[0].length : kMaxCodeLength; }

 private:
  Symbol symbols_[256];
  int count_ = 0;
};

// The leading coefficients that the start of a key spells.
struct Prefix {
  int bits = 0;
  int length = 0;
  int advance = 0;
  uint32_t leading = 0;
  Entry alone{};  // for keys in which no further symbol fits
};

template <class T>
void fill_eight(T* to, T value) {
  using Bits = std::make_unsigned_t<T>;
  const uint64_t repeated =
      static_cast<Bits>(value) * (UINT64_MAX / std::numeric_limits<Bits>::max());
  for (size_t i = 0; i < sizeof(T); ++i)
    std::memcpy(to + i * 8 / sizeof(T), &repeated, sizeof repeated);
}

// Fills a table from its first key to its last.
template <class Table>
class TableWriter {
 public:
  TableWriter(Table& table, int first, int key_bits, int leading_places,
              const ShortSymbols& followers)
      : table_(table),
        first_(first),
        next_(first),
        key_bits_(key_bits),
        leading_places_(leading_places),
        followers_(followers) {}

  // Writes the entries of all keys that start with `prefix`.
  void write(const Prefix& prefix, const ShortSymbols& symbols) {
    const int room = key_bits_ - prefix.length;
    for (const Symbol& symbol : symbols) {
      if (symbol.length > room) break;
      const int spare = room - symbol.length;
      if (can_lead(prefix, symbol, spare)) {
        write_as_leading(prefix, symbol);
      } else if (symbol.size == 0) {
        repeat(entry(prefix, symbol, false), 1 << spare);
      } else if (spare == 0 || prefix.length + symbol.length + symbol.size > kMaxEntryBits) {
        repeat(prefix.alone, 1 << spare);
      } else {
        repeat(entry(prefix, symbol, true), 1 << (spare - 1));
        repeat(entry(prefix, symbol, false), 1 << (spare - 1));
      }
    }
    repeat(prefix.alone, first_ + ((prefix.bits + 1) << room) - next_);
  }

 private:
  bool can_lead(const Prefix& prefix, const Symbol& symbol, int spare) const {
    return symbol.is_coefficient && prefix.advance + symbol.advance <= leading_places_ &&
           spare - symbol.size >= followers_.shortest();
  }

  void write_as_leading(const Prefix& prefix, const Symbol& symbol) {
    const int values = 1 << symbol.size;
    for (int raw = 0; raw < values; ++raw) {
      const bool negative = raw < values / 2;
      const uint32_t value = static_cast<uint16_t>(negative ? raw + 1 - values : raw);
      const int advance = prefix.advance + symbol.advance;
      write({.bits = (prefix.bits << symbol.length | symbol.code) << symbol.size | raw,
             .length = prefix.length + symbol.length + symbol.size,
             .advance = advance,
             .leading = prefix.leading | value << 16 * (advance - 1),
             .alone = entry(prefix, symbol, negative)},
            followers_);
    }
  }

  static Entry entry(const Prefix& prefix, const Symbol& symbol, bool negative) {
    const int length = prefix.length + symbol.length + symbol.size;
    const int known_bits = (prefix.bits << symbol.length | symbol.code) << symbol.size;
    return {.shift = Entry::shift_for(length, symbol.ends_block),
            .advance = static_cast<uint8_t>(prefix.advance + symbol.advance),
            .addend = static_cast<uint16_t>((negative ? 1 - (1 << symbol.size) : 0) - known_bits),
            .leading = prefix.leading};
  }

  // Most runs are short. Always writing eight avoids a badly predicted loop; the next run mends it.
  void repeat(Entry entry, int count) {
    Table& table = table_;
    int at = next_;
    const int end = next_ += count;
    do {
      fill_eight(table.shifts + at, entry.shift);
      fill_eight(table.advances + at, entry.advance);
      fill_eight(table.addends + at, entry.addend);
      fill_eight(table.leadings + at, entry.leading);
    } while ((at += 8) < end);
  }

  Table& table_;
  int first_;
  int next_;
  int key_bits_;
  int leading_places_;
  const ShortSymbols& followers_;
};

}  // namespace

void HuffmanTables::build(const Header& header) {
  for (int c = 0; c < header.component_count; ++c) {
    const Component& component = header.components[c];
    const bool shared = c > 0 && component.dc.counts == header.components[c - 1].dc.counts &&
                        component.ac.counts == header.components[c - 1].ac.counts;
    slots_[c] = shared ? slots_[c - 1] : c;
    if (!shared) build_slot(c, component);
  }
  slots_used_ = slots_[header.component_count - 1] + 1;
  lay_out_run(header);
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

  const ShortSymbols dc(component.dc, true), ac(component.ac, false);
  for (Part part : {kStart, kBody, kEnd}) {
    TableWriter writer(entries_, selector_in(slot, part), kKeyBits[part],
                       part == kEnd ? 0 : kLeadingPlaces, ac);
    writer.write({}, part == kStart ? dc : ac);
  }
}

void HuffmanTables::lay_out_run(const Header& header) {
  int in_mcu = 0;
  for (int block = kRunBlocks - 1; block >= 0; --block) {
    in_mcu = (in_mcu == 0 ? header.mcu_blocks : in_mcu) - 1;
    const int component = run_components_[block] = header.block_component[in_mcu];
    Selector* places = &run_selectors_[block * kBlockSize];
    std::fill_n(places, kBlockSize, selector(component, kBody));
    std::fill(places + kFirstEndPlace, places + kBlockSize, selector(component, kEnd));
    places[0] = selector(component, kStart);
  }
  std::fill_n(&run_selectors_[kRunEnd], kBlockSize, kEmptyTable);
}

}  // namespace stoker::jpeg

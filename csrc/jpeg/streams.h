#pragma once

#include <bit>

#include "jpeg/block_memory.h"
#include "jpeg/huffman_tables.h"
#include "simd/kernels.h"
#include "simd/portability.h"

// Huffman decoding of a sequential file, as many bit streams at once. lockstep-inl.h has the
// kernel.

namespace stoker::jpeg {

// Some whole MCUs of one stream. Their blocks must be zero. Each gets its AC coefficients, and its
// note the rest.
struct Run {
  uint32_t bit;
  int first_block;
  int blocks;
};

// The streams that are being decoded, each in the middle of a run.
struct Streams {
  static constexpr int kMost = 24;

  const Header& header;
  const HuffmanTables& tables;
  const uint8_t* bits;
  const BlockMemory& memory;

  bool notes_bits;  // If not, notes have only the DC differences.

  int count = 0;
  uint32_t bit[kMost] = {};
  // The offsets in the memory of the next coefficient, and of the end of the run.
  int32_t place[kMost] = {};
  int32_t end[kMost] = {};
};

// Decodes the runs that `source` gives. That has:
//
//   Stream                           what it keeps for a stream, with the current Run as `run`
//   start(stream)                    sets up a new stream, or returns false if there is none left
//   go_on(stream, bit, places_left)  sets up the stream's next run, or returns false
//
// `places_left` is 0 after a sound run, more if the bits at `bit` are no code, and less if the last
// block was too long. After any block that is too long, the next has no note.
//
// Whatever the bits are, it writes only a run's blocks, the one after them, and their notes. It
// reads at most kMaxBlockBytes for each block.
template <class Source>
void decode_streams(const Kernels& kernels, Streams streams, Source& source) {
  typename Source::Stream own[Streams::kMost];
  const auto begin_run = [&](int i) {
    const Run& run = own[i].run;
    streams.bit[i] = run.bit;
    streams.place[i] = streams.memory.offset_of(run.first_block);
    streams.end[i] = streams.memory.offset_of(run.first_block + run.blocks);
  };
  while (streams.count < Streams::kMost && source.start(own[streams.count]))
    begin_run(streams.count++);
  while (streams.count > 0) {
    // Going down, a stream that is moved into a free position has already been served.
    for (uint32_t stopped = kernels.step_streams(streams); stopped != 0;) {
      const int i = std::bit_width(stopped) - 1;
      stopped ^= 1u << i;
      if (source.go_on(own[i], streams.bit[i], streams.end[i] - streams.place[i]) ||
          source.start(own[i])) {
        begin_run(i);
        continue;
      }
      const int last = --streams.count;
      own[i] = own[last];
      streams.bit[i] = streams.bit[last];
      streams.place[i] = streams.place[last];
      streams.end[i] = streams.end[last];
      streams.end[last] = 0;
    }
  }
}

// Calls `visit(component)` for each block of some MCUs. The usual kinds of MCU are unrolled.
template <class Visit>
STOKER_INLINE void for_each_block(const Header& header, int mcus, Visit visit) {
  const auto visit_all = [&](auto luma, auto chroma) {
    for (int mcu = 0; mcu < mcus; ++mcu) {
      for (int i = 0; i < luma; ++i) visit(0);
      for (int i = 0; i < chroma; ++i) visit(1);
      for (int i = 0; i < chroma; ++i) visit(2);
    }
  };
  const int luma = header.components[0].block_count(), chroma = (header.mcu_blocks - luma) / 2;
  constexpr std::integral_constant<int, 1> kOne;
  if (luma == 1 && chroma == 1) return visit_all(kOne, kOne);
  if (luma == 4 && chroma == 1) return visit_all(std::integral_constant<int, 4>(), kOne);
  visit_all(luma, chroma);
}

}  // namespace stoker::jpeg

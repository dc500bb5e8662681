#pragma once

#include <cstring>

#include "base/crc32.h"
#include "cache/checksums.h"
#include "cache/index_store.h"
#include "codecs/decoder.h"
#include "jpeg/file_bands.h"
#include "jpeg/packed.h"
#include "jpeg/window_reader.h"

namespace stoker {

// Decodes sequential and progressive JPEG files with the parts in jpeg/.
//
// The first read of a file checks all of it and builds a seek index, in the pass that decodes its
// window. Later reads find the index by the file's digest, and decode only the blocks under theirs.
class JpegDecoder final : public Decoder, private RowReader {
 public:
  static constexpr const char* kFormat = "JPEG";
  static bool probe(Bytes file) { return starts_with(file, "\xFF\xD8\xFF"); }

  explicit JpegDecoder(DecoderContext& context)
      : context_(context),
        sequential_(header_, context.kernels, index_),
        progressive_(header_, context.kernels, index_),
        packed_(context.kernels),
        reader_(context.kernels, context.clock) {}

  ImageInfo open(const Encoded& encoded, bool wants_orientation) override {
    context_.clock.enter(kTables);
    encoded_ = encoded;
    bands_ = indexing_ = nullptr;
    header_ = jpeg::parse_header(encoded.file);
    orientation_ = wants_orientation ? header_.metadata.orientation() : 1;
    return {header_.size, header_.component_count, orientation_};
  }

  RowReader& rows(Box window) override {
    reader_.open(bands(), window);
    rows_left_ = window.y.size();
    return *this;
  }

  FileInfo describe() const override {
    const jpeg::Metadata& metadata = header_.metadata;
    if (metadata.has_more_pictures) throw Declined{"JPEG with several pictures"};
    const bool has_metadata = metadata.exif_segments > 0 || metadata.xmp.data();
    FileInfo info{header_.size, header_.component_count, has_metadata, 0};
    try {
      info.orientation = metadata.orientation();
    } catch (const Declined&) {
    }
    return info;
  }

  void check() override {
    bands();
    finish_index();
  }

  bool verifies_checksum() const override { return true; }

  Bytes repack() override {
    jpeg::Bands& from = bands();
    context_.clock.enter(kHuffman);
    const Bytes coefficients = packer_.pack(from, orientation_);
    finish_index();
    open_repacked(coefficients);  // They are quicker to read than the file.
    return coefficients;
  }

  ImageInfo open_repacked(Bytes coefficients) override {
    orientation_ = packed_.read(coefficients);
    indexing_ = nullptr;
    bands_ = &packed_;
    return {packed_.header().size, packed_.header().component_count, orientation_};
  }

  // A stored index is a checksum of the file and the index together, and then the index.
  std::vector<uint8_t> index_to_store() override {
    jpeg::IndexedBands& bands = prepared_bands();
    if (!lay_out_index()) return {};
    bands.start_index();
    bands.finish_index();
    const Bytes index = index_.bytes();
    const Digest checksum =
        index_checksum(context_.kernels, context_.kernels.digest(encoded_.file), index);
    std::vector<uint8_t> stored(sizeof checksum + index.size());
    std::memcpy(stored.data(), &checksum, sizeof checksum);
    std::ranges::copy(index, stored.begin() + sizeof checksum);
    return stored;
  }

 private:
  int channels() const override { return reader_.channels(); }

  void read(Image rows) override {
    reader_.read(rows);
    if ((rows_left_ -= rows.size.height) == 0) finish_index();
  }

  // Returns the coefficients of the open image. The first call finds or starts its index, and so
  // does a call after a first read that failed or was left unfinished.
  jpeg::Bands& bands() {
    if (!bands_ || indexing_) {
      bands_ = indexing_ = nullptr;
      jpeg::IndexedBands& indexed = prepared_bands();
      find_or_start_index(indexed);
      bands_ = &indexed;
    }
    return *bands_;
  }

  jpeg::IndexedBands& prepared_bands() {
    context_.clock.enter(kTables);
    jpeg::IndexedBands* bands = &sequential_;
    if (header_.is_progressive()) bands = &progressive_;
    bands->prepare();
    return *bands;
  }

  // Returns false if the index would be too large a share of the file to be kept. Such a file is
  // small, and so quick to index again. The whole store stays under 4% of the files' bytes.
  bool lay_out_index() {
    const size_t share = encoded_.file.size() * 39 / 1000;
    const size_t allowance = share - std::min(share, IndexStore::kOverhead);
    index_.lay_out(header_, allowance);
    return index_.bytes().size() <= allowance;
  }

  void find_or_start_index(jpeg::IndexedBands& bands) {
    context_.clock.enter(kLookUp);
    store_ = lay_out_index() ? context_.index_store : nullptr;
    if (store_) digest_ = context_.kernels.digest(encoded_.file);
    if (store_ && (load_stored_index(digest_) || store_->load(digest_, index_.bytes()))) {
      ++context_.counters.index_hits;
      return;
    }
    context_.clock.enter(kIndex);
    // Content that has an index has been checked before, so only new content needs this.
    if (encoded_.checksum && crc32(encoded_.file) != *encoded_.checksum)
      throw Declined{"wrong checksum"};
    bands.start_index();
    indexing_ = &bands;
  }

  // Goes through the rest of a file that has no index yet, and saves the index.
  void finish_index() {
    if (!indexing_) return;
    context_.clock.enter(kIndex);
    indexing_->finish_index();
    indexing_ = nullptr;
    ++context_.counters.index_misses;
    if (store_) store_->save(digest_, index_.bytes());
  }

  bool load_stored_index(Digest file) {
    const Bytes stored = encoded_.stored_index;
    const std::span<uint8_t> index = index_.bytes();
    Digest checksum;
    if (stored.size() != sizeof checksum + index.size()) return false;
    std::memcpy(&checksum, stored.data(), sizeof checksum);
    std::ranges::copy(stored.subspan(sizeof checksum), index.begin());
    return checksum == index_checksum(context_.kernels, file, index);
  }

  DecoderContext& context_;
  Encoded encoded_;
  jpeg::Header header_;
  int orientation_ = 1;
  jpeg::SeekIndex index_;
  jpeg::SequentialBands sequential_;
  jpeg::ProgressiveBands progressive_;
  jpeg::PackedBands packed_;
  jpeg::Bands* bands_ = nullptr;  // One of those three, once the open image is ready to be read.
  jpeg::IndexedBands* indexing_ = nullptr;  // The same, until they have finished the index.
  IndexStore* store_ = nullptr;             // It is null if the index is not to be kept.
  Digest digest_{};
  int rows_left_ = 0;
  jpeg::Packer packer_;
  jpeg::WindowReader reader_;
};

}  // namespace stoker

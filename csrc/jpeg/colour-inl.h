// libjpeg's "fancy" chroma upsampling and its YCbCr conversion, bit for bit, a row at a time.

// Three parts of the near row to one of the far one, times kScale.
template <int kHalf, int kScale>
STOKER_INLINE Vec blend_rows(const uint8_t* near, const uint8_t* far) {
  return dot(pair_bytes<kHalf>(load(near), load(far)), ByteWeights(3 * kScale, kScale));
}

template <int kHalf>
STOKER_INLINE Vec blend_with_neighbour(const uint8_t* near, const uint8_t* far, int side,
                                       Vec bias) {
  const Vec own = blend_rows<kHalf, 3>(near, far);
  const Vec neighbour = blend_rows<kHalf, 1>(near + side, far + side);
  return shift_right16<4>(add16(add16(own, neighbour), bias));
}

// Doubles the width of `count` samples, reading one more on each side. `far` is the second nearest
// row where the height doubles too, and null where it does not.
void upsample_across(const uint8_t* near, const uint8_t* far, int count, uint8_t* to) {
  const Vec left_bias = splat16(far ? 8 : 4), right_bias = splat16(far ? 7 : 8);
  if (!far) far = near;
  for (int x = 0; x < count; x += kVectorBytes) {
    const Vec left = pack_bytes(blend_with_neighbour<0>(near + x, far + x, -1, left_bias),
                                blend_with_neighbour<1>(near + x, far + x, -1, left_bias));
    const Vec right = pack_bytes(blend_with_neighbour<0>(near + x, far + x, 1, right_bias),
                                 blend_with_neighbour<1>(near + x, far + x, 1, right_bias));
    store_interleaved(to + 2 * x, left, right);
  }
}

// Makes the upper or the lower of the two rows that `near` stands for.
void upsample_down(const uint8_t* near, const uint8_t* far, bool lower, int count, uint8_t* to) {
  const Vec bias = splat16(lower ? 2 : 1);
  for (int x = 0; x < count; x += kVectorBytes) {
    store(to + x, pack_bytes(shift_right16<2>(add16(blend_rows<0, 1>(near + x, far + x), bias)),
                             shift_right16<2>(add16(blend_rows<1, 1>(near + x, far + x), bias))));
  }
}

struct RgbWords {
  Vec red, green, blue;
};

// Factors above one half are split into whole and fractional parts, so that they fit words:
// 1.402 = 1 + 0.402, 1.772 = 2 - 0.228 and -0.71414 = -1 + 0.28586.
template <int kHalf>
STOKER_INLINE RgbWords convert_half(Vec y_bytes, Vec cb_bytes, Vec cr_bytes) {
  const Vec y = widen<kHalf>(y_bytes);
  const Vec cb = subtract16(widen<kHalf>(cb_bytes), splat16(128));
  const Vec cr = subtract16(widen<kHalf>(cr_bytes), splat16(128));
  const Sums green = add_dot(splat_sums(1 << 15), pair_words(cb, cr), {-22554, 18734});
  return {add16(add16(y, cr), scale16(cr, 13173)), add16(subtract16(y, cr), narrow<16>(green)),
          add16(add16(y, add16(cb, cb)), scale16(cb, -7471))};
}

void ycc_to_rgb(const uint8_t* y, const uint8_t* cb, const uint8_t* cr, Image row) {
  for (int x = 0; x < row.size.width; x += kVectorBytes) {
    const Vec luma = load(y + x), blue = load(cb + x), red = load(cr + x);
    const RgbWords a = convert_half<0>(luma, blue, red), b = convert_half<1>(luma, blue, red);
    store(row.line(0, 0) + x, pack_bytes(a.red, b.red));
    store(row.line(0, 1) + x, pack_bytes(a.green, b.green));
    store(row.line(0, 2) + x, pack_bytes(a.blue, b.blue));
  }
}

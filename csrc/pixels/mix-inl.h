// MixUp's weighted sum of two images.

template <class Items>
void mix_items_as(const void* partner, double share, size_t count, void* image) {
  using Stored = typename Items::Stored;
  const auto own = static_cast<typename Items::Real>(share);
  const auto other = static_cast<typename Items::Real>(1 - share);
  const Stored* const __restrict from = static_cast<const Stored*>(partner);
  Stored* const __restrict to = static_cast<Stored*>(image);
  for (size_t i = 0; i < count; ++i)
    to[i] = Items::write(Items::read(to[i]) * own + Items::read(from[i]) * other);
}

// `share` of the image stays.
void mix_items(ItemType type, const void* partner, double share, size_t count, void* image) {
  const auto mix = with_items(type, [](auto items) { return mix_items_as<decltype(items)>; });
  mix(partner, share, count, image);
}

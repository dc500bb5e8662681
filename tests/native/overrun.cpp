// Writes one byte of a Buffer that has been reused for less than it was allocated for.
//
// Usage: overrun OFFSET
// The offset counts from the end of the margin, so under AddressSanitizer -1 passes and 0 fails.

#include <cstdlib>

#include "base/buffer.h"

int main(int, char** arguments) {
  using Buffer = stoker::Buffer<uint8_t>;
  constexpr int kLarge = 100'000, kSmall = 1001;
  Buffer buffer;
  buffer.reserve(kLarge);
  volatile uint8_t* const small = buffer.reserve(kSmall);
  small[kSmall + Buffer::kMargin + std::atoi(arguments[1])] = 1;
  volatile uint8_t* const large = buffer.reserve(kLarge);
  large[kLarge + Buffer::kMargin - 1] = 1;
}

"""Sound JPEGs that no encoder would write: any Huffman code, any sampling, any symbols."""

import itertools
import struct

# Of luma and of chroma, as the frame header has them.
_SAMPLINGS = [(0x11, 0x11), (0x21, 0x11), (0x12, 0x11), (0x22, 0x11), (0x22, 0x21), (0x22, 0x12)]
_SAMPLINGS += [(0x21, 0x21), (0x12, 0x12)]
_SIXTEEN_ZEROS = 0xF0


def segment(marker, payload):
    return struct.pack(">BBH", 0xFF, marker, len(payload) + 2) + payload


def odd_jpeg(rng):
    width, height = rng.choice([(40, 40), (40, 40), (300, 9), (9, 200)])
    width, height = rng.randint(1, width), rng.randint(1, height)
    luma, chroma = rng.choice(_SAMPLINGS)
    samplings = rng.choice([[luma], *[[luma, chroma, chroma]] * 4])
    codes = [_codes(rng) for _ in range(rng.randint(1, len(samplings)))]
    slots = [rng.randrange(len(codes)) for _ in samplings]
    interval = rng.choice([0, 0, 1, 2, 7])

    sides = (luma >> 4, luma & 15) if len(samplings) > 1 else (1, 1)
    counts = [(s >> 4) * (s & 15) for s in samplings] if len(samplings) > 1 else [1]
    blocks = [c for c, count in enumerate(counts) for _ in range(count)]
    mcus = -(-width // (8 * sides[0])) * -(-height // (8 * sides[1]))

    frame = struct.pack(">BHHB", 8, height, width, len(samplings))
    frame += b"".join(bytes([c + 1, sampling, 0]) for c, sampling in enumerate(samplings))
    scan = bytes([len(slots), *(n for c, slot in enumerate(slots) for n in (c + 1, 17 * slot))])
    tables = b"".join(
        bytes([kind << 4 | slot]) + _table(code)
        for slot, pair in enumerate(codes)
        for kind, code in enumerate(pair)
    )
    parts = [
        b"\xff\xd8",
        segment(0xDB, _quantisers(rng)),
        segment(rng.choice([0xC0, 0xC1]), frame),
        segment(0xC4, tables),
        segment(0xDD, struct.pack(">H", interval)),
        segment(0xDA, scan + b"\0\x3f\0"),
    ]
    for number, start in enumerate(range(0, mcus, interval or mcus)):
        if number:
            parts.append(bytes([0xFF, 0xD0 + (number - 1) % 8]))
        components = blocks * min(interval or mcus, mcus - start)
        parts.append(_interval(rng, components, [codes[slot] for slot in slots]))
    return b"".join([*parts, b"\xff\xd9"])


def _quantisers(rng):
    if rng.random() < 0.2:  # Products that wrap around in 16 bits.
        return b"\x10" + struct.pack(">64H", *rng.choices([0, 1, 1, 2, 0x8000, 0xFFFF], k=64))
    return bytes([0, *rng.choices(range(1, rng.choice([2, 4, 30])), k=64)])


def _codes(rng):
    """For DC and for AC. A size of 0 ends a block after any run but 15."""
    most = rng.choice([2, 5, 8, 10, 15])
    ac = [run << 4 | size for run in range(rng.choice([1, 3, 16])) for size in range(most + 1)]
    ac = {0, 1, _SIXTEEN_ZEROS, *rng.sample(ac, rng.randint(1, min(len(ac), 200)))}
    return _code(rng, list(range(min(most, 11) + 1))), _code(rng, sorted(ac))


def _code(rng, symbols):
    """The bits of each symbol, as text."""
    rng.shuffle(symbols)
    code, word, length, eagerness = {}, 0, 1, rng.choice([0.05, 0.3, 0.8])
    for left, symbol in zip(itertools.count(len(symbols), -1), symbols):
        # What remains after this word has to hold the other symbols, and the word of all ones.
        while length < 16 and (
            ((1 << length) - word - 1) << (16 - length) < left or rng.random() < eagerness
        ):
            word, length = 2 * word, length + 1
        code[symbol] = f"{word:0{length}b}"
        word += 1
    return code


def _table(code):
    lengths = [len(bits) for bits in code.values()]
    return bytes([*map(lengths.count, range(1, 17)), *code])


def _interval(rng, components, codes):
    bits, levels, symbols = [], [0, 0, 0], rng.choice([2, 8, 64])
    for component in components:
        dc, ac = codes[component]
        size = rng.choice(list(dc))
        step = rng.randrange(1 << size >> 1, 1 << size) * (-1 if levels[component] > 0 else 1)
        levels[component] += step
        bits += dc[size], _value(step + (step < 0) * ((1 << size) - 1), size)
        bits += _block(rng, ac, rng.randint(0, symbols))
    text = "".join(bits)
    text += "1" * (-len(text) % 8)
    return int(text, 2).to_bytes(len(text) // 8, "big").replace(b"\xff", b"\xff\0")


def _block(rng, code, count):
    place = 0
    for symbol in rng.choices(list(code), k=count):
        run, size = symbol >> 4, symbol & 15
        if size == 0 and symbol != _SIXTEEN_ZEROS:
            yield code[symbol]
            return
        if place + run < 63:
            yield code[symbol] + _value(rng.getrandbits(size), size)
            if (place := place + run + 1) == 63:
                return
    yield code[0]


def _value(number, size):
    return f"{number:0{size}b}" if size else ""

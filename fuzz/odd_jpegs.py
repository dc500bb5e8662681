"""Sound JPEGs that no encoder would write: any Huffman code, sampling, symbols and scans."""

import struct

from fuzz import odd_scans

# Of luma and of chroma, as the frame header has them.
_SAMPLINGS = [(0x11, 0x11), (0x21, 0x11), (0x12, 0x11), (0x22, 0x11), (0x22, 0x21), (0x22, 0x12)]
_SAMPLINGS += [(0x21, 0x21), (0x12, 0x12)]


def segment(marker, payload):
    return struct.pack(">BBH", 0xFF, marker, len(payload) + 2) + payload


def odd_jpeg(rng, size=None, progressive_share=0.5):
    frame, is_progressive = _Frame(rng, size), rng.random() < progressive_share
    scans = _progressive_scans(rng, frame) if is_progressive else [_sequential_scan(rng, frame)]
    marker = 0xC2 if is_progressive else rng.choice([0xC0, 0xC1])
    head = b"\xff\xd8" + segment(0xDB, _quantisers(rng)) + segment(marker, frame.header())
    return head + b"".join(scans) + b"\xff\xd9"


class _Frame:
    def __init__(self, rng, size):
        width, height = rng.choice([(40, 40), (40, 40), (200, 9), (9, 150)])
        self.width, self.height = size or (rng.randint(1, width), rng.randint(1, height))
        luma, chroma = rng.choice(_SAMPLINGS)
        self.samplings = rng.choice([[luma], *[[luma, chroma, chroma]] * 4])
        self.components = range(len(self.samplings))

    def header(self):
        head = struct.pack(">BHHB", 8, self.height, self.width, len(self.samplings))
        return head + b"".join(bytes([c + 1, self.samplings[c], 0]) for c in self.components)

    def units(self, components):
        """What a restart interval counts. Each lists the component of each of its blocks."""
        across, down = divmod(self.samplings[0], 16)
        sides = [divmod(self.samplings[c], 16) for c in components]
        own = sides[0] if len(components) == 1 else (1, 1)
        count = -(-self.width * own[0] // (8 * across)) * -(-self.height * own[1] // (8 * down))
        blocks = [c for c, (x, y) in zip(components, sides, strict=True) for _ in range(x * y)]
        return [components if len(components) == 1 else blocks] * count


def _quantisers(rng):
    if rng.random() < 0.2:  # Products that wrap around in 16 bits.
        return b"\x10" + struct.pack(">64H", *rng.choices([0, 1, 1, 2, 0x8000, 0xFFFF], k=64))
    return bytes([0, *rng.choices(range(1, rng.choice([2, 4, 30])), k=64)])


def _sequential_scan(rng, frame):
    most = rng.choice([2, 5, 8, 10, 15])
    codes = [(odd_scans.dc_code(rng, most), odd_scans.ac_code(rng, most)) for _ in frame.components]
    slots = {c: rng.randint(0, c) for c in frame.components}
    tables = {kind << 4 | slot: codes[slot][kind] for slot in slots.values() for kind in range(2)}

    def block(writer, component, _):
        dc, ac = codes[slots[component]]
        writer.dc(dc, component)
        writer.ac(ac, range(1, 64), set(), has_runs=False)

    return _scan(rng, frame, slots, tables, b"\0\x3f\0", block)


def _progressive_scans(rng, frame):
    """Each chain is the scans of some places, from the top bits down. Chains take turns."""
    everything, nonzero = list(frame.components), {}
    groups = rng.choice([[everything], [everything[:1], everything[1:]], [[c] for c in everything]])
    chains = [_chain(rng, group, range(1)) for group in groups if group]
    yield from (_progressive_scan(rng, frame, nonzero, *chain.pop()) for chain in chains)
    for c in everything:
        cuts = sorted({1, 64, *rng.sample(range(1, 64), rng.randint(0, 2))})
        chains += [_chain(rng, [c], places) for places in map(range, cuts, cuts[1:])]
    while chains := [chain for chain in chains if chain]:
        yield _progressive_scan(rng, frame, nonzero, *rng.choice(chains).pop())


def _chain(rng, components, places):
    top = rng.choice([0, 0, 1, 2, 3])
    return [(components, places, bit, bit < top) for bit in range(top + 1)]


def _progressive_scan(rng, frame, nonzero, components, places, low_bit, refines):
    most = 1 if refines else rng.choice([2, 4, 7, 11 - low_bit])
    code = (odd_scans.ac_code if places.start else odd_scans.dc_code)(rng, most)

    def block(writer, component, number):
        if places.start:
            write = writer.refine_ac if refines else writer.ac
            write(code, places, nonzero.setdefault((component, number), set()))
        elif refines:
            writer.noise(1)
        else:
            writer.dc(code, component)

    tail = bytes([places.start, places.stop - 1, refines * (low_bit + 1) << 4 | low_bit])
    tables = {bool(places.start) << 4: code}
    return _scan(rng, frame, dict.fromkeys(components, 0), tables, tail, block)


def _scan(rng, frame, slots, tables, tail, block):
    units, interval = frame.units(list(slots)), rng.choice([0, 0, 0, 1, 2, 7])
    members = bytes(n for c, slot in slots.items() for n in (c + 1, 0x11 * slot))
    parts = [
        segment(0xC4, b"".join(bytes([key]) + odd_scans.table(tables[key]) for key in tables)),
        segment(0xDD, struct.pack(">H", interval)),
        segment(0xDA, bytes([len(slots)]) + members + tail),
    ]
    writer = odd_scans.Writer(rng)
    for number, unit in enumerate(units):
        if interval and number and number % interval == 0:
            parts += writer.stuffed(), bytes([0xFF, 0xD0 + (number // interval - 1) % 8])
            writer = odd_scans.Writer(rng)
        for component in unit:
            block(writer, component, number)
    return b"".join(parts) + writer.stuffed()

"""Changes to bytes that know no format, for runs without libFuzzer."""

_NUMBERS = (0, 1, 0x7F, 0xFF, 0x7FFF, 0xFFFF, 0x7FFFFFFF, 0xFFFFFFFF, 1 << 40, (1 << 64) - 1)


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        # Pages and blocks are mostly padding.
        tries = [rng.randrange(len(data) or 1) for _ in range(8)]
        at = next((at for at in tries if data[at : at + 1] > b"\0"), tries[0])
        number = rng.choice(_NUMBERS)
        number = number.to_bytes(-(-number.bit_length() // 8) or 1, rng.choice(["little", "big"]))
        flipped = bytes(byte ^ 1 << rng.randrange(8) for byte in data[at : at + 1])
        new = rng.choice(
            [flipped, flipped, rng.randbytes(1), number, b"%d" % rng.randrange(-1, 99)]
        )
        data[at : at + rng.choice([len(new)] * 6 + [0, 1, 8, len(data)])] = new
    return bytes(data)

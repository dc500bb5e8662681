"""Random Huffman codes, and random symbols in them that make sound blocks."""

import itertools

_SIXTEEN_ZEROS = 0xF0


def dc_code(rng, most_bits):
    return _code(rng, list(range(min(most_bits, 11) + 1)))


def ac_code(rng, most_bits):
    """A symbol is a run of zeros and a size. A size of 0 ends a block after any run but 15."""
    runs = range(rng.choice([1, 3, 16]))
    symbols = [run << 4 | size for run in runs for size in range(most_bits + 1)]
    some = rng.sample(symbols, rng.randint(1, min(len(symbols), rng.choice([8, 200]))))
    return _code(rng, sorted({0, 1, _SIXTEEN_ZEROS, *some}))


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


def table(code):
    lengths = [len(bits) for bits in code.values()]
    return bytes([*map(lengths.count, range(1, 17)), *code])


class Writer:
    """Of one restart interval. `nonzero` holds the places of a block that have a value."""

    def __init__(self, rng):
        self._rng = rng
        self._bits = []
        self._levels = [0, 0, 0]
        self._empty_blocks = 0
        self._most_symbols = rng.choice([2, 8, 64])
        self._ends_early = rng.random() < 0.5

    def stuffed(self):
        text = "".join(self._bits)
        text += "1" * (-len(text) % 8)
        return int(text, 2).to_bytes(len(text) // 8, "big").replace(b"\xff", b"\xff\0")

    def noise(self, count):
        return self._number(self._rng.getrandbits(count), count)

    def dc(self, code, component):
        size = self._rng.choice(list(code))
        step = self._rng.randrange(1 << size >> 1, 1 << size)
        step = -step if self._levels[component] > 0 else step
        self._levels[component] += step
        self._bits.append(code[size])
        self._number(step + (step < 0) * ((1 << size) - 1), size)

    def ac(self, code, places, nonzero, has_runs=True):
        self._block(code, list(places), nonzero, [], has_runs)

    def refine_ac(self, code, places, nonzero):
        zeros = [place for place in places if place not in nonzero]
        self._block(code, zeros, nonzero, [place for place in places if place in nonzero], True)

    def _block(self, code, zeros, nonzero, known, has_runs):
        """Runs count `zeros`. Each `known` place that is passed has a bit of its own."""
        count = 0 if self._empty_blocks else self._rng.randint(0, self._most_symbols)
        end = 0
        for symbol in self._rng.choices(list(code), k=count):
            run, size = divmod(symbol, 16)
            if size == 0 and symbol != _SIXTEEN_ZEROS:
                end = symbol
                if self._ends_early:
                    break
            elif run < len(zeros):
                place, zeros = zeros[run], zeros[run + 1 :]
                passed, known = known, [other for other in known if other > place]
                self._bits.append(code[symbol])
                self.noise(size + len(passed) - len(known))
                nonzero.update([place] if size else [])
        if (zeros or known) and not self._empty_blocks:
            self._bits.append(code[end])
            self._empty_blocks = (1 << (end >> 4)) + self.noise(end >> 4) if has_runs else 1
        self._empty_blocks -= self._empty_blocks > 0
        self.noise(len(known))

    def _number(self, value, size):
        self._bits.append(f"{value:0{size}b}" if size else "")
        return value

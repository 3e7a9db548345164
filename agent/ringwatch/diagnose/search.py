"""Finds signatures in a stream of blocks, in linear time and bounded memory."""

import itertools
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence

from ringwatch.diagnose.excerpt import COLOUR, REACH, Excerpt, rank_in
from ringwatch.diagnose.match import LogMatch, Marker, Signature
from ringwatch.diagnose.signatures import BY_KEYWORD

# Some JSON writers escape slashes, and Python's `repr` escapes quotes.
_SPELLINGS = {
    spelling.encode(): signature
    for keyword, signature in BY_KEYWORD.items()
    for spelling in (
        keyword,
        keyword.replace("/", r"\/"),
        keyword.replace("'", r"\'"),
        keyword.replace("'", r"\u0027"),
    )
}
KEYWORDS = tuple(_SPELLINGS)
_SIGNATURES = tuple(_SPELLINGS.values())

# A log may repeat a message millions of times. Its first matches are kept, and after those
# the last of each block. The numbers are for a whole job, and are shared among its files.
FIRST, MIN_FIRST, LAST = 64, 4, 4
FIRST_PER_RANK, MIN_FIRST_PER_RANK = 16_384, 72
REPEATS_PER_MATCH = 4  # PyTorch prints each rank's timeout three times, and repeats are not kept
MAX_MISSES, MARKERS_TRIED = 1024, 16
_MARGIN = REACH + max(map(len, KEYWORDS))
_COLOUR = re.compile(b"\x1b" + COLOUR)

Hit = tuple[int, int, int]  # an index into KEYWORDS, a start and an end
Finder = Callable[[bytes], Sequence[Hit]]  # gives the leftmost longest matches, in order
_Confirmed = tuple[Excerpt, dict[str, str]]


def find_plainly(text: bytes) -> list[Hit]:
    """Find the keywords in a short text. The agent uses this, since the automaton takes much memory."""
    hits = []
    for index, keyword in enumerate(KEYWORDS):
        start = -1
        while (start := text.find(keyword, start + 1)) >= 0:
            hits.append((index, start, start + len(keyword)))
    chosen: list[Hit] = []
    for hit in sorted(hits, key=lambda hit: (hit[1], -hit[2])):
        if not chosen or hit[1] >= chosen[-1][2]:
            chosen.append(hit)
    return chosen


class Search:
    """Searches one file. `among` is the job's number of files, which share the limits on kept matches."""

    def __init__(self, file: str, finder: Finder, *, among: int = 1) -> None:
        self._file = file
        self._finder = finder
        self._among = among
        self._taken: defaultdict[int, float] = defaultdict(float)
        self._missed: Counter[int] = Counter()
        self._said: set[tuple[object, ...]] = set()
        self._first: list[LogMatch] = []
        self._last: defaultdict[int, deque[LogMatch]] = defaultdict(lambda: deque(maxlen=LAST))
        self._line = 1

    def run(self, blocks: Iterable[bytes]) -> list[LogMatch]:
        for text, offset, start, end in _overlapping(blocks):
            counted = start
            selected = sorted(self._select(text, start, end), key=lambda each: each[0][1])  # by position
            for (index, position, _), first, confirmed in selected:
                self._line += text.count(b"\n", counted, position)
                counted = position
                match = LogMatch(
                    _SIGNATURES[index], self._file, self._line, offset + position, *confirmed, not first
                )
                (self._first if first else self._last[index]).append(match)
            self._line += text.count(b"\n", counted, end)
        return sorted(itertools.chain(self._first, *self._last.values()), key=lambda each: each.offset)

    def _select(self, text: bytes, start: int, end: int) -> Iterator[tuple[Hit, bool, _Confirmed]]:
        """Yield the hits to keep, each with whether it is among its keyword's first."""
        by_keyword = defaultdict(list)
        for hit in self._finder(text):
            by_keyword[hit[0]].append(hit)
        for index, hits in by_keyword.items():
            signature = _SIGNATURES[index]
            # A marker's keyword can be on every line and never be confirmed. Causes are always tried.
            if isinstance(signature.meaning, Marker) and self._missed[index] > MAX_MISSES // self._among:
                del hits[:-MARKERS_TRIED]
            waiting = deque(hits)
            room = self._room(signature)
            while waiting:
                first = self._taken[index] < room
                hit = waiting.popleft() if first else waiting.pop()
                if not start <= hit[1] < end:
                    continue
                if not (confirmed := _confirm(signature, text, hit)):
                    self._missed[index] += 1
                elif first and signature.per_rank and self._is_repeat(index, *confirmed):
                    self._taken[index] += 1 / REPEATS_PER_MATCH
                else:
                    self._taken[index] += 1
                    yield hit, first, confirmed
                    if not first:
                        break

    def _room(self, signature: Signature) -> int:
        if signature.per_rank:
            return max(FIRST_PER_RANK // self._among, MIN_FIRST_PER_RANK)
        return max(FIRST // self._among, MIN_FIRST)

    def _is_repeat(self, index: int, excerpt: Excerpt, details: dict[str, str]) -> bool:
        """Whether the same rank has said the same before."""
        said = index, (rank := rank_in(excerpt.before)), *details.values()
        is_repeat = bool(rank) and said in self._said
        self._said.add(said)
        return is_repeat


def _overlapping(blocks: Iterable[bytes]) -> Iterator[tuple[bytes, int, int, int]]:
    """Yield overlapping texts, each with its offset and the span to search. The rest is context."""
    text, offset, start = b"", 0, 0
    for block in blocks:
        text += block
        if b"\x1b" in text:
            text = _COLOUR.sub(b"", text)
        if b"\xa0" in text:  # one byte is the quickest to look for
            text = text.replace("\N{NO-BREAK SPACE}".encode(), b" ")  # from a web page
        if (end := len(text) - _MARGIN) > max(start, _MARGIN):
            yield text, offset, start, end
            text, offset, start = text[end - _MARGIN :], offset + end - _MARGIN, _MARGIN
    yield text, offset, start, len(text)


def _confirm(signature: Signature, text: bytes, hit: Hit) -> _Confirmed | None:
    excerpt = Excerpt.around(text, hit[1], hit[2])
    after = re.match(signature.after, excerpt.after)
    before = after and re.search(signature.before and rf"(?:{signature.before})\Z", excerpt.before)
    if not before or not after:
        return None
    if signature.unless_before and re.search(rf"(?:{signature.unless_before})\Z", excerpt.before):
        return None
    return excerpt, {name: value for name, value in (before.groupdict() | after.groupdict()).items() if value}

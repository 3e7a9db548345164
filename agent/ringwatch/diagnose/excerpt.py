"""The text around a keyword, cleaned of colours and escapes, and the host, rank and time in its prefixes."""

import re
from typing import NamedTuple

REACH = 512  # bytes on each side; where line breaks were lost, nothing else ends a message
QUOTED_BEFORE, QUOTED_AFTER = 160, 240

COLOUR = rb"\[[0-9;?]{,20}[A-Za-z]"
_ESCAPED_COLOUR = re.compile(r"(?:\x1b|\\x1b|\\033|#033|\^\[)" + COLOUR.decode())
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|[nrt\"'/\\])")
_ESCAPED = {"n": "\n", "r": "\n", "t": " "}
_BLANKS = re.compile(r"[^\S\n]+")
# Paddle's launcher follows a failure with the whole environment, tokens included.
_ENVIRONMENT = re.compile(r"env \{.*")


class Excerpt(NamedTuple):
    before: str
    keyword: str
    after: str

    @classmethod
    def around(cls, text: bytes, start: int, end: int) -> "Excerpt":
        before = text[max(start - REACH, 0) : start].rpartition(b"\n")[2].rpartition(b"\r")[2]
        after = text[end : end + REACH].partition(b"\n")[0].partition(b"\r")[0]
        return cls(
            _plain(before).rpartition("\n")[2], _plain(text[start:end]), _plain(after).partition("\n")[0]
        )

    def quote(self) -> str:
        before = self.before if len(self.before) <= QUOTED_BEFORE else "..." + self.before[-QUOTED_BEFORE:]
        after = _ENVIRONMENT.sub("", self.after)
        after = after if len(after) <= QUOTED_AFTER else after[:QUOTED_AFTER] + "..."
        return "".join(filter(str.isprintable, before + self.keyword + after)).strip()


def _plain(raw: bytes) -> str:
    text = raw.decode(errors="replace")  # the cut may have split a character
    if "\\" in text:
        text = _ESCAPE.sub(_unescaped, text)
    return _BLANKS.sub(" ", _ESCAPED_COLOUR.sub("", text))


def _unescaped(escape: re.Match[str]) -> str:
    """Decode one escape of JSON or of Python's `repr`."""
    code = escape[1]
    return chr(int(code[1:], 16)) if code[0] == "u" else _ESCAPED.get(code, code)


def _patterns(*patterns: str) -> tuple[re.Pattern[str], ...]:
    return tuple(map(re.compile, patterns))


_NAME = r"(?<![\w.-])([A-Za-z0-9][\w.-]*)"
# In each list the first pattern that matches wins.
_HOSTS = _patterns(
    rf"{_NAME}:\d+:\d+ \[-?\d+\] ",  # NCCL
    # Open MPI pads its pid to five digits, and UCX adds a thread. Loggers put a line number here.
    r"\[([A-Za-z][\w.-]*):(?:\d{5,}|\d+ ?:\d+(?::\d+)?)\] ",
    r"\bip=([\d.]+)\)",  # Ray
    r"\[pod/([\w.-]+)/",  # kubectl
    rf"{_NAME} kernel: ",
    r"srun: error: ([\w.-]+): ",
    r"^(\d+\.\d+\.\d+\.\d+|[a-z][\w.-]*\d): ",  # pdsh
)
_NOT_A_HOST = re.compile(
    r".*\.(?:pyx?|c|cc|cpp|cxx|cuh?|h|hpp|go|rs|sh|so[.\d]*)|python[\d.]*|(?:mlx5_|rank|epoch|step)\d+"
)
_PROCESSES = _patterns(r":(\d+):\d+ \[-?\d+\] ", r"\b[IWEF]\d{4} [\d:.]+ (\d+) \S+\] ", r"\bpid=(\d+)")
_RANKS = _patterns(
    r"\[rank[ =:]?(\d{1,7})\]",
    r"\[\d+,(\d{1,7})\]<std",  # mpirun --tag-output
    r"\bRank (\d{1,7})\]",
    r"\[default(\d{1,7})\]",
)
_RANK_IN_GROUP = _patterns(r"Rank (\d+)\]")
_SRUN_LABEL = _patterns(r"^ ?(\d{1,7}): ")
_TIME = re.compile(
    r"(?:(\d{4})-(\d\d)-|\b[IWEF](\d\d?)|\b(?:INFO|WARNING|ERROR) (\d\d)-)"
    r"(\d\d)[ T_](\d\d):(\d\d):(\d\d(?:\.\d+)?)(?:,\d+)?(Z|[+-]\d\d:?\d\d)?"
)


class Stamp(NamedTuple):
    """A time as a log gives it. glog leaves out the year, and most programs the zone."""

    year: int | None
    month: int
    day: int
    seconds: float  # since midnight
    zone: str

    @property
    def ordinal(self) -> float:
        """Seconds, comparable within a year."""
        return (self.month * 31 + self.day) * 86_400 + self.seconds


class Origin(NamedTuple):
    """Who printed a message, and when. A field is empty if no prefix gives it."""

    host: str
    process: str
    rank: str
    task: str  # Slurm's, which is a rank or a node's launcher
    time: float | None  # seconds, comparable within a year

    def same_process(self, other: "Origin") -> bool:
        if self.process and other.process:
            return (self.host, self.process) == (other.host, other.process)
        return bool(self.rank) and self.rank == other.rank


def origin_of(prefixes: str) -> Origin:
    """Read the last prefix of each kind: it is the innermost, and this line's if line breaks were lost."""
    hosts = (each for pattern in _HOSTS for each in reversed(pattern.findall(prefixes)))
    host = next((each for each in hosts if not _NOT_A_HOST.fullmatch(each)), "")
    stamp = stamp_in(prefixes)
    time = stamp.ordinal if stamp else None
    return Origin(host, _last(_PROCESSES, prefixes), rank_in(prefixes), _last(_SRUN_LABEL, prefixes), time)


def rank_in(prefixes: str) -> str:
    return _last(_RANKS, prefixes)


def rank_in_group(prefixes: str) -> str:
    """Return the number that PyTorch gives a rank within a process group."""
    return _last(_RANK_IN_GROUP, prefixes)


def _last(patterns: tuple[re.Pattern[str], ...], prefixes: str) -> str:
    return next((found[-1] for pattern in patterns if (found := pattern.findall(prefixes))), "")


def stamp_in(text: str) -> Stamp | None:
    if not (stamps := _TIME.findall(text)):
        return None
    year, *months, day, hour, minute, second, zone = stamps[-1]
    seconds = (int(hour) * 60 + int(minute)) * 60 + float(second)
    return Stamp(int(year) if year else None, int("".join(months)), int(day), seconds, zone)

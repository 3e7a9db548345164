"""Searches all the logs of a job. The agent does not import this, as its automaton takes much memory."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ahocorasick_rs import BytesAhoCorasick, Implementation, MatchKind

from ringwatch.diagnose.files import LogFile, UnreadableError, as_text, files_in
from ringwatch.diagnose.match import LogMatch
from ringwatch.diagnose.search import KEYWORDS, Search
from ringwatch.diagnose.traces import read_traces, reader_for
from ringwatch.diagnose.waiting import RankTrace

_ATTEMPT = re.compile(r"(.*/|)attempt_(\d+)/")  # torchrun's --log-dir


class JobLogs(NamedTuple):
    matches: list[LogMatch]
    traces: list[RankTrace]
    read: list[str]
    problems: dict[str, str]  # by file
    written: float  # the files' latest modification time
    is_whole: bool  # nothing was lost to a permission or to damage, so a failure cannot hide there


def read_job(paths: Sequence[str]) -> JobLogs:
    automaton = BytesAhoCorasick(KEYWORDS, MatchKind.LeftmostLongest, Implementation.DFA)
    logs = JobLogs([], [], [], {}, written=0, is_whole=True)
    files = {path: _last_attempts(files_in(path)) for path in paths}
    distinct = dict.fromkeys(file for found in files.values() for file in found)
    for path in distinct:
        log = LogFile(path)
        search = Search(log.name, automaton.find_matches_as_indexes, among=len(distinct))
        try:
            start, content = log.content()
            if reader := reader_for(start):
                logs.traces.extend(read_traces(reader, log.name, content))
            else:
                logs.matches.extend(search.run(as_text(start, content)))
        except UnreadableError as error:
            logs.problems[log.name] = str(error)
        else:
            logs.read.append(log.name)
            if log.damage:
                logs.problems[log.name] = f"{log.damage}; the part before that was read"
        logs = logs._replace(
            written=max(logs.written, log.written), is_whole=logs.is_whole and not log.damage
        )
    logs.problems.update({path: "holds no file" for path, found in files.items() if not found})
    return logs


def _last_attempts(files: list[str]) -> list[str]:
    attempts = {file: (match[1], int(match[2])) for file in files if (match := _ATTEMPT.match(file))}
    last = dict(sorted(attempts.values()))
    return [file for file in files if file not in attempts or attempts[file][1] == last[attempts[file][0]]]

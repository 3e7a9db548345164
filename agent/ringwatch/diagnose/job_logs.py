"""Searches all the logs of a job. The agent does not import this, as its automaton takes much memory."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ahocorasick_rs import BytesAhoCorasick, Implementation, MatchKind

from ringwatch.diagnose.files import LogFile, UnreadableError, files_in
from ringwatch.diagnose.match import LogMatch
from ringwatch.diagnose.search import KEYWORDS, Search

_ATTEMPT = re.compile(r"(.*/|)attempt_(\d+)/")  # torchrun's --log-dir


class JobLogs(NamedTuple):
    matches: list[LogMatch]
    read: list[str]
    problems: dict[str, str]  # by file
    is_whole: bool  # nothing was lost to a permission or to damage, so a failure cannot hide there


def read_job(paths: Sequence[str]) -> JobLogs:
    automaton = BytesAhoCorasick(KEYWORDS, MatchKind.LeftmostLongest, Implementation.DFA)
    logs = JobLogs([], [], {}, is_whole=True)
    files = {path: _last_attempts(files_in(path)) for path in paths}
    distinct = dict.fromkeys(file for found in files.values() for file in found)
    for path in distinct:
        log = LogFile(path)
        search = Search(log.name, automaton.find_matches_as_indexes, among=len(distinct))
        try:
            logs.matches.extend(search.run(log.blocks()))
        except UnreadableError as error:
            logs.problems[log.name] = str(error)
        else:
            logs.read.append(log.name)
            if log.damage:
                logs.problems[log.name] = f"{log.damage}; the part before that was read"
        if log.damage:
            logs = logs._replace(is_whole=False)
    logs.problems.update({path: "holds no file" for path, found in files.items() if not found})
    return logs


def _last_attempts(files: list[str]) -> list[str]:
    attempts = {file: (match[1], int(match[2])) for file in files if (match := _ATTEMPT.match(file))}
    last = dict(sorted(attempts.values()))
    return [file for file in files if file not in attempts or attempts[file][1] == last[attempts[file][0]]]

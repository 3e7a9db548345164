"""The node's events, bounded in size and age. They are read from memory, and written on a thread."""

import asyncio
import functools
import logging
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ringwatch.blocking import ThreadRunner, wait_for_event
from ringwatch.history.files import HistoryFiles, Rows, checkpoint_of
from ringwatch.model.catalogue.node import STATE_NOT_SAVED
from ringwatch.model.findings import Finding
from ringwatch.model.history import Checkpoint, Event, EventKind

log = logging.getLogger(__name__)

MAX_BYTES = 1536 << 10  # of all events
EVENT_OVERHEAD = 400  # the bytes that an event takes in memory, beyond its JSON
MAX_AGE = 366 * 86400
MAX_TEXT, MAX_NAME = 600, 200  # characters
DISK_TIMEOUT = 30  # a write syncs several times, and a job may keep the disk busy
SAVE_WAIT = 5
WRITE_PAUSE = 0.1  # gathers a burst of events into one write
LAZY_WRITE_INTERVAL = 300
RETRY_INTERVAL = 5


class History:
    """What has happened on this node. `Agent` owns it, and any part may record events and read them.

    No call but `save` waits for the disk.
    """

    def __init__(
        self,
        folder: Path,
        node: str = "",
        boot: str = "",
        changed: Callable[[], None] = lambda: None,
        wall: Callable[[], float] = time.time,
    ) -> None:
        self.boot = boot
        self.loaded = asyncio.Event()  # Until it is set, the past is not known.
        self.error = ""  # why the latest events are not on the disk
        self._folder, self._node, self._changed, self._wall = folder, node, changed, wall
        self._files = HistoryFiles(folder, node)
        self._threads = ThreadRunner()
        self._events: dict[int, Event] = {}  # by ID, in that order
        self.checkpoint = Checkpoint(node=node)
        self._last_id = 0
        self._bytes = Counter[tuple[str, ...]]()  # by `_topic`
        self._unsaved: set[int] = set()
        self._is_due = asyncio.Event()
        self._writing = asyncio.Lock()

    def record(self, event: Event, *, lazily: bool = False) -> Event:
        """Add an event, and return it as it is kept. It is written at once, or `lazily` within minutes."""
        self._last_id += 1
        event = replace(event, id=self._last_id, time=event.time or self._wall(), boot=self.boot)
        self._put(event := _clipped(event), lazily=lazily)
        return event

    def amend(self, number: int, *, lazily: bool = False, **fields: object) -> None:
        """Change some fields of an event, unless it has been dropped."""
        if (old := self._events.get(number)) and (new := _clipped(replace(old, **fields))) != old:
            self._put(new, lazily=lazily)

    def drop(self, number: int) -> None:
        if event := self._events.pop(number, None):
            self._bytes[_topic(event)] -= _size(event)
            self._unsaved.add(number)

    def get(self, number: int) -> Event | None:
        return self._events.get(number)

    def events(self, *kinds: EventKind) -> list[Event]:
        """Return the events of these kinds, or of all kinds, in the order of their recording."""
        return [each for each in self._events.values() if not kinds or each.kind in kinds]

    def note(self, **fields: object) -> None:
        """Change some fields of the checkpoint. It is written with the next event, or within minutes."""
        if (checkpoint := replace(self.checkpoint, **fields)) != self.checkpoint:
            self.checkpoint = checkpoint
            self._unsaved.add(checkpoint.id)

    def drop_old(self) -> None:
        """Drop the events older than MAX_AGE, up to the first younger one. Later ones had a wrong clock."""
        oldest = self._wall() - MAX_AGE
        for event in list(self._events.values()):
            if event.time >= oldest:
                return
            if not event.is_open:
                self.drop(event.id)

    def findings(self) -> list[Finding]:
        return [STATE_NOT_SAVED.found(self.error)] if self.error else []

    async def run(self) -> None:
        while not await self.load():  # noqa: ASYNC110 - no event says that a disk is back
            await asyncio.sleep(RETRY_INTERVAL)
        while True:
            await wait_for_event(self._is_due, RETRY_INTERVAL if self.error else LAZY_WRITE_INTERVAL)
            async with self._writing:
                await self._write()
            await asyncio.sleep(WRITE_PAUSE)

    async def load(self) -> bool:
        """Read the files, and return whether that worked. Events recorded meanwhile are appended."""
        try:
            rows = await self._threads.run("history", self._files.read, DISK_TIMEOUT)
        except OSError as error:
            self._set_error("read", error)
            return False
        early = self.events()
        self._events = {number: row for number, row in sorted(rows.items()) if isinstance(row, Event)}
        self._bytes.clear()
        for event in self._events.values():
            self._bytes[_topic(event)] += _size(event)
        self.checkpoint = replace(checkpoint_of(rows), node=self._node)
        self._last_id, self._unsaved, self.error = max(rows, default=0), set(), ""
        for event in early:
            self.record(event)
        self.loaded.set()
        self._is_due.set()  # to repair a file that is damaged
        self._changed()
        return True

    async def save(self, timeout: float = SAVE_WAIT) -> str:
        """Write what has been recorded. Return "" once it is on the disk, or else why it is not."""
        if not self.loaded.is_set():
            return self.error or "the history has not been read yet"
        try:
            async with asyncio.timeout(timeout), self._writing:
                await self._write()
        except TimeoutError:
            return self.error or "the disk has not answered yet"  # a slow disk is no finding
        return self.error

    async def _write(self) -> None:
        self._is_due.clear()
        changed, self._unsaved = self._unsaved, set()
        if changed:
            changed.add(self.checkpoint.id)
            self.checkpoint = replace(self.checkpoint, revision=self.checkpoint.revision + 1)
        rows: Rows = {self.checkpoint.id: self.checkpoint, **self._events}
        try:
            await self._threads.run(
                "history", functools.partial(self._files.write, rows, changed), DISK_TIMEOUT
            )
        except OSError as error:
            self._unsaved |= changed
            self._set_error("write", error)
        except asyncio.CancelledError:
            self._unsaved |= changed
            self._is_due.set()
            raise
        else:
            self._set_error("write", None)

    def _set_error(self, verb: str, error: OSError | None) -> None:
        why = error and (error.strerror or str(error) or "the disk does not answer in time")
        text = f"cannot {verb} the history in {self._folder}: {why}" if why else ""
        if text != self.error:
            self.error = text
            self._changed()

    def _put(self, event: Event, *, lazily: bool) -> None:
        if old := self._events.get(event.id):
            self._bytes[_topic(old)] -= _size(old)
        self._events[event.id] = event
        self._bytes[_topic(event)] += _size(event)
        self._unsaved.add(event.id)
        if not lazily:
            self._is_due.set()
        if self._bytes.total() > MAX_BYTES:
            self._make_room()

    def _make_room(self) -> None:
        """Drop the oldest events of the topics that take the most room, so that rare events stay."""
        droppable: dict[tuple[str, ...], list[Event]] = {}
        for event in self._events.values():
            if not event.is_open:
                droppable.setdefault(_topic(event), []).append(event)
        while droppable and self._bytes.total() > 0.95 * MAX_BYTES:
            topic = max(droppable, key=self._bytes.__getitem__)
            events = droppable[topic]
            noisiest, _ = Counter(each.device for each in events).most_common(1)[0]
            for event in [each for each in events if each.device == noisiest][: len(events) // 50 + 1]:
                events.remove(event)
                self.drop(event.id)
            if not events:
                del droppable[topic]


def _topic(event: Event) -> tuple[str, ...]:
    return event.kind, event.cause, event.severity or ""


def _size(event: Event) -> int:
    return EVENT_OVERHEAD + len(msgspec.json.encode(event))


def _clipped(event: Event) -> Event:
    """Bound the event's texts, and make them valid UTF-8, which a name from the kernel need not be."""

    def clip(text: str, most: int) -> str:
        return (text if len(text) <= most else f"{text[: most - 3]}...").encode(errors="replace").decode()

    names = {name: clip(getattr(event, name), MAX_NAME) for name in ("device", "serial", "rail", "switch")}
    return replace(event, text=clip(event.text, MAX_TEXT), **names)

"""What other programs and other releases read: peer messages, JSON replies, the state file and a scrape.

`status.json`, `state.json` and `messages.jsonl` were recorded from agents, and are never edited. After a
deliberate change, `pytest tests/formats --update-golden` rewrites `fields.txt` and `scrape.txt`.
"""

import json
from pathlib import Path

import msgspec
import pytest
from msgspec import inspect

from ringwatch.api.messages import (
    AcceptReply,
    ClearReply,
    ClearRequest,
    FabricReply,
    HistoryReply,
    HistoryRequest,
    HoldReply,
    HoldRequest,
    JobsReply,
    Members,
    NodeActivity,
    NodeReport,
    NvidiaSmiReply,
    ProbeId,
    ProbeReply,
    PrologReply,
    PrologRequest,
    ReleaseRequest,
    SilenceReply,
    SilenceRequest,
    Summary,
)
from ringwatch.metrics.exposition import Renderer
from ringwatch.model.fabric import Path as FlowPath
from ringwatch.model.fabric import PortProfile
from ringwatch.model.history import Checkpoint
from ringwatch.model.protocol import (
    AcceptRequest,
    Answer,
    FabricRequest,
    Gathered,
    JobRequest,
    ProbeRequest,
    Request,
    TaskStatus,
)
from ringwatch.model.rings import Offers, Profile, Reports
from ringwatch.model.snapshot import Snapshot
from ringwatch.model.state import SavedState

HERE = Path(__file__).parent
PEERS = {
    "request": Request,
    "profile": Profile,
    "answer": Answer,
    "offers": Offers,
    "reports": Reports,
    "task": TaskStatus,
}
DOCUMENTS = PEERS | {
    "status": Snapshot,
    "summary": Summary,
    "members": Members,
    "probe request": ProbeRequest,
    "probe id": ProbeId,
    "probe reply": ProbeReply,
    "accept request": AcceptRequest,
    "accept reply": AcceptReply,
    "hold request": HoldRequest,
    "release request": ReleaseRequest,
    "hold reply": HoldReply,
    "clear request": ClearRequest,
    "clear reply": ClearReply,
    "state": SavedState,
    "fabric request": FabricRequest,
    "fabric ports": dict[str, PortProfile],
    "fabric path": FlowPath,
    "fabric reply": FabricReply,
    "job request": JobRequest,
    "job digest": Gathered,
    "jobs reply": JobsReply,
    "history request": HistoryRequest,
    "history reply": HistoryReply,
    "history checkpoint": Checkpoint,
    "silence request": SilenceRequest,
    "silence reply": SilenceReply,
    "nvidia-smi reply": NvidiaSmiReply,
    "prolog request": PrologRequest,
    "prolog reply": PrologReply,
    "report": NodeReport,
    "activity": NodeActivity,
}


@pytest.fixture
def golden(request):
    def compare(name, text):
        if request.config.getoption("--update-golden"):
            (HERE / name).write_text(text)
        pinned = (HERE / name).read_text()
        assert text.splitlines() == pinned.splitlines(), "if the change is meant, pass --update-golden"

    return compare


def fields(path, kind, seen):
    """Yield a line for each key, with its type. A structure that has been listed is only referred to."""
    match kind:
        case inspect.StructType() | inspect.NamedTupleType() | inspect.EnumType() if kind.cls in seen:
            yield f"{path}: as {seen[kind.cls]}"
        case inspect.StructType() | inspect.NamedTupleType():
            path = seen[kind.cls] = f"{path}<{tag}>" if (tag := getattr(kind, "tag", None)) else path
            for field in kind.fields:
                yield from fields(f"{path}.{field.encode_name}", field.type, seen)
        case inspect.EnumType():
            seen[kind.cls] = path
            yield f"{path}: {' | '.join(str(each.value) for each in kind.cls)}"
        case inspect.UnionType():
            for each in kind.types:
                yield from () if isinstance(each, inspect.NoneType) else fields(path, each, seen)
        case inspect.CollectionType():
            yield from fields(f"{path}[]", kind.item_type, seen)
        case inspect.DictType():
            yield from fields(f"{path}{{}}", kind.value_type, seen)
        case _:
            yield f"{path}: {type(kind).__name__.removesuffix('Type').lower()}"


def test_every_key_and_tag_keeps_its_name_and_type(golden):
    seen = {}
    lines = [line for name, kind in DOCUMENTS.items() for line in fields(name, inspect.type_info(kind), seen)]
    golden("fields.txt", "".join(f"{line}\n" for line in lines))


def is_part_of(old, new):
    """A release may add keys, and must keep the rest."""
    if isinstance(old, dict):
        return all(key in new and is_part_of(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_part_of, old, new))
    return old == new


def recorded():
    messages = map(json.loads, (HERE / "messages.jsonl").read_text().splitlines())
    files = [[name, json.loads((HERE / f"{name}.json").read_text())] for name in ("status", "state")]
    return [*files, *messages]


@pytest.mark.parametrize(("name", "document"), recorded(), ids=[name for name, _ in recorded()])
def test_a_recorded_document_is_read_and_written_whole(name, document):
    decoded = msgspec.json.decode(json.dumps(document), type=DOCUMENTS[name])
    assert is_part_of(document, json.loads(msgspec.json.encode(decoded)))


def test_the_recorded_status_gives_the_same_scrape(golden):
    snapshot = msgspec.json.decode((HERE / "status.json").read_bytes(), type=Snapshot)
    golden(
        "scrape.txt",
        b"".join(Renderer(("gpu", "nvlink", "priority", "counters"), dcgm=True).render(snapshot)).decode(),
    )

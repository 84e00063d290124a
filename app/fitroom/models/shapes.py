"""A model's Shape: from its files, the cache or the hub, or else from the catalogue."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from fitroom.core.errors import FitroomError
from fitroom.core.model import Model, ModelFile
from fitroom.core.shape import Shape
from fitroom.core.task import Progress, Task
from fitroom.models.geometry import approximate_shape
from fitroom.models.gguf.cache import HeaderCache
from fitroom.models.gguf.cursor import ByteSource
from fitroom.models.gguf.header import Header, local_source, parse_header, read_header
from fitroom.models.gguf.shape import shape_of
from fitroom.models.hub.endpoint import Hub, open_hub
from fitroom.models.hub.listing import FileListing, doubtful_files
from fitroom.models.library.facts import facts_of
from fitroom.storage.workspace import Workspace

MAX_DOUBTFUL_FILES = 12  # the smallest are read first, since companions are small
# Failures that say nothing about the file, and that reading the next file would also meet.
UNREACHABLE = (
    "offline",
    "rate_limited",
    "server_error",
    "stalled",
    "connection_lost",
    "bad_certificate",
    "gated",
    "forbidden",
    "bad_token",
    "bad_proxy",
)


def read_shape(workspace: Workspace, model: Model, task: Task) -> Shape:
    """Return the model's Shape, reading its headers from the hub if need be.

    It is approximate only when the headers cannot be reached and the catalogue knows the model.
    """
    known = known_shape(workspace, model)
    if known and not (known.approximate and can_be_read(model)):
        return known
    task.report(Progress(f"Reading the header of {model.quant}"))
    try:
        return exact_shape(workspace, model, task)
    except FitroomError as error:
        if known is None or error.code not in UNREACHABLE:
            raise
        return known


def exact_shape(workspace: Workspace, model: Model, task: Task) -> Shape:
    """Return the Shape from the model's real headers, or raise if they cannot be read."""
    cache = HeaderCache(workspace.cache)
    headers = [_header(workspace, cache, file, task) for file in model_files(model)]
    cache.save_landmarks()
    return shape_of(headers, _projector_bytes(model))


def known_shape(workspace: Workspace, model: Model) -> Shape | None:
    """Return the best Shape that is known without the network. A damaged local file raises."""
    cache = HeaderCache(workspace.cache)
    found = [_known_header(cache, file) for file in model_files(model)]
    cache.save_landmarks()
    if all(found):
        return shape_of([header for header in found if header], _projector_bytes(model))
    return approximate_shape(model)


def with_roles(workspace: Workspace, listing: FileListing, task: Task) -> FileListing:
    """Add the roles of doubtful files from their headers. An unreadable one goes by its name."""
    cache = HeaderCache(workspace.cache)
    roles = {}
    for file in doubtful_files(listing)[:MAX_DOUBTFUL_FILES]:
        try:
            roles[file.name] = facts_of(_header(workspace, cache, file, task)).role
        except FitroomError as error:
            task.cancel.check()
            if error.code in UNREACHABLE:
                break
    cache.save_landmarks()
    return replace(listing, roles=roles)


def can_be_read(model: Model) -> bool:
    """Return whether every shard is here or on a hub. The starter's is not until converted."""
    return all(file.path or file.repo for file in model.files)


def model_files(model: Model) -> tuple[ModelFile, ...]:
    """Return the files that make up the model's Shape.

    A model that is on this computer runs without an MTP head that is not, so that is left out.
    """
    head = model.mtp_head
    if head and (head.path or not model.path):
        return (*model.files, head)
    return model.files


@contextmanager
def open_file(workspace: Workspace, file: ModelFile, task: Task) -> Iterator[ByteSource]:
    """Open a model's file for reading, from the disk if it is here and from the hub otherwise."""
    if file.path:
        with local_source(file.path) as local:
            yield local
        return
    if file.repo is None:
        raise FitroomError("missing_shard", f"{file.name} is missing.")
    from fitroom.models.gguf.remote import RemoteFile
    from fitroom.net.http import is_loopback, session

    hub = open_hub(workspace)
    with session(task.cancel, direct=is_loopback(hub.endpoint)) as client:

        def connect(hub: Hub) -> RemoteFile:
            return RemoteFile(client, replace(hub.source(file), label=file.name), task)

        with closing(hub.call(connect, task)) as remote:
            yield remote


def _header(workspace: Workspace, cache: HeaderCache, file: ModelFile, task: Task) -> Header:
    header = _known_header(cache, file)
    if header is None:
        with open_file(workspace, file, task) as source:
            header = parse_header(source, cache.landmarks)
        cache.put(file, header)
    return header


def _known_header(cache: HeaderCache, file: ModelFile) -> Header | None:
    return read_header(file.path, cache.landmarks) if file.path else cache.get(file)


def _projector_bytes(model: Model) -> int:
    return (model.projector.size_bytes or 0) if model.projector else 0

"""Reads what vLLM would load: a folder or a repository of safetensors files."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

import msgspec

from fitroom.core.checkpoint import Checkpoint
from fitroom.core.errors import Cancelled, FitroomError
from fitroom.core.task import Progress, Task
from fitroom.models.checkpoint import catalogued_checkpoints
from fitroom.models.hub.address import parse_address
from fitroom.models.hub.endpoint import hub_endpoint, open_hub
from fitroom.net.retry import RetryPolicy
from fitroom.storage.files import write_atomically
from fitroom.storage.workspace import Workspace

_BRISK = RetryPolicy(waits_s=(), longest_wait_s=0, connect_s=4, stall_s=8)


def find_checkpoint(
    workspace: Workspace, ref: str, task: Task, just_read: bool = False
) -> Checkpoint:
    """Return the checkpoint in a folder or on the hub, or the remembered one if the hub fails.

    With `just_read`, a remembered checkpoint is returned without asking the hub again.
    """
    from fitroom.models.hub.checkpoint_files import CheckpointClient, local_checkpoint

    folder = os.path.expanduser(ref)  # noqa: PTH111
    if os.path.isdir(folder):  # noqa: PTH112 (these never raise)
        return local_checkpoint(Path(folder).absolute())
    address = parse_address(ref.strip(), hub_endpoint(workspace))
    if address is None or address.pick or address.branch:
        message = (
            "vLLM takes a folder or a repository of safetensors files, such as "
            f"Qwen/Qwen3.6-35B-A3B-FP8, and “{ref[:200]}” is neither."
        )
        raise FitroomError("unknown_model", message)
    repo = address.repo.casefold()
    key = hashlib.sha256(repo.encode()).hexdigest()[:32]
    path = workspace.cache / "checkpoints" / f"{key}.json"
    known = next(
        (c for name, c in catalogued_checkpoints().items() if name.casefold() == repo), None
    )
    with suppress(OSError, msgspec.DecodeError):
        known = msgspec.json.decode(path.read_bytes(), type=Checkpoint)
    if known and just_read:
        return known
    task.report(Progress(f"Reading the config of {address.repo}"))
    policy = _BRISK if known else RetryPolicy((0.5, 1, 2))
    client = CheckpointClient(open_hub(workspace), task, policy)
    try:
        checkpoint = client.checkpoint(known.ref if known else address.repo)
    except FitroomError as error:
        if known is None or isinstance(error, Cancelled):
            raise
        return known
    with suppress(OSError):
        write_atomically(path, msgspec.json.encode(checkpoint))
    return checkpoint

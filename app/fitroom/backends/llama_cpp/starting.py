"""Starts llama-server, with the copies of a model or its template that the build needs."""

import hashlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fitroom.backends.llama_cpp.paths import can_open
from fitroom.backends.llama_cpp.saved_prompts import usable_folder
from fitroom.backends.llama_cpp.server import LlamaServer
from fitroom.backends.llama_cpp.template import write_corrected
from fitroom.domain import units
from fitroom.domain.errors import FitroomError, Fix
from fitroom.domain.server import Launch
from fitroom.domain.task import Choice, Question, Task
from fitroom.engines.interface import ServeOptions, StartedEngine
from fitroom.models.gguf.header import Header, read_header
from fitroom.models.gguf.headless import needs_copy, write_without_head
from fitroom.storage.files import replace_file
from fitroom.storage.locks import locked
from fitroom.storage.workspace import Workspace

_COPIED_UNASKED_BYTES = 4_000_000_000


def start_server(
    workspace: Workspace, launch: Launch, serving: ServeOptions, task: Task
) -> StartedEngine:
    model = launch.model
    if model.path is None:
        raise FitroomError("missing_file", f"{model.name} is not on this computer.", Fix.RETRY)
    serving = replace(serving, prompts=usable_folder(serving.prompts, launch))
    try:
        header = read_header(model.path)
    except FitroomError:  # the engine is the judge of what it can load
        return LlamaServer(launch, serving)
    if not launch.engine.capabilities.mtp and needs_copy(header):
        file = replace(model.files[0], path=_copy_without_head(workspace, model.path, header, task))
        launch = replace(launch, model=replace(model, files=(file,)))
    text = header.metadata.get("tokenizer.chat_template")
    folder = workspace.cache / "templates"
    template = write_corrected(text, folder) if isinstance(text, str) else None
    if template and not can_open(template):
        task.tell(
            "Agents' late system messages may be refused: the engine cannot read a corrected chat "
            f"template from {folder}. Set FITROOM_HOME to a folder with an ASCII name."
        )
        template = None
    return LlamaServer(launch, serving, template)


def _copy_without_head(workspace: Workspace, source: Path, header: Header, task: Task) -> Path:
    folder, facts = workspace.cache / "without-mtp", source.stat()
    identity = repr((source.resolve(), facts.st_size, facts.st_mtime_ns)).encode()
    target = folder / f"{hashlib.sha256(identity).hexdigest()[:16]}.gguf"
    cause = "This engine is from before MTP, and cannot load a file that has an MTP head."
    with locked(workspace.locks / "without-mtp.lock", task):
        if not target.exists():
            if facts.st_size > _COPIED_UNASKED_BYTES:
                size = units.file_size(facts.st_size)
                text = f"{cause} Update the engine, or run a copy without the head ({size})."
                task.ask(Question("engine_too_old", text, (Choice("copy", "Make the copy"),)))
            folder.mkdir(parents=True, exist_ok=True)
            for earlier in folder.iterdir():  # only the latest copy is kept
                with suppress(OSError):
                    earlier.unlink()
            draft = target.with_suffix(".draft")
            try:
                write_without_head(source, header, draft, task)
                replace_file(draft, target)
            finally:
                draft.unlink(missing_ok=True)
    task.tell(f"{cause} It runs a copy without the head, kept in {folder}.")
    return target

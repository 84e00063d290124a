"""Finds passages by their meaning, with an embedding model that runs beside the chat's model.

Embedding a long document takes minutes, so its vectors are stored as they are made.
"""

import time
from collections.abc import Sequence
from itertools import groupby

import msgspec
import numpy as np
from numpy.typing import NDArray

from fitroom.chat.conversation import Excerpt, Passage
from fitroom.chat.prompt import estimate_tokens
from fitroom.core.cancel import Cancel
from fitroom.core.errors import FitroomError
from fitroom.core.task import Progress, Task
from fitroom.net.chat_api.stream import posted
from fitroom.service.protocol import LoadedModel
from fitroom.storage.database import Database

Vectors = NDArray[np.float32]
_STORED = np.dtype("<f2")
_BATCH = 16
_SPECIAL_TOKENS = 8  # that a tokenizer may add to a text
# Qwen's embedding models are trained to be told what a query is for.
_QWEN_QUERY = "Instruct: Given a question, retrieve the passages that answer it\nQuery:"


class _Embedding(msgspec.Struct):
    index: int
    embedding: list[float]


class _Reply(msgspec.Struct):
    data: list[_Embedding]


class VectorIndex:
    """The vectors of some passages. With a database, they are kept for the next time."""

    def __init__(
        self, passages: Sequence[Passage], model: LoadedModel, database: Database | None, task: Task
    ) -> None:
        self.model_key = model_key(model)
        self.passages = passages
        known = self._stored(database, passages) if database else {}
        missing = [passage for passage in passages if passage.excerpt not in known]
        total = sum(estimate_tokens(passage.text) for passage in missing)
        done = 0
        began = time.monotonic()
        for start in range(0, len(missing), _BATCH):
            left = (time.monotonic() - began) * (total / done - 1) if done else None
            task.report(Progress("Indexing by meaning", done, total, seconds_left=left))
            batch = missing[start : start + _BATCH]
            texts = [passage.text for passage in batch]
            vectors = _embed(model, texts, task.cancel).astype(_STORED)
            made = {each.excerpt: row.tobytes() for each, row in zip(batch, vectors, strict=True)}
            if database:
                self._store(database, made)
            known |= made
            done += sum(map(estimate_tokens, texts))
        rows = np.frombuffer(b"".join(known[passage.excerpt] for passage in passages), _STORED)
        self._vectors = rows.reshape(len(passages), -1).astype(np.float32)

    def search(
        self, model: LoadedModel, queries: Sequence[str], limit: int, cancel: Cancel
    ) -> list[list[int]]:
        """Return for each query the numbers of the nearest passages, the nearest first."""
        prefix = _QWEN_QUERY if "qwen3-embedding" in model.launch.model.name.lower() else ""
        asked = _embed(model, [prefix + query for query in queries], cancel)
        # Unlike a matrix product, einsum starts no threads that would compete with the engine's.
        likeness = np.einsum("qd,pd->qp", asked, self._vectors)
        return [np.argsort(-row, kind="stable")[:limit].tolist() for row in likeness]

    def _stored(self, database: Database, passages: Sequence[Passage]) -> dict[Excerpt, bytes]:
        known: dict[Excerpt, bytes] = {}
        for digest, _ in groupby(passage.excerpt.digest for passage in passages):
            rows = database.execute(
                "SELECT start, stop, vector FROM passage_vectors WHERE digest = ? AND model = ?",
                (digest, self.model_key),
            )
            known |= {Excerpt(digest, start, stop): vector for start, stop, vector in rows}
        return known

    def _store(self, database: Database, made: dict[Excerpt, bytes]) -> None:
        """Store the vectors, unless their document has been deleted in the meantime."""
        with database.transaction() as db:
            db.executemany(
                "INSERT OR IGNORE INTO passage_vectors (digest, model, start, stop, vector) "
                "SELECT digest, ?, ?, ?, ? FROM attachments WHERE digest = ? LIMIT 1",
                [(self.model_key, at.start, at.stop, row, at.digest) for at, row in made.items()],
            )


def model_key(model: LoadedModel) -> str:
    """Return what tells this model's vectors from any other's."""
    file = model.launch.model
    return f"{file.name} {file.quant} {file.size_bytes}"


def _embed(model: LoadedModel, texts: Sequence[str], cancel: Cancel) -> Vectors:
    try:
        return _request(model, texts, cancel)
    except FitroomError as error:
        if error.code not in ("context_full", "server_error"):
            raise
    # A small model refuses a text of unusually many tokens. No token is shorter than a byte.
    size = model.launch.plan.context - _SPECIAL_TOKENS
    return _request(model, [text.encode()[:size].decode(errors="ignore") for text in texts], cancel)


def _request(model: LoadedModel, texts: Sequence[str], cancel: Cancel) -> Vectors:
    endpoint = model.state.chat_endpoint
    assert endpoint is not None
    body = {"model": endpoint.model, "input": list(texts)}
    with posted(endpoint, "/embeddings", body, cancel, api=True) as response:
        content = response.content
    try:
        items = sorted(msgspec.json.decode(content, type=_Reply).data, key=lambda each: each.index)
        vectors = np.array([item.embedding for item in items], np.float32).reshape(len(texts), -1)
    except ValueError as error:
        message = f"{model.launch.model.name} did not return a vector for each text."
        raise FitroomError("bad_response", message) from error
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    scaled: Vectors = vectors / np.maximum(lengths, np.float32(1e-9))
    return scaled

"""Decides when the open chat's documents call for a choice of how to read them."""

from collections.abc import Sequence
from dataclasses import replace

from fitroom.chat.conversation import Attachment, Conversation
from fitroom.chat.long_documents.ways import (
    Offer,
    fits,
    is_slow,
    long_documents,
    make_offer,
    whole_documents,
)
from fitroom.chat.prompt import estimate_tokens
from fitroom.chat.target import ChatTarget, target_of, with_counted_tokens
from fitroom.client.client import Client
from fitroom.core.server import Phase
from fitroom.core.task import Task


def offer_for_draft(
    client: Client, chat: Conversation, when_slow: bool, task: Task
) -> Offer | None:
    """Return an offer if the draft's documents do not fit or, `when_slow`, take long to read.

    Earlier turns are not counted, because they can be left out.
    """
    target = timed_target(client, chat)
    if target is None:
        return None
    files = _counted(client, target, whole_documents(chat.draft_attachments), task)
    others = [file for file in chat.draft_attachments if not whole_documents([file])]
    tokens = sum(file.prompt_tokens for file in (*files, *others))
    total = tokens + estimate_tokens(chat.options.system_prompt)
    if not files or (fits(target, total) and not (when_slow and is_slow(target, tokens))):
        return None
    documents = long_documents(files, target.context)
    rest = total - sum(file.tokens for file in documents)
    model = client.shown
    return make_offer(client, model, target, documents, rest, task) if model else None


def offer_for(
    client: Client,
    chat: Conversation,
    documents: Sequence[Attachment],
    was_refused: bool,
    task: Task,
) -> Offer | None:
    """Return the offer for these documents of a chat, or None while no model runs."""
    target = timed_target(client, chat)
    model = client.shown
    if target is None or model is None:
        return None
    sent = (turn.message for turn in chat.turns if not turn.left_out)
    files = [file for message in sent for file in message.attachments]
    others = [file for file in (*files, *chat.draft_attachments) if file not in documents]
    rest = sum(file.prompt_tokens for file in others) + estimate_tokens(chat.options.system_prompt)
    rest += sum(estimate_tokens(turn.message.content) for turn in chat.turns if not turn.left_out)
    counted = _counted(client, target, documents, task)
    return make_offer(client, model, target, counted, rest, task, was_refused)


def timed_target(client: Client, chat: Conversation) -> ChatTarget | None:
    """Return the running model, with the speeds that it has shown in place of the planned ones."""
    target = target_of(client.state.value)
    model = client.shown
    if target is None or model is None:
        return None
    every = (turn.message.stats for turn in chat.turns)
    own = [s.timings for s in every if s and (s.model, s.quant) == (target.model, target.quant)]
    return replace(target, speeds=target.speeds.corrected_by([*own, model.figures.activity.latest]))


def _counted(
    client: Client, target: ChatTarget, files: Sequence[Attachment], task: Task
) -> list[Attachment]:
    """Count them for the model that runs now, unless asking would wake it."""
    if client.state.value.phase is not Phase.READY:
        return list(files)
    return [with_counted_tokens(target, file, task.cancel) for file in files]

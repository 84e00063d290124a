"""Settles how `fitroom ask` reads its documents: as it was told, or as the user answers."""

from dataclasses import replace

from fitroom.chat.conversation import Conversation, Reading
from fitroom.chat.long_documents.ways import Offer, Way, fits, long_documents, make_offer
from fitroom.chat.prompt import prompt_tokens
from fitroom.chat.target import target_of, with_counted_tokens
from fitroom.client.client import Client
from fitroom.core.errors import Cancelled, FitroomError
from fitroom.core.task import Choice, Question, Task
from fitroom.launch.request import Request
from fitroom.service.protocol import Purpose

_TOO_LONG = "context_full"


def with_way_to_read(
    client: Client, request: Request, chat: Conversation, reading: Reading | None, task: Task
) -> tuple[Request, Conversation]:
    """Return the model to ask, which may have a longer context, and the chat to send to it.

    The chat holds one question. Without a `reading`, documents that fit are read whole.
    """
    [question] = chat.messages
    with client.hold(request, task, Purpose.ASK) as model:
        target = target_of(model.state)
        assert target is not None
        files = [with_counted_tokens(target, file, task.cancel) for file in question.attachments]
    question = replace(question, attachments=tuple(files))
    documents = long_documents(files, target.context)
    tokens = prompt_tokens(chat.options.system_prompt, [question])
    can_be_sent = target.context is None or tokens < target.context
    if reading is None and can_be_sent:
        reading = Reading.WHOLE
    elif reading is None or (reading is Reading.WHOLE and not fits(target, tokens)):
        others = tokens - sum(file.tokens for file in documents)
        offer = make_offer(client, model, target, documents, others, task)
        way = offer.way(reading) if reading else _asked(offer, task)
        if way is None and not can_be_sent:
            raise _refusal(offer)
        reading = way.reading if way else Reading.WHOLE
        if way and way.restart:
            task.tell(f"{way.title}: {way.price}")
            request = way.restart.request
            if not model.is_shared and model.is_mine_alone:
                client.unload(model, task)
    files = [replace(file, reading=reading) if file in documents else file for file in files]
    return request, replace(chat, messages=(replace(question, attachments=tuple(files)),))


def _asked(offer: Offer, task: Task) -> Way | None:
    choices = tuple(Choice(way.reading.value, f"{way.title}: {way.price}") for way in offer.ways)
    question = Question(_TOO_LONG, offer.text, choices, on_enter=Reading.SEARCH, takes_yes=False)
    try:
        return offer.way(Reading(task.ask(question).key))
    except Cancelled:
        raise
    except FitroomError:  # Nobody is there to ask.
        raise _refusal(offer) from None


def _refusal(offer: Offer) -> FitroomError:
    options = (f"  --read {way.reading.value:<8} {way.price}" for way in offer.ways)
    return FitroomError(_TOO_LONG, "\n".join((f"{offer.text} Add one of these:", *options)))

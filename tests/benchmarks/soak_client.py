"""One client of the soak. It prints a line for each request, until it is killed.

A program asks the public port. A holder is one of Fitroom's own clients, which holds a model for
two requests, as an answer with a tool call does.
"""

import json
import random
import sys
import time
from contextlib import suppress

from fitroom.client.client import Client
from fitroom.core.errors import FitroomError
from fitroom.core.server import Endpoint
from fitroom.core.task import Task
from fitroom.launch.request import Request
from fitroom.service.protocol import Purpose
from fitroom.storage.workspace import Workspace
from tests.fixtures.gateway import call

QUIET_EVERY_S = 60
QUIET_S = 9  # All clients rest together for this long, so that the models fall asleep.


def outcome_of(endpoint, name, expected, streams):
    body = {"model": name, "prompt": "Hello", "max_tokens": 24, "stream": streams}
    outcome = "lost: no reply"
    with suppress(OSError):
        reply = call(endpoint, "POST", "/v1/completions", json=body, stream=True)
        if not reply.ok:
            return f"lost: {reply.status_code} {reply.text[:200]}"
        outcome = "cut_in_mid_answer"
        if f'"model":"{expected}"'.encode() not in reply.content:
            return "another_model"
        return "answered"
    return outcome


def rest_if_it_is_time():
    time.sleep(max(QUIET_S - time.time() % QUIET_EVERY_S, 0))


def as_a_program(given, chance):
    endpoint = Endpoint(given["url"], given["key"], "")
    while True:
        name = chance.choice([*given["models"], "fitroom"])
        expected = given["chosen"] if name == "fitroom" else name
        for _ in range(chance.randint(1, 8)):
            rest_if_it_is_time()
            yield outcome_of(endpoint, name, expected, chance.random() < 0.5)


def as_a_holder(given, chance):
    client = Client(Workspace.default())
    while True:
        rest_if_it_is_time()
        name = chance.choice(given["models"])
        try:
            with client.hold(Request(name), Task(), Purpose.CHAT) as model:
                for _ in range(2):
                    yield outcome_of(model.state.chat_endpoint, "any name", name, streams=True)
                    time.sleep(chance.random() / 2)
        except FitroomError as error:
            yield f"lost: {error.message}"


if __name__ == "__main__":
    given = json.load(sys.stdin)
    behaviour = as_a_holder if given["holds"] else as_a_program
    for outcome in behaviour(given, random.Random(given["seed"])):
        print(outcome.replace("\n", " "), flush=True)

"""Gets a model ready for a coding agent, and sets the agent up for it."""

import hashlib
import os
from dataclasses import replace
from pathlib import Path

from fitroom.agents.setups import NO_KEY, Agent, Setup, Target
from fitroom.client.client import Client
from fitroom.core.errors import FitroomError
from fitroom.core.options import Aim
from fitroom.core.server import Endpoint, Launch
from fitroom.core.task import Task
from fitroom.engines.interface import CURRENT_MODEL
from fitroom.launch.request import Request
from fitroom.launch.resolve import plan_launch, resolve
from fitroom.launch.server_settings import Overrides, ServerSettings, api_key
from fitroom.net.ports import http_url, reached_at
from fitroom.planning.search import LEAST_AGENT_CONTEXT
from fitroom.process.programs import on_path
from fitroom.service.protocol import LoadedModel, Purpose
from fitroom.storage.files import write_atomically
from fitroom.storage.workspace import Workspace

_UNKNOWN_CONTEXT = 32_768  # for a remote server that does not say


def find_program(agent: Agent) -> str:
    program = on_path(agent.command)
    if program:
        return str(program)
    message = f"{agent.name} is not installed, or not on the PATH. Install it with: {agent.install}"
    raise FitroomError("client_not_found", message)


def prepare(
    client: Client, agent: Agent, request: Request | None, task: Task, start: bool
) -> Setup:
    """Without `start`, no model is started, and the set-up is for the one that would be."""
    workspace = client.workspace
    client.connect(task, start)
    model = client.find(request)
    if model is None or (start and _could_hold_more(model.launch)):
        request = model.request if model else request or client.usual_request(task)
        request = replace(request, options={**request.options, "aim": Aim.AGENT})
        model = client.load(request, task, Purpose.RESTART) if start else None
    elif start:
        model = client.load(model, task, Purpose.CHAT)
    if model:
        launch = model.launch
        endpoint = _endpoint_of(client, model, task, start)
    else:
        assert request
        launch = plan_launch(resolve(client.snapshot(), request, task))
        endpoint = _usual_endpoint(client)
        cure = "Start it with `fitroom serve MODEL --aim agent`."
        task.tell(f"{launch.model.name} is not running. {cure}")
    if launch.shape and launch.shape.purpose != "chat":
        message = f"{launch.model.name} writes no answers. Choose a chat model with --model."
        raise FitroomError("not_a_chat_model", message)
    warning = agent.context_warning(launch.plan.context)
    if warning:
        task.tell(warning)
    return _written(workspace, agent, endpoint, launch)


def environment_for(setup: Setup) -> dict[str, str]:
    """A proxy that is set for the internet must not get the requests, nor the key."""
    env = {name: value for name, value in os.environ.items() if name not in setup.env}
    if any(name.upper() in ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY") for name in env):
        direct = filter(None, (env.get("NO_PROXY") or env.get("no_proxy"), "127.0.0.1,localhost"))
        env |= dict.fromkeys(("NO_PROXY", "no_proxy"), ",".join(direct))
    return env | {name: value for name, value in setup.env.items() if value}


def _could_hold_more(launch: Launch) -> bool:
    is_left_to_us = launch.options.context is None or "context" in launch.inherited
    is_short = launch.plan.context < LEAST_AGENT_CONTEXT and launch.options.aim is not Aim.AGENT
    return launch.engine.traits.tunable and is_left_to_us and is_short


def _endpoint_of(client: Client, model: LoadedModel, task: Task, start: bool) -> Endpoint:
    """Return where the agent reaches this model, whichever one the user chooses later."""
    if model.launch.engine.traits.has_own_address and model.state.endpoint:
        return model.state.endpoint
    endpoint = client.status.value.endpoint
    if start:  # The port then stays open until the agent ends, whoever opened it.
        endpoint = client.listen(task, Overrides(endpoint.port if endpoint else None))
    dialect = (model.state.chat_endpoint or model.launch.engine).dialect
    return replace(endpoint or _usual_endpoint(client), model=model.id, dialect=dialect)


def _usual_endpoint(client: Client) -> Endpoint:
    settings = client.workspace.settings.read(ServerSettings)
    url = http_url(reached_at(settings.host), settings.port)
    return client.status.value.endpoint or Endpoint(url, api_key(client.workspace), CURRENT_MODEL)


def _written(workspace: Workspace, agent: Agent, endpoint: Endpoint, launch: Launch) -> Setup:
    context = launch.plan.context or _UNKNOWN_CONTEXT
    vision = launch.plan.vision or launch.engine.traits.checks_images
    # Two agents with different models must not write over each other's files.
    name = hashlib.sha256(repr((endpoint.model, context, vision)).encode()).hexdigest()[:12]
    endpoint = replace(endpoint, api_key=endpoint.api_key or NO_KEY)
    folder = workspace.cache / "clients" / name
    setup = agent.setup(Target(endpoint, context, vision=vision, folder=folder))
    for path, content in setup.files.items():
        write_atomically(Path(path), content.encode())
    return setup

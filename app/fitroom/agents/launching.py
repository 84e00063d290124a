"""Gets a model ready for a coding agent, and sets the agent up for it."""

import hashlib
import os
from dataclasses import replace
from pathlib import Path

from fitroom.agents.setups import NO_KEY, Agent, Setup, Target
from fitroom.core.errors import FitroomError
from fitroom.core.options import Aim
from fitroom.core.server import Endpoint, Launch
from fitroom.core.task import Task
from fitroom.engines.interface import CURRENT_MODEL
from fitroom.launch.any_server import have_served, served_already, usual_request
from fitroom.launch.control import RunningServer, ServedModel
from fitroom.launch.pool import Pool
from fitroom.launch.request import Request, with_typed_options
from fitroom.launch.resolve import plan_launch, resolve
from fitroom.launch.server_settings import ServerSettings, api_key
from fitroom.net.ports import http_url, reached_at
from fitroom.planning.search import LEAST_AGENT_CONTEXT
from fitroom.process.programs import on_path
from fitroom.storage.files import write_atomically
from fitroom.storage.workspace import Workspace

_UNKNOWN_CONTEXT = 32_768  # for a remote server that does not say


def find_program(agent: Agent) -> str:
    program = on_path(agent.command)
    if program:
        return str(program)
    message = f"{agent.name} is not installed, or not on the PATH. Install it with: {agent.install}"
    raise FitroomError("client_not_found", message)


def prepare(pool: Pool, agent: Agent, request: Request | None, task: Task, start: bool) -> Setup:
    """Without `start`, no model is started, and the set-up is for the one that would be."""
    workspace = pool.workspace
    served = served_already(workspace, request, task.cancel)
    if served is None or (start and _could_hold_more(served)):
        running = served and served.request and with_typed_options(served.request)
        request = running or request or usual_request(pool)
        request = replace(request, options={**request.options, "aim": Aim.AGENT})
        served = have_served(pool, request, task) if start else None
    if served and served.endpoint:
        endpoint = served.endpoint
        launch = served.loaded.launch
    else:
        assert request
        endpoint, launch = _expected(pool, request, task)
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


def _could_hold_more(served: ServedModel) -> bool:
    launch = served.loaded.launch
    is_left_to_us = launch.options.context is None or "context" in launch.inherited
    is_short = launch.plan.context < LEAST_AGENT_CONTEXT and launch.options.aim is not Aim.AGENT
    return launch.engine.traits.tunable and is_left_to_us and is_short


def _expected(pool: Pool, request: Request, task: Task) -> tuple[Endpoint, Launch]:
    workspace = pool.workspace
    launch = plan_launch(resolve(pool.snapshot(), request, task))
    task.tell(
        f"{launch.model.name} is not running. Start it with `fitroom serve MODEL --aim agent`."
    )
    server = RunningServer.find(workspace)
    if server and (found := server.status(task.cancel).endpoint):
        return found, launch
    settings = workspace.settings.read(ServerSettings)
    url = http_url(reached_at(settings.host), settings.port)
    return Endpoint(url, api_key(workspace), CURRENT_MODEL), launch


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

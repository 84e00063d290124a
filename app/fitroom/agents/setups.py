"""How to connect each coding agent to our server.

`fitroom launch` and the snippets read the same table. This module does no I/O.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import PurePath

from fitroom.core import units
from fitroom.core.server import Endpoint

_MAX_OUTPUT_TOKENS = 32_768
NO_KEY = "not-needed"  # many clients refuse an empty one


@dataclass(frozen=True)
class Target:
    endpoint: Endpoint
    context: int
    powershell: bool = False
    vision: bool = False
    folder: PurePath = field(default_factory=PurePath)  # where a set-up's files are written

    @property
    def output_tokens(self) -> int:
        return min(self.context // 4, _MAX_OUTPUT_TOKENS)


@dataclass(frozen=True)
class Setup:
    """The environment, command and files that start an agent.

    The API key appears only in `env`. An empty value there removes the variable.
    """

    env: dict[str, str]
    argv: tuple[str, ...]
    files: dict[str, str] = field(default_factory=dict)  # the content, by path


@dataclass(frozen=True)
class Agent:
    command: str
    name: str
    install: str
    least_context: int  # with less, its own instructions leave little room for work
    setup: Callable[[Target], Setup]

    def context_warning(self, context: int) -> str:
        """Return a warning if the context is too short for this agent, and otherwise ""."""
        if not 0 < context < self.least_context:
            return ""
        return (
            f"{self.name} needs about {units.tokens(self.least_context)} tokens of context, and "
            f"this model has {units.tokens(context)}. It will keep shortening its history, or fail."
        )


def _claude_code(target: Target) -> Setup:
    endpoint = target.endpoint
    roles = (f"ANTHROPIC_DEFAULT_{size}_MODEL" for size in ("OPUS", "SONNET", "HAIKU"))
    env = {
        "ANTHROPIC_BASE_URL": endpoint.url,
        "ANTHROPIC_AUTH_TOKEN": endpoint.api_key,
        **dict.fromkeys(("ANTHROPIC_MODEL", *roles, "CLAUDE_CODE_SUBAGENT_MODEL"), endpoint.model),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context),
        # That header changes the start of every prompt, which defeats the prompt cache.
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
        # Each of these would send the work elsewhere, or the user's own key to us.
        "ANTHROPIC_API_KEY": "",
        **{f"CLAUDE_CODE_USE_{cloud}": "" for cloud in ("BEDROCK", "VERTEX", "FOUNDRY")},
    }
    return Setup(env, ("claude",))


def _codex(target: Target) -> Setup:
    # The values are unquoted, since quotes would not survive npm's wrappers on Windows. Codex takes
    # a value that is not valid TOML as text.
    settings = {
        "model": target.endpoint.model,
        "model_provider": "fitroom",
        "model_context_window": target.context,
        "web_search": "disabled",  # OpenAI's servers run that tool, so we would refuse it.
        "model_providers.fitroom.name": "Fitroom",
        "model_providers.fitroom.base_url": target.endpoint.api_url,
        "model_providers.fitroom.env_key": "FITROOM_API_KEY",
        "model_providers.fitroom.wire_api": "responses",
    }
    flags = (word for name, value in settings.items() for word in ("-c", f"{name}={value}"))
    return Setup({"FITROOM_API_KEY": target.endpoint.api_key}, ("codex", *flags))


def opencode_config(target: Target) -> dict[str, object]:
    """Return OpenCode's configuration for our server."""
    endpoint = target.endpoint
    model = {
        "limit": {"context": target.context, "output": target.output_tokens},
        "modalities": {
            "input": ["text", "image"] if target.vision else ["text"],
            "output": ["text"],
        },
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "Fitroom",
        "options": {"baseURL": endpoint.api_url, "apiKey": endpoint.api_key},
        "models": {endpoint.model: model},
    }
    name = f"fitroom/{endpoint.model}"
    return {"model": name, "small_model": name, "provider": {"fitroom": provider}}


def _opencode(target: Target) -> Setup:
    return Setup({"OPENCODE_CONFIG_CONTENT": json.dumps(opencode_config(target))}, ("opencode",))


def _aider(target: Target) -> Setup:
    endpoint = target.endpoint
    path = str(target.folder / ".aider.fitroom.json")
    model = f"openai/{endpoint.model}"
    facts = {
        "max_input_tokens": target.context,
        "max_output_tokens": target.output_tokens,
        "input_cost_per_token": 0,
        "output_cost_per_token": 0,
        "litellm_provider": "openai",
        "mode": "chat",
        "supports_vision": target.vision,
    }
    env = {"AIDER_OPENAI_API_BASE": endpoint.api_url, "AIDER_OPENAI_API_KEY": endpoint.api_key}
    argv = ["aider", "--model", model, "--weak-model", model, "--editor-model", model]
    argv += ["--edit-format", "diff", "--model-metadata-file", path, "--no-show-model-warnings"]
    return Setup(env, tuple(argv), {path: json.dumps({model: facts})})


def _qwen_code(target: Target) -> Setup:
    endpoint = target.endpoint
    path = str(target.folder / ".qwen.fitroom.json")
    generation = {"contextWindowSize": target.context, "modalities": {"image": target.vision}}
    settings = {
        "security": {"auth": {"selectedType": "openai"}},
        "model": {"name": endpoint.model, "generationConfig": generation},
    }
    env = {
        "OPENAI_BASE_URL": endpoint.api_url,
        "OPENAI_API_KEY": endpoint.api_key,
        "OPENAI_MODEL": endpoint.model,
        "QWEN_CODE_SYSTEM_SETTINGS_PATH": path,  # laid over the user's own settings
    }
    return Setup(env, ("qwen",), {path: json.dumps(settings)})


_NPM = "npm install -g"
_AGENTS = (
    Agent("claude", "Claude Code", f"{_NPM} @anthropic-ai/claude-code", 49_152, _claude_code),
    Agent("codex", "Codex", f"{_NPM} @openai/codex", 32_768, _codex),
    Agent("opencode", "OpenCode", f"{_NPM} opencode-ai", 32_768, _opencode),
    Agent("aider", "Aider", "pipx install aider-chat", 16_384, _aider),
    Agent("qwen", "Qwen Code", f"{_NPM} @qwen-code/qwen-code", 49_152, _qwen_code),
)
AGENTS = {agent.command: agent for agent in _AGENTS}

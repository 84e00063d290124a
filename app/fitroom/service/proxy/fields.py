"""What becomes of each field of a request to llama.cpp, which ignores what it does not know.

Every field in the official SDKs is in one of four lists, and a test keeps that so. A field that
is in none, such as one of llama.cpp's own, passes as it is.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fitroom.service import spellings
from fitroom.service.proxy.bodies import Outline
from fitroom.service.proxy.errors import FieldRefused


@dataclass(frozen=True)
class Refusal:
    reason: str
    harmless: tuple[object, ...] = ()  # The values that ask for nothing.


@dataclass(frozen=True, eq=False)
class Dialect:
    honoured: tuple[str, ...]  # By the engine, which refuses the values that it cannot honour.
    translated: tuple[str, ...]  # Here, where the same holds.
    ignored: tuple[str, ...]  # They are hints, or about a hosted service's billing and caches.
    refused: Mapping[str, Refusal] = field(default_factory=dict)


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


_NO_STATE = Refusal("It keeps no conversations. Send the whole history with each request.")
_NO_MODERATION = Refusal("It has no moderation model. Leave the field out.")
_OLD_FUNCTIONS = "Send `tools` and `tool_choice` in place of `functions` and `function_call`."
_OPENAI_HINTS = _names(
    "metadata prompt_cache_key prompt_cache_options prompt_cache_retention safety_identifier "
    "service_tier store user"
)

CHAT = Dialect(
    honoured=_names(
        "model messages frequency_penalty logit_bias logprobs max_completion_tokens max_tokens n "
        "parallel_tool_calls presence_penalty reasoning_effort seed stop stream "
        "stream_options temperature top_logprobs top_p"
    ),
    translated=_names("response_format tools tool_choice"),
    ignored=(*_OPENAI_HINTS, "prediction", "verbosity"),
    refused={
        "audio": Refusal("A local model writes only text."),
        "modalities": Refusal("A local model writes only text.", (["text"],)),
        "functions": Refusal(_OLD_FUNCTIONS),
        "function_call": Refusal(_OLD_FUNCTIONS, ("none", "auto")),
        "moderation": _NO_MODERATION,
        "web_search_options": Refusal("It does not search the web. Give the model a tool for it."),
    },
)
COMPLETIONS = Dialect(
    honoured=_names(
        "model prompt frequency_penalty logit_bias max_tokens n presence_penalty seed stop stream "
        "stream_options temperature top_p"
    ),
    translated=("logprobs",),
    ignored=("user",),
    refused={
        "best_of": Refusal("Ask for several answers with `n`, and choose among them.", (1,)),
        "echo": Refusal("The engine returns neither the prompt nor its probabilities."),
        "suffix": Refusal("To fill in the middle, use /infill with a model for code."),
    },
)
RESPONSES = Dialect(
    honoured=_names("model instructions parallel_tool_calls reasoning stream temperature top_p"),
    translated=_names("input include max_output_tokens text tool_choice tools"),
    # Without truncation or context_management, too long a prompt gets an error and no answer.
    ignored=(
        *_OPENAI_HINTS,
        *_names("access_programs background_options context_management image max_tool_calls"),
        *_names("storage_routing stream_options truncation"),
    ),
    refused={
        "background": Refusal("It keeps no answers to fetch later. Use `stream`."),
        "conversation": _NO_STATE,
        "previous_response_id": _NO_STATE,
        "prompt": Refusal("It keeps no prompt templates. Send the text as `instructions`."),
        "moderation": _NO_MODERATION,
        "top_logprobs": Refusal("Only /v1/chat/completions returns probabilities."),
    },
)
EMBEDDINGS = Dialect(
    honoured=_names("model input encoding_format"), translated=("dimensions",), ignored=("user",)
)
MESSAGES = Dialect(
    honoured=_names("model max_tokens stream system temperature top_k top_p"),
    translated=_names("messages output_config stop_sequences thinking tool_choice tools"),
    ignored=_names(
        "betas billing_policy cache_control context_management diagnostics fallback_credit_token "
        "fallbacks inference_geo metadata resumption server_timeout_minutes service_tier speed "
        "user_profile_id workspace_id"
    ),
    refused={
        "compaction": Refusal("Ask the model for a summary in an ordinary request."),
        "container": Refusal("It runs no code. Give the model a tool for it."),
        "mcp_servers": Refusal("It calls no tool servers for a client. Send them as `tools`."),
        "output_format": Refusal("Send it as `output_config.format`."),
        "thread": _NO_STATE,
    },
)
_BY_ROUTE = {
    "/chat/completions": CHAT,
    "/v1/chat/completions": CHAT,
    "/v1/chat/completions/input_tokens": CHAT,
    "/v1/completions": COMPLETIONS,
    "/responses": RESPONSES,
    "/v1/responses": RESPONSES,
    "/v1/responses/input_tokens": RESPONSES,
    "/v1/embeddings": EMBEDDINGS,
    "/v1/messages": MESSAGES,
    "/v1/messages/count_tokens": MESSAGES,
}


def dialect_of(path: str) -> Dialect | None:
    """Return None for the engine's own routes."""
    return _BY_ROUTE.get("/" + path.lstrip("/"))


def check_token_numbers(dialect: Dialect | None, outline: Outline) -> None:
    """Refuse the numbers of OpenAI's tokens, which stand for other text in every local model."""
    if dialect is EMBEDDINGS and outline.has_token_numbers:
        reason = (
            "It holds token numbers, which stand for other text in this model. Send the text: in "
            "LangChain, give OpenAIEmbeddings check_embedding_ctx_length=False. The engine's "
            "/embedding takes the model's own tokens."
        )
        raise FieldRefused("input", reason)
    if dialect in (CHAT, COMPLETIONS) and spellings.is_hosted(outline.model):
        reason = (
            "It holds a hosted model's token numbers, which stand for other text here. If they "
            "are a local model's own, name that model."
        )
        if outline.has_token_numbers:
            raise FieldRefused("prompt", reason)
        if outline.options.get("logit_bias"):
            raise FieldRefused("logit_bias", reason)


def check_refused(dialect: Dialect, outline: Outline) -> None:
    for name, refusal in dialect.refused.items():
        value = outline.options.get(name)
        # An empty object switches a feature on with its defaults.
        if (value or value == {}) and value not in refusal.harmless:
            raise FieldRefused(name, refusal.reason)

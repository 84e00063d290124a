"""How to run a model that makes embeddings or ranks texts."""

from dataclasses import replace

from fitroom.domain.server import PlanContext
from fitroom.domain.shape import Shape

_USUAL_CONTEXT = 8192
_LAST_TOKEN, _RANK = 3, 4  # pooling types


def is_reranker(shape: Shape) -> bool:
    has_classifier = any(t.name in ("cls.weight", "cls.output.weight") for t in shape.tensors)
    return shape.pooling_type == _RANK or has_classifier


def for_embedding(context: PlanContext) -> PlanContext:
    """The engine must read an input in one step, unless its last token stands for it."""
    shape, options = context.known_shape, context.options
    if shape.purpose != "embedding":
        return context
    tokens = min(options.context or _USUAL_CONTEXT, shape.context_length)
    options = replace(options, context=tokens, mtp=0, cache_ram_mib=0)
    if shape.pooling_type != _LAST_TOKEN and not options.ubatch:
        options = replace(options, ubatch=tokens, batch=tokens)
    return replace(context, options=options)

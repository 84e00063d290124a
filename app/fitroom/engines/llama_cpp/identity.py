"""What makes an engine one of llama.cpp's."""

from fitroom.core.engine import Engine, Traits

NAME = "llama.cpp"
TRAITS = Traits(tunable=True)
NOT_INSTALLED = Engine(
    name=NAME, kind=NAME, traits=TRAITS, server=("llama-server",), installed=False
)

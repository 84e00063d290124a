"""An installed engine, and what it can do."""

from dataclasses import dataclass

from fitroom.core.machine import Gpu


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What the rest of Fitroom may expect of a kind of engine."""

    tunable: bool = False  # we decide every setting, so we can try on, tune and step down
    runs_here: bool = True  # it takes this computer's memory
    has_own_address: bool = False  # it has its own address and key, and takes neither of ours
    fetches_models: bool = False  # it downloads models itself, so there is nothing for us to pull
    checks_images: bool = False  # it refuses images that it cannot see, so any may be sent

    @property
    def serves_our_files(self) -> bool:
        """Whether it runs the models of our library, behind our port."""
        return not (self.has_own_address or self.fetches_models)


@dataclass(frozen=True)
class Capabilities:
    """The features of one engine build.

    The defaults describe a current official build, which we plan for before one is installed.
    """

    build: int | None = None
    mtp: bool = True
    expert_cache: bool = True
    rpc: bool = True
    vectorised: bool = True  # has AVX2, AVX-512 or NEON kernels
    gpus: tuple[Gpu, ...] | None = None  # from its device list; None before there is one
    flags: frozenset[str] | None = None  # each spelling in its help, less the removed ones
    vector: tuple[str, ...] = ()  # the instructions that it uses on this processor

    def offers(self, flag: str) -> bool:
        """Return whether the build accepts this flag. Unknown builds accept every flag."""
        return self.flags is None or flag in self.flags


@dataclass(frozen=True, kw_only=True)
class Engine:
    name: str  # what `--engine` takes
    kind: str  # the name of its back end
    traits: Traits
    server: tuple[str, ...] = ()  # the command that starts its server
    capabilities: Capabilities = Capabilities()
    installed: bool = True  # False for the one that a plan assumes until then
    fit_params: tuple[str, ...] | None = None  # the command for its own memory accounting
    perplexity: tuple[str, ...] | None = None  # the command that measures KL divergence
    notes: tuple[str, ...] = ()  # what the user should know, such as why it is slow
    rpc_server: tuple[str, ...] | None = None  # the command that lends this computer's memory
    url: str | None = None  # the address of an engine that is running already
    dialect: str = "llama.cpp"  # the variant of OpenAI's protocol that it speaks

"""Whether the automatic check stops the launches that write garbage, and only those.

The parts are `sound`, `spoilt` and `cost`. A part and a number, such as `sound-3`, is one launch.
ANSWERS_THREADS sets the engines' threads.
"""

import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, field

from fitroom.core.errors import FitroomError
from fitroom.core.server import Phase
from fitroom.core.task import Answer, Task
from fitroom.engine_setup.builds import add_program, use_build
from fitroom.measuring import prompts, short_check
from fitroom.measuring.agreement import compare, record
from fitroom.measuring.private_engine import temporary_server
from fitroom.storage.workspace import Workspace
from fitroom.tuning.tune_answers import AnswerJudge
from tests.fixtures.service import Supervised
from tests.fixtures.serving import chat, prepare_launch
from tests.rig import assets
from tests.rig.spoilt_engine import experts, loads, with_flags, write_spoilt_engine

CONTEXT = 4096
THREADS = int(os.environ.get("ANSWERS_THREADS", "2"))
# Garbage is judged on other text than the check's: below this share, few tokens are still right.
GARBAGE_SHARE = 0.35
LONG_TEXT = prompts.filler(1600, seed=11) + "\n\n" + prompts.COMPARED_TEXT
_references = {}  # What each model predicts on a sound launch.
NGRAM = {"speculation": ("ngram-mod",)}


@dataclass(frozen=True)
class Case:
    model: str
    options: dict = field(default_factory=dict)
    fault: str = ""  # What is wrong, in words.
    flags: tuple = ()  # The engine adds these to the loads whose arguments match `when`.
    when: str = ""
    build: int | None = None
    has_earlier_engine: bool = False

    @property
    def name(self):
        options = [f"{key}={value}" for key, value in self.options.items()]
        build = [f"b{self.build}"] if self.build else []
        return " ".join([self.model, *build, *options]).replace(",", "")


SOUND = (
    Case("granite Q4_K_M"),
    Case("granite Q8_0"),
    Case("granite Q2_K"),
    Case("granite Q4_K_M", {"ubatch": 64, "flash_attention": False}),
    Case("granite Q4_K_M", {"ubatch": 1024}),
    Case("granite Q4_K_M", {"kv": "bf16"}),
    Case("granite Q4_K_M", NGRAM),
    Case("granite Q4_K_M", {"draft_model": "granite Q2_K"}),
    Case("granite Q2_K", {"ubatch": 128, "slots": 2}),
    Case("granite Q8_0", {"repack": False, "speculation": ("ngram-simple",)}),
    Case("starter Q8_0"),
    Case("starter Q8_0", {"kv": "q8_0", "repack": False}),
    Case("starter Q8_0", {"kv": "q5_1", "repack": False}),
    Case("starter Q8_0", {"kv": "q4_0", "repack": False}),
    Case("starter Q8_0", {"ubatch": 2048}),
    Case("starter Q8_0", {"ubatch": 32, **NGRAM}),
    Case("starter Q8_0", {"draft_model": "starter Q2_K"}),
    Case("starter Q8_0", {"raw_flags": ("--repeat-penalty", "2", "--temp", "2", "-n", "8")}),
    Case("starter Q4_0", {"kv": "f32"}),
    Case("starter Q2_K"),
    Case("starter Q8_0", build=9222),
    Case("starter Q8_0", {"kv": "q8_0"}, build=8646),
)


def _override(text):
    return ("--override-kv", text)


SPOILT = (
    Case("granite Q4_K_M", {}, "1 of 8 experts", experts(1), has_earlier_engine=True),
    Case(
        "granite Q4_K_M",
        {},
        "no attention to speak of from a micro-batch of 64",
        _override("granitemoe.attention.scale=float:0.0001"),
        "--ubatch-size ([0-9]{3,}|64)",
    ),
    Case(
        "granite Q4_K_M",
        {},
        "wrong positions with flash attention",
        ("--rope-freq-base", 10000),
        "--flash-attn (auto|on)",
    ),
    Case(
        "starter Q8_0",
        {"ubatch": 1024},
        "wrong positions with a large micro-batch",
        ("--rope-freq-base", 1000),
        "--ubatch-size 1024",
    ),
    Case(
        "starter Q8_0",
        {"kv": "q8_0", "repack": False},
        "wrong norms with a quantised KV cache",
        _override("llama.attention.layer_norm_rms_epsilon=float:1000"),
        "--cache-type-k q8_0",
    ),
    Case(
        "starter Q8_0",
        {"draft_model": "starter Q2_K"},
        "every draft is accepted",
        ("--spec-synth-len", 4),
        "--spec-type",
    ),
    Case(
        "starter Q8_0",
        {"raw_flags": ("--seed", "1", "--rope-freq-scale", "0.25")},
        "the user's flag stretches the positions",
    ),
    Case("granite Q4_K_M", {}, "2 of 8 experts", experts(2), has_earlier_engine=True),
    Case("granite Q4_K_M", {}, "4 of 8 experts", experts(4), has_earlier_engine=True),
    Case("granite Q4_K_M", {}, "6 of 8 experts", experts(6), has_earlier_engine=True),
)


class Patient(Supervised):
    """It waits for as long as a search takes."""

    def settled(self, restarts=0):
        while self.state.phase is Phase.STARTING:
            time.sleep(0.01)
        return self.state


def model_file(name):
    family, quant = name.split()
    if family == "granite":
        return assets.granite(quant)
    source = assets.starter()
    if quant == "Q8_0":
        return source
    file = f"starter-{quant}.gguf"
    folder = assets.cached(f"starter-{quant}", lambda to: assets.quantise(source, to / file, quant))
    return folder / file


def given(case, **more):
    options = {"context": CONTEXT, "threads": THREADS} | case.options | more
    if "draft_model" in options:
        options["draft_model"] = str(model_file(options["draft_model"]))
    return options


def start(workspace, launch):
    """Return the state in which the launch ends up, and its answer to an easy question."""
    supervised = Patient(workspace)
    supervised.ask = lambda question: Answer(question.choices[0].key)  # As `--yes` does.
    try:
        state = supervised.start(launch)
        return state, state.phase is Phase.READY and knows_paris(state.endpoint)
    finally:
        supervised.stop()


def knows_paris(endpoint):
    try:
        reply = chat(endpoint, 24, "What is the capital of France?")
    except AssertionError:  # The engine refuses to send text that is not valid UTF-8.
        return False
    return "Paris" in reply["choices"][0]["message"]["content"]


def sound(case, folder):
    workspace = Workspace(folder / "home")
    real = assets.conda_engine(case.build) if case.build else assets.recent_engine()
    server = write_spoilt_engine(folder / "engine", real)
    options = given(case, engine=str(server))
    launch = prepare_launch(workspace, model_file(case.model), options, Task())
    size = short_check.size_for(launch)
    state, _ = start(workspace, launch)
    return {
        "launch": case.name,
        "prompt_tokens": size.prompt_tokens,
        "stopped": state.phase is not Phase.READY or state.launch is not launch,
        "loads": len(loads(server)),
        "told": " ".join(state.notices),
    }


def spoilt(case, folder):
    workspace = Workspace(folder / "home")
    real = assets.recent_engine()
    faulty = write_spoilt_engine(folder / "faulty", real, with_flags(*case.flags), case.when)
    earlier = write_spoilt_engine(folder / "earlier", real)
    engines = {"earlier": earlier} if case.has_earlier_engine else {}
    for name, server in (engines | {"faulty": faulty}).items():
        add_program(workspace, server, Task(), name)
        use_build(workspace, name, Task())
    model = model_file(case.model)
    launch = prepare_launch(workspace, model, given(case), Task())
    seen = observe(workspace, case, launch)
    before = len(loads(faulty))
    state, is_right_after = start(workspace, launch)
    return {
        "fault": case.fault,
        **seen,
        "stopped": state.launch is not launch,
        "loads": len(loads(faulty)) + len(loads(earlier)) - before,
        "answers_after": is_right_after,
        "told": " ".join(state.notices),
    }


def observe(workspace, case, launch):
    """Say how bad a launch is by other means than the check's, and what the tuner makes of it."""
    if case.model not in _references:
        options = given(Case(case.model), engine=str(assets.recent_engine()))
        right = prepare_launch(workspace, model_file(case.model), options, Task())
        judge = AnswerJudge("start", right, budget_s=300)
        with temporary_server(workspace, right, Task()) as server:
            judge.judge("start", right, server.endpoint, False, Task())
            _references[case.model] = (judge, long_record(server.endpoint))
    judge, reference = _references[case.model]
    ruled_out = False
    with temporary_server(workspace, launch, Task()) as server:
        share = compare(reference, long_record(server.endpoint)).share
        is_short_sound = knows_paris(server.endpoint)
        try:
            judge.judge(case.fault, launch, server.endpoint, False, Task())
        except FitroomError as error:
            ruled_out = error.code == "wrong_answers"
    return {
        "sound_on_a_short_prompt": is_short_sound,
        "same_token_in_a_long_one": round(share, 2),
        "garbage": share < GARBAGE_SHARE,
        "tuner_rules_out": ruled_out,
    }


def long_record(endpoint):
    return record(endpoint, LONG_TEXT, Task(), lead_tokens=560, positions=48)


def cost(folder):
    """Time `fitroom ask` for one token, each time with a new service."""
    results = {}
    for name in ("starter Q8_0", "granite Q4_K_M"):
        command = [sys.executable, "-m", "fitroom", "ask", model_file(name), "Hello"]
        command += ["--max-tokens", "1", "--engine", assets.recent_engine(), "--ctx", "4K"]
        times = {"first_s": [], "later_s": [], "unchecked_s": []}
        for number in range(2):
            home = {"FITROOM_HOME": str(folder / f"{name} {number}")}
            # The first run fills the caches that have nothing to do with the check.
            runs = ((None, "0"), ("unchecked_s", "0"), ("first_s", "1"), ("later_s", "1"))
            for key, switch in runs:
                environment = os.environ | home | {short_check.SWITCH: switch}
                began = time.monotonic()
                subprocess.run(command, env=environment, check=True, capture_output=True, input=b"")
                if key:
                    times[key].append(time.monotonic() - began)
                stop = [sys.executable, "-m", "fitroom", "stop"]
                subprocess.run(stop, env=environment, capture_output=True)
        means = {key: round(statistics.fmean(each), 1) for key, each in times.items()}
        results[name] = means | {"added_s": round(means["first_s"] - means["unchecked_s"], 1)}
    return results


def measure(folder, only):
    del os.environ[short_check.SWITCH]
    part, _, number = (only or "").partition("-")
    results = {}
    for name, run, cases in (("sound", sound, SOUND), ("spoilt", spoilt, SPOILT)):
        if part in ("", name):
            chosen = [(n, case) for n, case in enumerate(cases, 1) if number in ("", str(n))]
            rows = [run(case, folder / f"{name}-{n}") for n, case in chosen]
            results[name] = rows
            results[f"{name}_stopped"] = f"{sum(row['stopped'] for row in rows)} of {len(rows)}"
    if "spoilt" in results:
        missed = [row for row in results["spoilt"] if not row["stopped"]]
        results["garbage_missed"] = sum(row["garbage"] for row in missed)
        results["missed_by_the_tuner_too"] = sum(not row["tuner_rules_out"] for row in missed)
    if part in ("", "cost"):
        results["cost"] = cost(folder)
    return results

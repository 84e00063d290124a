import shutil

import pytest

from fitroom.core.errors import Cancelled, FitroomError
from fitroom.core.task import Answer, Task
from fitroom.engine_setup.remotes import add_remote
from fitroom.launch.request import Request
from fitroom.measuring.results import Study, stored_results
from fitroom.measuring.timing import Method, Stopwatch
from fitroom.tuning.bench import BenchmarkRequest, benchmark
from tests.fixtures.other_engines import REMOTE_KEY
from tests.fixtures.serving import prepare_launch, small_options
from tests.rig import assets

SHORT = Method(tokens=12, warmup_tokens=2, runs=2, prompt_tokens=128)


@pytest.fixture
def entry(llama_server, tiny):
    return Request(str(tiny), small_options(llama_server, mtp=2))


def test_a_result_has_every_figure_is_kept_and_teaches_the_planner(client, entry):
    (result,) = benchmark(client, BenchmarkRequest(Study.SINGLE, entry, SHORT), Task())
    measured = result.measurement
    assert 0 < measured.decode_tps_range[0] <= measured.decode_tps <= measured.decode_tps_range[1]
    assert measured.prefill_tps > 0 and measured.ttft_ms > 0 and measured.ram_used_mib > 20
    assert 0 < measured.acceptance <= 1
    assert result.settings["mtp"] == 2 and result.machine.ram_mib and result.predicted.decode_tps
    assert stored_results(client.workspace.database) == [result]
    plan = prepare_launch(client.workspace, entry.ref, entry.options, Task()).plan
    assert plan.measured and plan.decode_tps == pytest.approx(measured.decode_tps, abs=0.1)


def test_prompts_are_read_afresh_and_only_the_depth_is_cached(run):
    stopwatch = Stopwatch(run().endpoint, Task(), 2048)
    stopwatch.warm_up(SHORT)
    first, again = (stopwatch.run(SHORT, 0) for _ in range(2))
    assert (first.tokens, again.cached_tokens) == (12, 0)
    deep = Method(12, 2, 2, 128, depth=1000)
    stopwatch.fill_context(deep)
    assert 900 < (last := stopwatch.run(deep, 1)).prompt_tokens - 128 < 1150
    assert last.cached_tokens > 400


def test_a_cancelled_sweep_keeps_the_depths_that_it_finished(client, entry):
    task, request = Task(), BenchmarkRequest(Study.DEPTH, entry, SHORT)
    with pytest.raises(Cancelled):
        benchmark(client, request, task, lambda r: r.measurement.depth and task.cancel.request())
    shallow, deeper = stored_results(client.workspace.database)
    assert (shallow.measurement.depth, deeper.measurement.depth) == (0, 256)
    assert shallow.predicted.decode_tps > deeper.predicted.decode_tps


def test_a_depth_beyond_the_context_is_refused(client, entry):
    with pytest.raises(FitroomError, match="has room for a depth of"):
        benchmark(client, BenchmarkRequest(Study.DEPTH, entry, SHORT, depths=(0, 4096)), Task())


def test_the_quants_beside_a_file_are_compared(client, entry, tiny, tmp_path):
    shutil.copy(tiny, tmp_path / "small-Q4_K_M.gguf")
    shutil.copy(assets.standin("tiny", "--experts", "Q8_0"), tmp_path / "small-Q8_0.gguf")
    shutil.copy(tiny, tmp_path / "another-Q4_K_M.gguf")
    one = Request(str(tmp_path / "small-Q8_0.gguf"), entry.options)
    results = benchmark(client, BenchmarkRequest(Study.QUANTS, one, SHORT), Task())
    assert [result.label for result in results] == ["Q4_K_M", "Q8_0"]
    assert len({result.run for result in results}) == 1


def test_profiles_are_compared_with_the_automatic_plan(client, fitroom, llama_server, tiny):
    fitroom("profile", "create", tiny, "Eager", "--mtp", 5, "--default")
    entry = Request(str(tiny), small_options(llama_server))
    automatic, eager = benchmark(client, BenchmarkRequest(Study.PROFILES, entry, SHORT), Task())
    assert (automatic.label, eager.label) == ("Automatic", "Eager")
    assert automatic.settings["mtp"] != eager.settings["mtp"] == 5


def test_a_remote_server_is_compared_and_what_it_cannot_say_is_unknown(client, entry, remote):
    add_remote(client.workspace, remote.url, REMOTE_KEY, Task(), "far")
    rival = Request("far-away", {"engine": "far"})
    request = BenchmarkRequest(Study.ENGINES, entry, SHORT, rivals=(rival,))
    ours, theirs = benchmark(client, request, Task())
    assert ours.label != theirs.label and theirs.measurement.decode_tps > 0
    assert (theirs.machine, theirs.measurement.ram_used_mib) == (None, None)
    assert theirs.predicted.decode_tps is None


def test_the_same_file_is_compared_on_ollama(client, llama_server, starter, ollama):
    entry = Request(str(starter), small_options(llama_server))
    rival = Request(str(starter), small_options("ollama"))
    request = BenchmarkRequest(Study.ENGINES, entry, Method(6, 1, 1, 16), rivals=(rival,))
    task = Task(ask=lambda question: Answer(question.choices[0].key))
    _, theirs = benchmark(client, request, task)
    assert theirs.label == "ollama" and theirs.measurement.decode_tps > 0
    assert (
        theirs.measurement.acceptance is None and "Fitroom's clock" in theirs.measurement.notes[0]
    )


def test_random_tokens_time_a_model_of_noise_on_the_fallback_engine(client, b9222):
    entry = Request(str(assets.standin("tiny", "--random")), small_options(b9222, mtp=0))
    request = BenchmarkRequest(Study.SINGLE, entry, Method(12, 2, 1, 32), random_tokens=True)
    assert benchmark(client, request, Task())[0].measurement.prefill_tps > 0

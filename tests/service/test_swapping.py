"""Which models stay, on a card that is too small for two, and the prompts that outlive them."""

import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import anthropic
import openai
import pytest

from fitroom.core.server import Phase
from fitroom.core.task import Answer, Task
from fitroom.engines.llama_cpp.saved_prompts import trim, usable_folder
from fitroom.launch.pool import Pool
from fitroom.launch.request import Request
from fitroom.launch.server import Overrides
from fitroom.launch.server_settings import prompt_folder, prompts_path
from fitroom.service.model_names import ModelNames
from tests.fixtures.gateway import ALPHA, BETA, EMBEDDER, HELLO, call, listen, loaded, send
from tests.fixtures.serving import is_gone, small_options, until

ROOM_FOR_ONE = "Small Card:1435:128:7000"
LONG = [{"role": "system", "content": "Long instructions. " * 40}, *HELLO]


def test_the_official_clients_swap_two_models_and_use_a_third_on_a_small_card(
    pool, shelf, cards, cuda_server
):
    cards(ROOM_FOR_ONE)
    endpoint = listen(pool, cuda_server, reserve_mib=512)
    keyed = {"api_key": endpoint.api_key, "max_retries": 0}
    one_token = {"messages": HELLO, "max_tokens": 1}  # the simulated card's answers are noise
    with (
        openai.OpenAI(base_url=endpoint.api_url, **keyed) as first,
        anthropic.Anthropic(base_url=endpoint.url, **keyed) as second,
    ):
        assert first.chat.completions.create(model=ALPHA, **one_token).model == ALPHA
        alpha = loaded(pool)[ALPHA]
        assert alpha.launch.plan.verdict == "gpu"
        assert first.embeddings.create(model=EMBEDDER, input="a").data
        assert loaded(pool)[ALPHA].pid == alpha.pid
        assert second.messages.create(model=BETA, **one_token).model == BETA
        assert loaded(pool).keys() == {BETA, EMBEDDER} and is_gone(alpha.pid)
        assert pool.server.state.value.launch.plan.devices
        assert pool.started.ref == str(shelf[1]) and not pool.alerts()

        with ThreadPoolExecutor(1) as other, closing(pool.roster.queue(BETA)) as in_mid_answer:
            in_mid_answer.granted.result()
            waiting = other.submit(first.chat.completions.create, model=ALPHA, **one_token)
            until(lambda: pool.roster.main.holds)
            assert loaded(pool)[BETA].phase is Phase.READY and not waiting.done()
        assert waiting.result().model == ALPHA
        with closing(pool.roster.queue(ALPHA)), closing(pool.roster.queue(BETA)) as hanging_up:
            until(lambda: pool.roster.main.holds)
            hanging_up.granted.cancel()
            until(lambda: not pool.roster.main.holds)
        for name in (BETA, ALPHA):
            second.messages.create(model=name, **one_token)
        assert f"{ALPHA} and {BETA}" in pool.alerts()[0].text

        until(lambda: not loaded(pool)[ALPHA].requests)  # a client has its answer a moment sooner
        pool.pin(ALPHA, True)
        pinned = loaded(pool)[ALPHA]
        second.messages.create(model=BETA, **one_token)
        assert loaded(pool)[ALPHA] == pinned and loaded(pool)[BETA].launch.plan.verdict == "cpu"


@pytest.mark.skipif(os.name == "nt", reason="the rig's Windows engine, b10605, reads it all again")
def test_a_long_conversation_is_not_read_again_after_a_sleep_a_swap_and_a_restart(
    workspace, shelf, llama_server
):
    messages = list(LONG)

    def tokens_read(pool):
        reply = send(pool.port.endpoint, model=ALPHA, messages=messages, max_tokens=12).json()
        messages.extend([reply["choices"][0]["message"], {"role": "user", "content": "More"}])
        return reply["timings"]["prompt_n"]

    def run(pool, path, **settings):
        pool.run(Request(str(path), small_options(llama_server)), Task(), Overrides(0, settings))

    with closing(Pool(workspace)) as pool:
        run(pool, shelf[0], sleep_seconds=1)
        assert tokens_read(pool) > 700
        assert call(pool.port.endpoint, "GET", "/props").ok
        until(lambda: pool.server.needs_waking)
        assert call(pool.port.endpoint, "GET", "/props").ok and pool.server.needs_waking
        assert tokens_read(pool) < 100
        run(pool, shelf[1])
        assert send(pool.port.endpoint, messages=LONG).json()["timings"]["cache_n"] == 0
        assert tokens_read(pool) < 100
        assert loaded(pool)[ALPHA].launch.plan.context == 2048  # as the user ran it
    files = list(prompts_path(workspace).iterdir())
    assert len(files) == 2
    assert os.name != "posix" or {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}

    with closing(Pool(workspace)) as pool:
        run(pool, shelf[0])
        assert tokens_read(pool) < 100
        pool.unload(ALPHA)
        newest = max(prompts_path(workspace).iterdir(), key=lambda file: file.stat().st_mtime)
        assert trim(prompts_path(workspace), newest.stat().st_size + 1) and newest.exists()
        assert len(list(prompts_path(workspace).iterdir())) == 1
        with newest.open("r+b") as file:
            file.seek(newest.stat().st_size // 2)
            file.write(b"damage")
        assert tokens_read(pool) > 700
        run(pool, shelf[0], saved_prompts_gib=0)
    assert not list(prompts_path(workspace).iterdir())


def test_a_model_that_cannot_load_is_refused_and_the_current_one_comes_back(
    pool, shelf, llama_server
):
    endpoint = listen(pool, llama_server)
    assert send(endpoint, model=ALPHA).ok
    pool.unload("fitroom")
    pool.names.options = {**pool.names.options, "raw_flags": ("--no-such-flag",)}
    refused = send(endpoint, model=BETA)
    assert not refused.ok and "The engine" in refused.json()["error"]["message"]
    pool.names.options = small_options(llama_server)
    assert send(endpoint).json()["model"] == ALPHA


def test_the_last_model_answers_to_other_names_though_it_embeds_and_is_loaded_already(
    pool, shelf, llama_server
):
    endpoint = listen(pool, llama_server)
    assert send(endpoint, "/v1/embeddings", model=EMBEDDER, input="a").ok
    pool.names.current_id, pid = EMBEDDER, loaded(pool)[EMBEDDER].pid
    assert send(endpoint, "/v1/embeddings", model="text-embedding-3-small", input="a").ok
    assert loaded(pool)[EMBEDDER].pid == pid


def test_a_sleeping_model_gives_only_its_own_last_reply_and_sleeps_through_a_measurement(
    pool, shelf, llama_server
):
    for path in shelf[:2]:
        pool.run(Request(str(path), small_options(llama_server)), Task(), Overrides(0))
        if path == shelf[1]:
            pool.server.sleep()
        assert call(pool.port.endpoint, "GET", "/props").json()["model_path"].endswith(path.name)
    pool.server.sleep()
    with pool.exclusive_use(Task(ask=lambda question: Answer("stop"))):
        until(lambda: pool.server.is_paused)
    until(lambda: pool.server.needs_waking)
    assert send(pool.port.endpoint).ok


def test_a_model_that_a_measurement_paused_is_back_before_another_is_planned(
    pool, shelf, llama_server
):
    endpoint = listen(pool, llama_server)
    assert send(endpoint, model=ALPHA).ok
    seen = []
    with ThreadPoolExecutor(1) as client:
        with pool.exclusive_use(Task(ask=lambda question: Answer("stop"))):
            waiting = client.submit(send, endpoint, model=BETA)
            until(lambda: pool.server.is_paused and pool.roster.waiting())
            pool.roster.loaded.subscribe(lambda now: seen.append([each.phase for each in now]))
        assert waiting.result().ok
    assert {phases[0] for phases in seen if len(phases) == 2} == {Phase.READY}


def test_no_prompt_is_saved_with_an_adapter_which_may_be_trained_again(pool, shelf, llama_server):
    folder = prompt_folder(pool.workspace, Overrides())
    for flags, expected in (((), folder), (("--lora", str(shelf[1])), None)):
        request = Request(str(shelf[0]), {**small_options(llama_server), "raw_flags": flags})
        assert usable_folder(folder, pool.plan(pool.fetch(request, Task()), Task())) is expected


def test_no_engine_is_fetched_on_a_clients_word(pool, shelf):
    refused = send(pool.listen(Overrides(0), Task()), model=ALPHA)
    assert refused.status_code == 400 and "fitroom engine install" in refused.text


@pytest.mark.parametrize("folder", ["a", "z"])
def test_a_second_file_of_the_same_name_does_not_take_the_first_ones_id(workspace, shelf, folder):
    def refs():
        return {named.id: named.model.ref for named in ModelNames(workspace).listed()}

    before = refs()
    (other := workspace.models_folder() / folder).mkdir()
    shutil.copy(shelf[0], other)
    assert refs().items() > before.items() and f"{ALPHA}-2" in refs()


def test_the_engines_web_page_needs_no_key_and_does_not_wake_it(run, pool, b9222):
    endpoint = run(engine=b9222, mtp=0).endpoint
    page = call(endpoint, "GET", "/", key=False)
    assert page.ok and "<html" in page.text
    pool.server.sleep()
    assert call(endpoint, "GET", "/", key=False).text == page.text and pool.server.needs_waking
    assert call(endpoint, "GET", "/v1/models", key=False).status_code == 401

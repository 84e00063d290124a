"""What the real hub does that a plain file server does not: signatures, tokens and proxies."""

import threading
from urllib.parse import urlsplit

import pytest

from fitroom.core.errors import Cancelled, FitroomError
from fitroom.core.task import Task
from fitroom.models import starter
from fitroom.models.find import find_model, list_quants, search_hub
from fitroom.models.hub import endpoint as hub_module
from fitroom.models.hub.endpoint import HubSettings, open_hub
from fitroom.models.library.pull import pull
from fitroom.models.shapes import read_shape
from fitroom.net import download
from tests.rig.canned import CannedServer
from tests.rig.socks import SocksProxy

pytestmark = pytest.mark.usefixtures("hurried")
REPO = "Maker/Pebble-GGUF"
WORDY = {"tokenizer.ggml.tokens": [f"w{n}" for n in range(40_000)]}  # takes several ranges


@pytest.fixture(autouse=True)
def no_token_refused_yet(monkeypatch):
    monkeypatch.setattr(hub_module, "_refused", set())


def log_in(folder, token, encoding="ascii"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "token").write_text(token, encoding=encoding)


def tokens_sent(hub):
    return {request.headers.get("Authorization") for request in hub.requests} - {None}


def test_headers_are_read_through_one_signed_address_with_no_refusal(workspace, hub, publish):
    publish(REPO, "Pebble-Q4_0.gguf", extra=WORDY)
    model, steps = find_model(workspace, REPO, Task()), []
    hub.requests.clear()
    assert read_shape(workspace, model, Task(report=steps.append)).vocab_size == 40_000
    assert [request.server for request in hub.requests][:4] == ["hub", *["storage"] * 3]
    assert (hub.refusals, len(steps)) == ([], 1)


def test_a_very_large_file_is_fetched_in_ranges(workspace, hub, publish, monkeypatch):
    original, hub.largest_body = publish(REPO, "Pebble-Q4_0.gguf", rows=3000), 50_000
    monkeypatch.setattr(download, "_LARGEST_RANGE_BYTES", 50_000)
    path = pull(workspace, find_model(workspace, REPO, Task()), Task()).path
    assert (path.read_bytes(), hub.refusals) == (original.read_bytes(), [])
    assert hub.bytes_served == original.stat().st_size


def test_a_tree_is_read_through_all_its_pages(workspace, hub, publish):
    hub.metadata, hub.page_size = "only_tree", 2
    for quant in ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"):
        publish(REPO, f"Pebble-{quant}.gguf")
    assert len(list_quants(workspace, REPO, Task()).models) == 5


@pytest.mark.parametrize("first", ["search", "list", "header", "download"])
def test_an_expired_login_is_named_once_and_stops_nothing_public(
    workspace, hub, publish, login_folder, first
):
    publish(REPO, "Pebble-Q4_0.gguf")
    model, told = find_model(workspace, REPO, Task()), []
    log_in(login_folder, "hf_old")
    hub.expired.add("hf_old")
    task = Task(tell=told.append)
    work = {
        "search": lambda: search_hub(workspace, "pebble", task),
        "list": lambda: list_quants(workspace, REPO, task).live,
        "header": lambda: read_shape(workspace, model, task),
        "download": lambda: pull(workspace, model, task).path,
    }
    assert work.pop(first)() and all(rest() for rest in work.values())
    [notice] = told
    assert str(login_folder / "token") in notice and "hf_old" not in notice


def test_the_starter_is_asked_for_again_without_a_bad_token(workspace, hub, monkeypatch):
    hub.add(starter.REPO, "other.json", b"{}")
    monkeypatch.setenv("HF_TOKEN", "hf_old")
    hub.expired.add("hf_old")
    with pytest.raises(FitroomError, match="does not have the starter"):
        pull(workspace, find_model(workspace, "starter", Task()), Task())
    assert ["Authorization" in request.headers for request in hub.requests] == [True, False]


def test_a_gated_model_names_the_place_of_the_bad_token(workspace, hub, publish):
    publish(REPO, "Pebble-Q4_0.gguf")
    hub.gated[REPO] = "hf_new"
    hub.expired.add("hf_old")
    workspace.secrets.set("hub_token", "hf_old")
    with pytest.raises(FitroomError, match=r"token in Settings.*is gated"):
        pull(workspace, find_model(workspace, REPO, Task()), Task())


def test_a_browser_login_is_renewed_and_can_be_withheld(fitroom, hub, publish, login_folder):
    publish(REPO, "Pebble-Q4_0.gguf")
    log_in(login_folder, "hf_old")
    stored = "[me]\nhf_token = hf_old\nrefresh_token = again\nexpires_at = 1\n"
    (login_folder / "stored_tokens").write_text(stored)
    hub.expired.add("hf_old")
    hub.renewals["again"] = hub.gated[REPO] = "hf_new"
    withheld = fitroom("pull", REPO, status=1, env={"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"})
    assert ("is gated" in withheld.stderr, tokens_sent(hub)) == (True, set())
    fitroom("pull", REPO)
    assert tokens_sent(hub) == {"Bearer hf_new"}


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16"])
def test_another_programs_login_is_not_given_to_a_mirror(
    workspace, login_folder, monkeypatch, nowhere, encoding
):
    monkeypatch.delenv("HF_ENDPOINT")
    log_in(login_folder, "hf_login\r\n", encoding)
    assert open_hub(workspace).token == "hf_login"
    workspace.settings.update(HubSettings, endpoint=nowhere)
    assert open_hub(workspace).token is None


@pytest.mark.parametrize("scheme", ["socks5h", "socks"])
def test_a_socks_proxy_carries_the_listing_the_header_and_the_file(
    workspace, hub, publish, monkeypatch, scheme
):
    original = publish(REPO, "Pebble-Q4_0.gguf")
    with SocksProxy({"hub.invalid": urlsplit(hub.url).port, "127.0.0.1": None}) as proxy:
        monkeypatch.setenv("HF_ENDPOINT", "http://hub.invalid")
        monkeypatch.setenv("ALL_PROXY", f"{scheme}://{proxy.address}")
        model = find_model(workspace, REPO, Task())
        assert read_shape(workspace, model, Task()).name == "Pebble 0"
        assert pull(workspace, model, Task()).path.read_bytes() == original.read_bytes()
    assert proxy.asked.count("hub.invalid") == 3


def test_a_proxy_that_is_down_or_misspelt_is_named(workspace, monkeypatch, nowhere):
    monkeypatch.setenv("HF_ENDPOINT", "http://hub.invalid")
    model = find_model(workspace, "starter", Task())
    for scheme, words in (("socks5h", "through the proxy"), ("sox", "Correct HTTPS_PROXY")):
        monkeypatch.setenv("ALL_PROXY", nowhere.replace("http", scheme))
        for work in (
            lambda: search_hub(workspace, "a", Task()),
            lambda: pull(workspace, model, Task()),
        ):
            with pytest.raises(FitroomError, match=words):
                work()


def test_a_listing_that_hangs_can_be_cancelled(workspace, monkeypatch):
    task, released = Task(), threading.Event()

    def hang(_):
        task.cancel.request()
        released.wait(60)
        return 404, {}, b""

    with CannedServer(hang) as mirror:
        monkeypatch.setenv("HF_ENDPOINT", mirror.root)
        with pytest.raises(Cancelled):
            list_quants(workspace, REPO, task)
        released.set()


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "CURL_CA_BUNDLE"])
def test_a_variable_that_names_no_certificate_file_stops_no_listing(
    fitroom, publish, tmp_path, variable
):
    publish(REPO, "Pebble-Q4_0.gguf")
    stale = {"REQUESTS_CA_BUNDLE": "", variable: str(tmp_path / "uninstalled" / "cacert.pem")}
    assert REPO in fitroom("models", "search", "Pebble", env=stale).stdout

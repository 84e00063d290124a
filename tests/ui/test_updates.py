import pytest

from fitroom.core.task import Task
from fitroom.engine_setup.update_settings import UpdateSettings
from fitroom.engines.llama_cpp.builds import known_builds
from fitroom.engines.llama_cpp.updates import install_recommended
from tests.rig.newer_engine import NEWER_BUILD
from tests.rig.small_models import flint_file


@pytest.fixture
def outdated(rig, workspace, releases, llama_server):
    install_recommended(workspace, Task())
    releases.publish_newer(llama_server)


def test_one_button_updates_the_engine_that_a_model_needs(outdated, window, user, tmp_path):
    window.show_source(str(flint_file(tmp_path / "flint.gguf")))
    user.reads("This model needs llama.cpp b11804")
    user.presses("Update the engine")
    user.reads("The engine is updated")
    user.waits(lambda: "This model needs" not in user.text())
    assert not user.buttons("Update the engine")


def test_settings_checks_on_request_and_then_weekly(outdated, window, user, workspace):
    window.show_page("settings")
    user.presses("Check now")
    user.reads(f"llama.cpp b{NEWER_BUILD} is available")
    user.waits(lambda: user.buttons("Check every week"))
    user.buttons("Check every week")[0].click()
    user.waits(lambda: workspace.settings.read(UpdateSettings).weekly)
    window.show_page("library")
    window.weekly_check.look()
    user.presses("Update the engine")
    user.reads("The engine is updated")
    assert known_builds(workspace)[0].tag == f"b{NEWER_BUILD}"

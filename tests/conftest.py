import os

from hypothesis import settings

os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")
settings.register_profile("suite", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("suite")

pytest_plugins = ["tests.fixtures.data", "tests.fixtures.engines", "tests.fixtures.window"]

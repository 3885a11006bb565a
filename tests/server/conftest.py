import json

import pytest

from tests.endpoint import serving
from tests.server.hub import empty_hub
from tests.server.serving import Server
from tests.synthesis.teaching import classroom


@pytest.fixture(scope="session")
def hub():
    with empty_hub() as hub:
        yield hub


@pytest.fixture(scope="session")
def teacher():
    with serving(classroom) as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny, hub, teacher):
    flags = ("--endpoints", json.dumps({teacher.url: "TEACHER"}), "--max_upload_mb", 2)
    with Server(tmp_path_factory.mktemp("server") / "workspace", tiny, hub, *flags) as server:
        yield server

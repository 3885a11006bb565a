import json

import pytest

# The fixtures import what they need, since `make test-gpu` loads this file on machines without a browser or a server.


@pytest.fixture(scope="session")
def server(tmp_path_factory, tiny, hub, teacher):
    """One for all these tests, since its helpers are slow to start. So none may count on an empty workspace."""
    from tests.server.serving import Server

    flags = "--endpoints", json.dumps({teacher.url: "TEACHER"})
    with Server(tmp_path_factory.mktemp("page") / "workspace", tiny, hub, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    """Playwright keeps an event loop running, which must not be there for other tests."""
    from tests.server.page.browsing import chromium

    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, server):
    from tests.server.page.browsing import signed_in

    with signed_in(browser, server) as page:
        yield page

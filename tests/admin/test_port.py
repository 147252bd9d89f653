import asyncio

import pytest

from sidecar.admin.port import AdminPort
from tests.harness.mcp import echo
from tests.harness.service import fetch


@pytest.fixture
async def admin(replica):
    runtime = (await replica(echo())).runtime
    port = AdminPort(runtime)
    yield runtime, f"http://127.0.0.1:{await port.listen('127.0.0.1', 0)}"
    await port.close()


async def test_the_probes_answer_while_the_event_loop_is_busy_but_not_for_ever(admin):
    runtime, url = admin
    # `fetch` blocks, so the service's loop stands still from here on.
    assert [fetch(f"{url}/{probe}")[0] for probe in ("healthz", "readyz")] == [200, 200]
    runtime.last_beat -= 60
    status, text = fetch(f"{url}/healthz")
    assert status == 503
    assert "has not turned" in text


async def test_the_other_routes_are_handed_to_the_service(admin):
    _, url = admin
    assert (await asyncio.to_thread(fetch, f"{url}/status"))[1]["servers"][0]["state"] == "serving"
    assert (await asyncio.to_thread(fetch, f"{url}/absent"))[0] == 404

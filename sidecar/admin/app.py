"""The admin routes that read the service's state, and so run on its event loop."""

import json
from functools import partial

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from sidecar.admin.console import add_console
from sidecar.admin.state_metrics import StateCollector
from sidecar.runtime.service import Runtime


def make_app(runtime: Runtime) -> web.Application:
    collector = StateCollector(runtime)

    async def status(_: web.Request) -> web.Response:
        return web.json_response(runtime.status(), dumps=partial(json.dumps, indent=2, ensure_ascii=False, default=str))

    async def metrics(_: web.Request) -> web.Response:
        body = generate_latest(collector)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    app = web.Application()
    app.add_routes([web.get("/status", status), web.get("/metrics", metrics)])
    add_console(app, runtime)
    return app

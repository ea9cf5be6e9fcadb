"""The routes of `sdfast serve` as one ASGI application."""

import fastapi
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from sdfast.server.access import Access
from sdfast.server.failures import failure_of
from sdfast.server.guard import Guard, Logins, json_reply, reply_with
from sdfast.server.images import image_routes
from sdfast.server.live import LiveSession
from sdfast.server.schema import ERRORS, complete_schema
from sdfast.server.service import Service


def create_app(service: Service, access: Access, logins: Logins | None = None) -> fastapi.FastAPI:
    # FastAPI's own pages of documentation would load scripts from other hosts.
    app = fastapi.FastAPI(title="sdfast", version="1", docs_url=None, redoc_url=None)
    app.add_middleware(Guard, access=access, metrics=service.metrics, logins=logins)
    app.include_router(image_routes(service), responses=ERRORS)

    @app.exception_handler(HTTPException)
    async def refuse(request: fastapi.Request, error: HTTPException) -> fastapi.Response:
        return reply_with(request, failure_of(error))

    @app.websocket("/v1/live")
    async def live(socket: fastapi.WebSocket) -> None:
        await LiveSession(socket, service).run()

    @app.get("/health", responses={503: {"description": "Alive, but loading or stopping."}})
    async def health() -> fastapi.Response:
        """200 once the server is ready for pictures."""
        state = await service.state()
        return json_reply(
            {"alive": True, "ready": state == "ready", "state": state}, 200 if state == "ready" else 503
        )

    @app.get("/health/live")
    async def alive() -> dict[str, bool]:
        """200 whenever the server answers at all."""
        return {"alive": True}

    @app.get("/metrics", response_class=fastapi.responses.PlainTextResponse)
    def metrics() -> fastapi.Response:
        """In Prometheus's text format."""
        return fastapi.Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    complete_schema(app, access.locked)
    return app

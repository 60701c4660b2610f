"""The studio's HTTP server: the page, the API's routes, and the process's start and shutdown."""

import logging
import os
import secrets
import signal
import socket
import threading
import webbrowser
from collections.abc import Callable

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp
from tqdm import tqdm

from fenerf_jax.errors import UserError
from fenerf_jax.studio.events import EventCallback, JsonObject
from fenerf_jax.studio.jobs import JobRunner
from fenerf_jax.studio.middleware import AccessControlMiddleware, is_loopback
from fenerf_jax.studio.requests import StudioRequest, parse_request
from fenerf_jax.studio.service import StudioService
from fenerf_jax.studio.warm_up import warm_up
from fenerf_jax.utils.console import print_message

_INTERRUPTED_EXIT_STATUS = 130

type _Handler = Callable[[StudioRequest, EventCallback], JsonObject]


class StudioServer(uvicorn.Server):
    """Serves the page and the API of `service`. `token` protects the API."""

    def __init__(self, service: StudioService, token: str | None = None) -> None:
        self.jobs = JobRunner()
        app = AccessControlMiddleware(_make_app(service, self.jobs), token)
        super().__init__(
            uvicorn.Config(
                app, log_level="warning", lifespan="off", ws="none", timeout_graceful_shutdown=1
            )
        )

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Otherwise uvicorn waits for the running jobs, and then logs their cancellation.
        self.jobs.close_streams()
        await super().shutdown(sockets)


def _make_app(service: StudioService, jobs: JobRunner) -> ASGIApp:
    async def get_info(_: Request) -> Response:
        return JSONResponse(service.get_info() | {"done": True})

    async def upload_file(request: Request) -> Response:
        key, content = request.path_params["key"], await request.body()
        try:
            await run_in_threadpool(service.files.add_file, key, content)
        except OSError as error:
            return JSONResponse({"error": f"The studio cannot store the upload: {error}."}, 507)
        return JSONResponse({"done": True})

    def make_job_route(path: str, handler: _Handler) -> Route:
        async def respond(http_request: Request) -> Response:
            body = await http_request.body()

            def run_job(on_event: EventCallback) -> JsonObject:
                request = parse_request(body)
                if request.model not in ("", service.model_id):
                    return {"error": "The studio now runs another model.", "reconnect": True}
                return handler(request, on_event)

            return StreamingResponse(jobs.stream_events(run_job), media_type="application/x-ndjson")

        return Route(path, respond, methods=["POST"])

    routes = [
        Route("/api/info", get_info, methods=["POST"]),
        Route("/api/files/{key}", upload_file, methods=["POST"]),
        make_job_route("/api/render", service.render_frame),
        make_job_route("/api/edit", service.fit_edits),
        make_job_route("/api/open", service.open_files),
        make_job_route("/api/export", service.export_file),
        Mount("/", StaticFiles(packages=[(__package__, "page")], html=True)),
    ]
    # A reload can abort a request in the middle of its body.
    return Starlette(routes=routes, exception_handlers={ClientDisconnect: lambda *_: Response()})


def create_listener(host: str, port: int) -> socket.socket:
    """Returns a listening socket. Port 0 selects a free port."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise UserError(
            f"Cannot listen on {host}, port {port} ({error.strerror}); choose another --port."
        ) from error
    # Connections inherit this. Nagle's algorithm would delay the end of a frame by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def run_server(service: StudioService, listener: socket.socket, open_browser: bool) -> None:
    """Prints the URL and serves. A signal ends the process. A non-loopback address has a token."""
    host, port = listener.getsockname()[:2]
    token = None if is_loopback(host) else secrets.token_urlsafe(24)
    name = socket.gethostname() if host in ("0.0.0.0", "::") else host
    url = f"http://[{name}]:{port}/" if ":" in name else f"http://{name}:{port}/"
    if token:
        url += f"#{token}"  # Browsers never send the fragment, so the token stays out of logs.
    tqdm.set_lock(threading.RLock())  # Its default is a semaphore, which `os._exit` would leak.
    server = StudioServer(service, token)
    # Closing the terminal must also delete the uploads. A signal that nohup ignores stays ignored.
    stop_signals = [x for x in signal.Signals if x.name in ("SIGTERM", "SIGHUP")]
    stop_signals = [x for x in stop_signals if signal.getsignal(x) == signal.SIG_DFL]
    # uvicorn stops on SIGINT even in a background job, which would otherwise skip the cleanup.
    for stop_signal in (signal.SIGINT, *stop_signals):
        signal.signal(stop_signal, signal.default_int_handler)
    try:
        print_message(f"The studio is at {url}\nCtrl-C stops it.")
        if open_browser and not token:  # Other users could read a token in the command line.
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
        arguments = service, server.jobs.wait_until_idle
        threading.Thread(target=warm_up, args=arguments, daemon=True).start()
        server.run([listener])
    except KeyboardInterrupt:
        logging.disable()  # Jobs that are still running fail once their files are deleted.
        service.files.close()
        # A thread inside XLA cannot be interrupted, and a normal exit would wait for it or crash.
        os._exit(_INTERRUPTED_EXIT_STATUS)
    finally:
        for stop_signal in stop_signals:
            signal.signal(stop_signal, signal.SIG_DFL)

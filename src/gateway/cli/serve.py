"""`gateway serve`: listens first, so that /health can say that the models are loading."""

import asyncio
import errno
import ipaddress
import json
import logging
import shlex
import socket
from pathlib import Path

import uvicorn

from gateway.api.app import create_app
from gateway.cli import console, report
from gateway.cli.state import response_store
from gateway.config.settings import Settings
from gateway.core.errors import LoadError
from gateway.service.live import LiveModels
from gateway.service.model import AnyModel
from gateway.service.registry import Registry
from gateway.store.responses import ResponseStore

log = logging.getLogger(__name__)

_DESCRIBED = 50


class _Server(uvicorn.Server):
    def __init__(self, registry: Registry, live: LiveModels, store: ResponseStore, api_key: str | None) -> None:
        app = create_app(registry, live, store, api_key)
        # Longer than the clients' own 5 s, or they would now and then reuse a connection just as it closes.
        timeouts = {"timeout_keep_alive": 75, "timeout_graceful_shutdown": 5}
        super().__init__(uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", ws="none", **timeouts))  # type: ignore[arg-type]
        self.registry = registry
        self.loading: asyncio.Task[None] | None = None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.loading:
            self.loading.cancel()
        await self.registry.close()  # first, so that open streams end with an error and don't hold up the exit
        await super().shutdown(sockets)


def listen(host: str, port: int, open_to_all: bool) -> socket.socket:
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        if not open_to_all and not ipaddress.ip_address(address[0]).is_loopback:
            raise LoadError(f"--host {host} would let anyone use the server. Set GATEWAY_API_KEY, or pass --no-auth.")
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise LoadError(
                f"port {port} is taken on {host}. Stop what uses it, or choose another with --port."
            ) from None
        raise LoadError(f"can't listen on {host}, port {port}: {error}. Check --host and --port.") from None


async def serve(
    settings: Settings, listener: socket.socket, api_key: str | None, state: Path, retention_days: float
) -> None:
    async with response_store(state, retention_days) as store:
        await _serve(settings, listener, api_key, store)


async def _serve(settings: Settings, listener: socket.socket, api_key: str | None, store: ResponseStore) -> None:
    registry = Registry(settings, console.show_progress)
    live = LiveModels(registry, on_load=lambda model: _describe([model]))
    server = _Server(registry, live, store, api_key)

    async def load() -> None:
        try:
            await live.run(on_start=lambda: _announce(registry, listener, bool(api_key)))
        except Exception:
            server.should_exit = True
            raise

    server.loading = loading = asyncio.create_task(load())
    try:
        await server.serve([listener])
        if loading.done() and not loading.cancelled():
            loading.result()
    finally:
        loading.cancel()
        await registry.close()


def _describe(models: list[AnyModel]) -> None:
    for model in models[:_DESCRIBED]:
        log.info("%s", report.summary(model))
    if len(models) > _DESCRIBED:
        log.info("and %d more models, which /v1/models lists", len(models) - _DESCRIBED)
    if unquantized := [model.plan.name for model in models[:_DESCRIBED] if report.lacks_qlora_base(model)]:
        log.info("%s: %s", ", ".join(unquantized), report.QLORA_NOTE)


def _announce(registry: Registry, listener: socket.socket, has_key: bool) -> None:
    _describe(models := registry.catalog.models)
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
    if not models:
        print(f"Serving at {url}. It has no model yet: put one in {registry.settings.adapters}", flush=True)
        return
    first = min(models, key=lambda model: model.plan.embeds).plan
    chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 50}
    route, fields = ("embeddings", {"input": "Hello"}) if first.embeds else ("chat/completions", chat)
    body = {"model": first.name, **fields}
    key = ' -H "Authorization: Bearer $GATEWAY_API_KEY"' if has_key else ""
    print(f"Serving at {url}. Try: curl {url}/{route}{key} -d {shlex.quote(json.dumps(body))}", flush=True)

"""Who may ask a server: with `TVEC_API_KEY`, only those who have that key."""

import os
import secrets
import socket
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from registry.errors import InputError


def check_host(host: str, behind_proxy: bool) -> None:
    """Refuse to listen beyond loopback, unless a key or a proxy guards the server."""
    try:
        addresses = {found[4][0] for found in socket.getaddrinfo(host or None, 0, flags=socket.AI_PASSIVE)}
    except (OSError, UnicodeError):
        raise InputError(f"There is no address {host!r:.80} to listen on.") from None
    if not (api_key() or behind_proxy or all(ip_address(address).is_loopback for address in addresses)):
        raise InputError(
            f"Anyone who reaches {host} could use this server. Set TVEC_API_KEY, and have clients send it as a bearer "
            "token. If a proxy already checks who they are, give --behind-proxy."
        )


def guarded(app: ASGIApp) -> ASGIApp:
    """An application that wants the key on all routes but `/ping`, if there is one."""
    key = api_key()

    async def checking(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] == "/ping":
            return await app(scope, receive, send)
        scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and secrets.compare_digest(token.strip().encode("latin-1"), os.fsencode(key)):
            return await app(scope, receive, send)
        message = "Send the server's key, as `Authorization: Bearer KEY`."
        # MLflow's clients read the first two fields, and OpenAI's the third.
        fields = {"error_code": "UNAUTHENTICATED", "message": message, "error": {"message": message}}
        return await JSONResponse(fields, 401, {"WWW-Authenticate": "Bearer"})(scope, receive, send)

    return checking if key else app


def api_key() -> str:
    """The key that clients need, if there is one."""
    return os.environ.get("TVEC_API_KEY", "").strip()

"""A NATS URL, with the options that it may carry and the secrets that it must not show."""

from __future__ import annotations

import os
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from tuplegrid_space.errors import Invalid

URL_VARIABLE = "TUPLEGRID_URL"
_OPTIONS = ("ca", "cert", "key", "creds", "replicas")
_FORM = (
    "nats://user:password@host:4222 (or tls://...), with any of / ? # , [ ] in the password percent-encoded"
)


@dataclass(frozen=True)
class Address:
    servers: list[str]
    """Without credentials, so safe to show."""
    login: dict[str, str] = field(repr=False)
    options: dict[str, str]

    @classmethod
    def parse(cls, url: str | None) -> Address:
        """`nats://user:password@host:4222?ca=FILE`; more servers follow after commas."""
        url = (url or os.environ.get(URL_VARIABLE, "")).strip()
        if not url:
            raise Invalid(f"no server is named: pass its URL, or set {URL_VARIABLE}")
        servers, logins = [], []
        options: dict[str, str] = {}
        for text in url.split(","):
            try:
                parts = urlsplit(text if "://" in text else f"nats://{text}")
                usable = parts.scheme in ("nats", "tls") and parts.hostname and parts.port != 0
            except ValueError:
                usable = False
            if not usable or parts.path.strip("/") or parts.fragment or "@" in parts.query:
                raise Invalid(f"the server's URL must look like {_FORM}")
            servers.append(f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}")
            options.update(parse_qsl(parts.query))
            logins.append(_login_of(parts))
        # Otherwise what comes before a comma in a password would be looked up, and shown, as a host.
        if any(login and login != logins[0] for login in logins):
            raise Invalid(f"servers share the credentials of the first, which must look like {_FORM}")
        if options.keys() - _OPTIONS or options.get("replicas", "1") not in list("12345"):
            raise Invalid(f"the server's URL takes only these options: {', '.join(_OPTIONS)} (1 to 5)")
        return cls(servers, logins[0], options)

    def __str__(self) -> str:
        return ",".join(self.servers)

    def connect_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {**self.login}
        if "creds" in self.options:
            options["user_credentials"] = _checked_creds(self.options["creds"])
        if self.options.keys() & {"ca", "cert"}:
            options["tls"] = ssl.create_default_context(cafile=self.options.get("ca"))
            if "cert" in self.options:
                options["tls"].load_cert_chain(self.options["cert"], self.options.get("key"))
        return options


def _login_of(parts: SplitResult) -> dict[str, str]:
    if parts.password is not None:
        return {"user": unquote(parts.username or ""), "password": unquote(parts.password)}
    return {"token": unquote(parts.username)} if parts.username else {}


def _checked_creds(file: str) -> str:
    """nats-py would search a file of any other form for ever."""
    content = Path(file).read_bytes()
    if b"BEGIN NATS USER JWT" not in content or b"BEGIN USER NKEY SEED" not in content:
        raise Invalid(f"{file} is not a NATS credentials file, which holds a user's JWT and seed")
    return file

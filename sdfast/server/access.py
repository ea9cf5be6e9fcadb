"""Where the server listens, and who may use it."""

import ipaddress
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from sdfast.errors import SdfastError


@dataclass(frozen=True)
class Access:
    host: str = "127.0.0.1"
    port: int | None = None  # None takes the first free one
    login: tuple[str, str] | None = field(default=None, repr=False)
    open_to_all: bool = False
    keys: tuple[str, ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        if self.locked and self.open_to_all:
            raise SdfastError(f"give {'--auth' if self.login else '--api-key'} or --no-auth, not both")
        if not all(key.isascii() and key.isprintable() and key.split() == [key] for key in self.keys):
            raise SdfastError("an API key should be ASCII letters, digits or signs, with no spaces")
        if self.private and not is_loopback(self.host):
            raise SdfastError(
                f"--host {self.host} lets other machines in: add --api-key KEY, for the page "
                "--auth USER:PASSWORD, or --no-auth if anyone who can reach it may use it"
            )

    @classmethod
    def from_flags(
        cls, host: str, port: int | None, auth: str | None, no_auth: bool, keys: Sequence[str] | None = None
    ) -> Self:
        user, _, password = (auth or "").partition(":")
        if auth is not None and not (user.strip() and password):
            raise SdfastError("--auth should be USER:PASSWORD, with neither of them empty")
        if not host.strip():
            raise SdfastError("--host is empty")
        return cls(host, port, (user.strip(), password) if auth else None, no_auth, tuple(keys or ()))

    @property
    def locked(self) -> bool:
        return bool(self.login or self.keys)

    @property
    def private(self) -> bool:
        """Whether being on this machine is all that tells the user from strangers."""
        return not (self.locked or self.open_to_all)

    def takes_key(self, key: str) -> bool:
        return any(_same(key, known) for known in self.keys)

    def takes_login(self, user: str, password: str) -> bool:
        """A key serves as a password under any name, since a browser cannot send it as a token."""
        own = self.login and _same(user.strip(), self.login[0]) & _same(password, self.login[1])
        return own or self.takes_key(password)


def _same(given: str, secret: str) -> bool:
    return secrets.compare_digest(*(text.encode(errors="surrogatepass") for text in (given, secret)))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"

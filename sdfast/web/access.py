"""Where the server listens, and who may use it."""

import ipaddress
from dataclasses import dataclass
from typing import Self

from sdfast.errors import SdfastError


@dataclass(frozen=True)
class Access:
    host: str = "127.0.0.1"
    port: int | None = None  # None takes the first free one
    login: tuple[str, str] | None = None
    open_to_all: bool = False

    def __post_init__(self) -> None:
        if self.login and self.open_to_all:
            raise SdfastError("give --auth or --no-auth, not both")
        if self.private and not is_loopback(self.host):
            raise SdfastError(
                f"--host {self.host} lets other machines in: add --auth USER:PASSWORD, "
                "or --no-auth if anyone who can reach it may use it"
            )

    @classmethod
    def from_flags(cls, host: str, port: int | None, auth: str | None, no_auth: bool) -> Self:
        user, _, password = (auth or "").partition(":")
        if auth is not None and not (user.strip() and password):
            raise SdfastError("--auth should be USER:PASSWORD, with neither of them empty")
        if not host.strip():
            raise SdfastError("--host is empty")
        return cls(host, port, (user.strip(), password) if auth else None, no_auth)

    @property
    def private(self) -> bool:
        """Whether being on this machine is all that tells the user from strangers."""
        return not (self.login or self.open_to_all)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"

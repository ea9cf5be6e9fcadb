"""Who may use the server, and from where."""

import socket

import httpx
import pytest
from serving import live
from typer.testing import CliRunner
from websockets.exceptions import InvalidStatus

from sdfast import SdfastError
from sdfast.cli.main import app
from sdfast.server.access import Access
from sdfast.server.hosting import serve


def handshake(url, **options):
    try:
        with live(url, **options):
            return 101
    except InvalidStatus as refusal:
        return refusal.response.status_code


def test_without_a_key_it_answers_only_to_localhost_and_to_no_other_site(url):
    assert httpx.get(f"{url}v1/models", headers={"Host": "other.invalid"}).status_code == 403
    for headers in ({"Origin": "http://other.invalid"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}):
        assert httpx.post(f"{url}v1/images/generations", json={}, headers=headers).status_code == 403
        assert handshake(url, additional_headers=headers) == 403
    assert handshake(url, origin="http://127.0.0.1:1") == 403  # another program's page on this machine
    assert handshake(url, origin=url.rstrip("/")) == handshake(url) == 101


def test_a_key_covers_every_route_but_those_of_health(make_model_cache):
    with serve(make_model_cache("other"), Access(keys=("old", "new"))) as server:
        server.wait_until_ready()
        for token, status in {
            "": 401,
            "Bearer ol": 401,
            "Basic old": 401,
            "Bearer old": 200,
            "bearer new": 200,
        }.items():
            with httpx.Client(base_url=server.url, headers={"Authorization": token}) as client:
                responses = [client.get(route) for route in ("v1/models", "metrics", "openapi.json")]
                responses.append(client.post("v1/images/generations", json={}))
                assert [response.status_code for response in responses] == [status] * 4
                assert client.get("health").is_success and client.get("health/live").is_success
            assert handshake(server.url, additional_headers={"Authorization": token}) == {200: 101}.get(
                status, 401
            )


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "studio.invalid"])
def test_another_host_needs_a_key_a_login_or_an_opt_out(host):
    with pytest.raises(SdfastError, match="add --api-key KEY"):
        Access.from_flags(host, None, auth=None, no_auth=False)
    assert Access.from_flags(host, None, auth="artist:a:b", no_auth=False).login == ("artist", "a:b")
    assert Access.from_flags(host, None, auth=None, no_auth=False, keys=["key"]).locked
    assert Access.from_flags(host, None, auth=None, no_auth=True).open_to_all


@pytest.mark.parametrize(
    ("flags", "keys", "message"),
    [
        (["--no-auth"], "key", "--api-key or --no-auth, not both"),
        (["--api-key", ""], "", "an API key should be"),
        (["--replicas", "0"], "", "auto, or a number from 1"),
        ([], "", "no such file or folder"),  # unlike the page, the API gets no stand-in for sd15
    ],
)
def test_the_command_refuses_in_one_line(web_config, flags, keys, message):
    result = CliRunner().invoke(
        app, ["serve", "--config", str(web_config), *flags], env={"SDFAST_API_KEY": keys}
    )
    assert result.exit_code and message in result.stderr.splitlines()[-1]


def test_a_port_in_use(make_model_cache):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        access = Access(port=taken.getsockname()[1])
        with pytest.raises(SdfastError, match="cannot listen on"), serve(make_model_cache(), access):
            pass

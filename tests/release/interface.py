"""sdfast's public interface as plain statements, so that one release's can be looked for in another's."""

import dataclasses
import inspect
import pkgutil
import socket
from unittest import mock

import typer
from gradio_client import Client
from pydantic import BaseModel
from typer.testing import CliRunner

from sdfast.cli.main import app

# Those that the released docs show. Any other may change.
NAMES = """
    sdfast.accelerate  sdfast.restore  sdfast.Request  sdfast.SdfastError  sdfast.Cancelled
    sdfast.Engine  sdfast.Engine.load  sdfast.Engine.generate  sdfast.Engine.set_loras
    sdfast.inputs.parameters.png_info  sdfast.bench.check.step_errors  sdfast.models.read_catalog
    sdfast.models.ModelFolder  sdfast.models.ModelFolder.names  sdfast.models.ModelFolder.find
""".split()  # noqa: SIM905


@dataclasses.dataclass
class Interface:
    """By function, command or route: what a caller may use, and what it must give."""

    offers: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    needs: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    def breaks(self, old: "Interface") -> list[str]:
        """What a program that was written against `old` would trip over. Additions are no break."""
        faults = [f"{name} is gone" for name in old.offers if name not in self.offers]
        for name in sorted(old.offers.keys() & self.offers.keys()):
            faults += [f"{name} has lost {it}" for it in old.offers[name] if it not in self.offers[name]]
            faults += [f"{name} now needs {it}" for it in self.needs[name] if it not in old.needs[name]]
        return faults

    def add_callable(self, name, function):
        offers, needs = self.offers.setdefault(name, []), self.needs.setdefault(name, [])
        if isinstance(function, type) and issubclass(function, Exception):
            offers += [f"the base {base.__name__}" for base in function.__mro__[1:-1]]
            return
        if isinstance(function, type) and issubclass(function, BaseModel):
            for field, info in function.model_fields.items():
                offers.append(f"the keyword {field}")
                if info.is_required():
                    needs.append(field)
                else:
                    offers.append(f"the default {field}={info.default!r}")
            return
        for place, parameter in enumerate(inspect.signature(function).parameters.values()):
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            if parameter.kind != parameter.KEYWORD_ONLY:
                offers.append(f"{parameter.name} in place {place}")
            if parameter.kind != parameter.POSITIONAL_ONLY:
                offers.append(f"the keyword {parameter.name}")
            if parameter.default is parameter.empty:
                needs.append(parameter.name)
            else:
                offers.append(f"the default {parameter.name}={parameter.default!r}")

    def add_command(self, name, command):
        offers, needs = self.offers.setdefault(name, []), self.needs.setdefault(name, [])
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        for each in command.params:
            if each in arguments:
                label = f"argument {arguments.index(each) + 1}"
                offers.append(label)
            else:
                label = each.opts[0]
                offers += [
                    flag if each.is_flag else f"{flag} VALUE" for flag in each.opts + each.secondary_opts
                ]
            offers += [f"{label} more than once"] if each.multiple else []
            offers += [f"{label} from ${each.envvar}"] if each.envvar else []
            needs += [label] if each.required else []
        for word, subcommand in getattr(command, "commands", {}).items():
            self.add_command(f"{name} {word}", subcommand)

    def add_route(self, name, client):
        offers, needs = self.offers.setdefault(name, []), self.needs.setdefault(name, [])
        route = client.view_api(return_format="dict")["named_endpoints"][name]
        for place, parameter in enumerate(route["parameters"]):
            keyword = parameter["parameter_name"]
            offers.append(f"{keyword} in place {place}")
            needs += [] if parameter["parameter_has_default"] else [keyword]


def library():
    interface = Interface()
    for name in NAMES:
        interface.add_callable(name, pkgutil.resolve_name(name))
    return interface


def commands():
    interface = Interface()
    interface.add_command("sdfast", typer.main.get_command(app))
    return interface


def routes(client):
    interface = Interface()
    interface.add_route("/generate", client)
    return interface


def with_server(visit):
    """Runs `sdfast ui --open` with the login of SDFAST_AUTH, and `visit(client)` in place of a browser."""
    answers = []

    def browse(url):
        answers.append(visit(Client(url, auth=("user", "secret"), verbose=False, analytics_enabled=False)))
        raise KeyboardInterrupt

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    line = f"ui --model mini --device cpu --port {port} --open"
    with mock.patch("webbrowser.open", browse):
        ended = CliRunner().invoke(app, line, env={"SDFAST_AUTH": "user:secret"}, catch_exceptions=False)
    assert answers, ended.output
    return answers[0]

import numpy as np
import pytest

from sdfast import Engine, Request, SdfastError


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        ("size", " 640 X 512 ", (640, 512)),
        ("size", "640\u00d7512", (640, 512)),
        ("size", "512.0", 512),
        ("sampler", "DPM++ 2M Karras", "dpmpp-2m-karras"),
        ("sampler", "euler_ancestral", "euler-a"),
        ("sampler", "DPM++ 2M SDE", "dpmpp-2m-sde"),
        ("schedule", "SGM Uniform", "trailing"),
        ("seed", "18446744073709551615", 2**64 - 1),
        ("clip_skip", "", None),
        ("guess_mode", "TRUE", True),
        ("steps", " 8 ", 8),
    ],
)
def test_values_as_users_type_them(name, typed, value):
    assert getattr(Request(scribble="a.png", **{name: typed}), name) == value


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"steps": 0}, "steps should be from 1 to 100, not 0"),
        ({"guidance": "nan"}, "guidance should be a finite number"),
        ({"size": "4000x512"}, "size should be from 8 to 2048"),
        ({"sampler": "heun"}, "sampler should be 'ddim', "),
        ({"promt": "a"}, "did you mean prompt"),
        ({"prompt": "a" * 5001}, "at most 5000 characters"),
        ({"prompt": "\udcff"}, "not valid Unicode"),
        ({"control_start": 0.8, "control_end": 0.2}, "should be below control_end"),
        ({"seed": 2**64 - 1, "count": 2}, "the last image's seed"),
        ({"seed": 1.2345e18}, "seed has lost its last digits"),
        ({"clip_skip": 0}, "clip_skip should be from 1 to 12"),
        ({"sampler": "lcm", "schedule": "karras"}, "lcm sampler has no karras schedule: .* unipc, "),
        ({"scribble": ""}, "scribble should be a file's path"),
    ],
)
def test_a_wrong_value_is_one_line_that_names_it(fields, message):
    with pytest.raises(SdfastError, match=message) as error:
        Request(**{"scribble": "a.png"} | fields)
    assert "\n" not in str(error.value)


def test_only_unset_fields_take_the_models_defaults():
    request = Request(scribble="a.png", steps=20).replace(eta=1).with_defaults({"steps": 4, "guidance": 2})
    assert (request.steps, request.guidance, request.eta) == (20, 2, 1)
    assert request.seed >= 0


def test_a_sampler_may_name_its_schedule():
    request = Request(scribble="a.png", sampler="DPM++ SDE Karras").with_defaults({"schedule": "trailing"})
    assert (request.sampler, request.schedule) == ("dpmpp-sde", "karras")


def test_a_schedule_is_checked_against_the_sampler_that_will_run():
    request, preset = (
        Request(scribble="a.png", schedule="karras"),
        {"sampler": "euler", "schedule": "trailing"},
    )
    assert request.with_defaults(preset).schedule == "karras"
    with pytest.raises(SdfastError, match="ddim sampler has no karras schedule"):
        request.with_defaults({})
    assert Request(scribble="a.png", sampler="ddim").with_defaults(preset).schedule == "trailing"
    assert Request(scribble="a.png", sampler="lcm").with_defaults(preset).schedule == "default"


@pytest.mark.parametrize("steps", [9, 27, 37])
def test_awkward_ddim_step_counts_and_an_integer_strength_give_the_stock_picture(engine, scribble, steps):
    request = Request(scribble=scribble, size=8, steps=steps, strength=1, seed=1)
    fused, stock = (np.array(engine.generate(request, kernels).images, int) for kernels in (True, False))
    assert abs(fused - stock).max() <= 1


@pytest.fixture(scope="module")
def engine(make_pipe):
    return Engine(make_pipe())

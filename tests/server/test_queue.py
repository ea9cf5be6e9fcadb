"""One queue: shared batches, turns, and what one job may cost another."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing

import numpy as np
import pytest
from serving import Spy, generations, live, opened, png, sketch, until, waiting_for

from sdfast import SdfastError, memory
from sdfast.engine.card import Card
from sdfast.server.access import Access
from sdfast.server.generation import Generation
from sdfast.server.hosting import serve
from sdfast.server.jobs import Job, Visitor
from sdfast.server.pictures import Pictures
from sdfast.server.worker import Worker

OWN = [  # what jobs of one batch may differ in
    {"seed": 1, "prompt": "a red shape", "guidance": 2, "scribble": sketch(0)},
    {"seed": 2, "prompt": "a blue shape", "guidance": 5, "scribble": sketch(3), "strength": 0.5},
    {"seed": 3, "prompt": "a green shape", "guidance": 3, "scribble": sketch(6), "control_end": 0.5},
    {"seed": 4, "prompt": "", "guidance": 3, "scribble": sketch(9), "guess_mode": True},
]


def distance(one, other):
    return np.abs(np.array(opened(one), int) - opened(other)).max()


def behind_a_job(url, spy, orders, stack):
    """A visitor for each order, all prepared while the gate holds another job."""
    spy.gate.clear()
    stack.enter_context(waiting_for(url, "Generating", steps=1))
    spy.prepared.clear()
    visitors = [stack.enter_context(live(url)) for _ in orders]
    for count, (visitor, order) in enumerate(zip(visitors, orders, strict=True), 1):
        visitor.send(**order, output_format="png")
        until(lambda count=count: len(spy.prepared) == count)
    visitors[-1].wait_for("Waiting for")
    return visitors


def test_waiting_jobs_share_a_batch_and_each_gets_the_picture_that_it_gets_alone(url, spy):
    orders = [*OWN, OWN[0] | {"seed": 5}, OWN[0] | {"loras": ["paper"]}, OWN[0] | {"steps": 3}]
    alone = [png(url, **order) for order in orders]
    assert spy.batches == [1] * 7
    with ExitStack() as stack:
        visitors = behind_a_job(url, spy, orders, stack)
        spy.gate.set()
        frames = [visitor.outcome() for visitor in visitors]
    assert [frame["batch"] for frame in frames] == [4, 4, 4, 4, 1, 1, 1]
    distances = np.array([[distance(frame["files"][0], each) for each in alone] for frame in frames])
    assert np.array_equal(distances <= 1, np.eye(7))


def test_a_failure_and_a_cancellation_cost_the_rest_of_their_batch_nothing(url, spy, monkeypatch):
    def fussy(jobs, kernels, progress):
        if len(jobs) == 4:
            visitors[0].socket.close()
        if any(job.request.seed == 2 for job in jobs):
            raise SdfastError("denoising overflowed")
        return run(jobs, kernels, progress)

    alone = [png(url, **order) for order in OWN]
    run = spy.engine.run
    monkeypatch.setattr(spy.engine, "run", fussy)
    with ExitStack() as stack:
        visitors = behind_a_job(url, spy, OWN, stack)
        spy.gate.set()
        assert visitors[1].outcome()["error"]["message"] == "denoising overflowed"
        assert all(distance(visitors[i].outcome()["files"][0], alone[i]) == 0 for i in (2, 3))


def test_a_batch_goes_on_when_one_of_its_visitors_leaves(url, spy, worker):
    with ExitStack() as stack:
        first = stack.enter_context(ExitStack())
        spy.gate.clear()
        first.enter_context(waiting_for(url, "Generating", steps=1))
        leaving, staying = (stack.enter_context(waiting_for(url, each)) for each in ("Next", "Waiting"))
        first.close()
        leaving.wait_for("Generating")
        leaving.socket.send('{"cancel": null}')
        assert leaving.outcome()["type"] == "dropped"
        spy.gate.set()
        assert staying.outcome()["batch"] == 2
    assert spy.batches == [1, 2]


@pytest.mark.parametrize(
    "unlike", [{}, {"loras": ["paper"]}, {"prompt": "<lora:paper:1>"}, {"precision": "fast"}], ids=str
)
def test_live_frames_pass_a_long_job_and_neither_changes_the_other(
    place, make_model_cache, model_folder, monkeypatch, unlike
):
    """With the same weights, the short job replaces the inputs of the long one's graph.

    With others, the long job needs its own again for its second batch.
    """
    monkeypatch.setattr(memory, "plan_memory", lambda needs, budget: memory.Plan(images=1))
    models, spy = make_model_cache("other", models=model_folder, device=place.device), Spy()
    load = models.load
    models.load = lambda choice: spy.watch(load(choice))
    with serve(models, Access()) as server:
        server.wait_until_ready()
        orders = OWN[0] | {"steps": 4, "count": 2}, OWN[1] | {"steps": 2} | unlike
        with live(server.url) as visitor:
            alone = [visitor.send(**order, output_format="png") or visitor.outcome() for order in orders]
        spy.reset()
        spy.gate.clear()
        with (
            waiting_for(server.url, "Generating", **orders[0], output_format="png") as slow,
            waiting_for(server.url, "Generating", **orders[1], output_format="png") as quick,
        ):
            spy.gate.set()
            together = [visitor.outcome() for visitor in (slow, quick)]
    assert [result.request.steps for result in spy.finished] == [2, 4]
    assert [frame["files"] for frame in together] == [frame["files"] for frame in alone]


@pytest.mark.parametrize("unlike", [{"loras": ["paper"]}, {"prompt": "<lora:paper:1>"}, {"kernels": False}])
def test_with_no_room_for_two_sets_of_weights_a_job_that_would_change_them_waits(
    url, spy, unlike, monkeypatch
):
    monkeypatch.setattr(Card, "has_room_to_pack_again", "kernels" in unlike)  # stock code never passes
    spy.gate.clear()
    with waiting_for(url, "Generating", steps=6), waiting_for(url, "Next in line", **unlike) as short:
        until(lambda: len(spy.prepared) >= 2)
        short.wait_for("Next in line")
        spy.gate.set()
        assert short.outcome()["type"] == "frame"
    assert [result.request.steps for result in spy.finished] == [6, 2]


def test_a_full_queue_refuses_whoever_holds_most_of_it(url, spy, worker, monkeypatch):
    monkeypatch.setattr(worker._queue, "_room", 3)
    spy.gate.clear()
    with waiting_for(url, "Generating", steps=1), ThreadPoolExecutor() as pool:
        flood = []
        for count in (1, 2, 3):
            flood.append(pool.submit(generations, url, user="flood"))
            until(lambda count=count: worker.waiting == count)
        refusal = generations(url, user="flood")
        assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
        polite = pool.submit(generations, url, user="polite")
        assert flood[2].result().status_code == 429
        spy.gate.set()
        assert [each.result().status_code for each in (polite, *flood[:2])] == [200] * 3


def test_addresses_take_turns_and_so_do_the_visitors_behind_one():
    order, visitors = [], {"a": Visitor("1", "a"), "b": Visitor("1", "b"), "c": Visitor("2", "c")}
    with closing(Worker(room=20)) as worker:
        with worker.paused("Holding"):
            jobs = [
                worker.submit(Job(visitors[name]), lambda job: order.append(job.visitor.name))
                for name in "aaaabbccc"
            ]
        wait([job.outcome for job in jobs], 30)
    assert "".join(order) == "acbcacbaa"


def test_pictures_are_prepared_beside_a_picture_but_not_beside_other_work(url, spy, worker):
    with worker.paused("Comparing"), waiting_for(url, "Next in line (now comparing)"):
        assert not spy.prepared
    spy.gate.clear()
    with waiting_for(url, "Generating"), waiting_for(url, "Next in line (now generating)"):
        until(lambda: len(spy.prepared) >= 2)
    assert {thread for thread, _ in spy.prepared} == {"sdfast-preparer"}


def test_a_prompt_is_read_with_its_own_loras_in_place(url, spy):
    png(url, loras=["paper"])
    assert len(spy.prepared[-1][1]) == 1
    assert "LoRAs" not in opened(png(url)).text["parameters"]
    assert spy.prepared[-1][1] == ()


def test_a_job_that_runs_alone_waits_for_a_preparation_whose_visitor_has_left():
    class Slow(Generation):
        def __init__(self):
            pass

        def prepare(self):
            begun.set()
            may_end.wait(30)
            events.append("prepared")

    begun, may_end, events = threading.Event(), threading.Event(), []
    with closing(Worker(room=2)) as worker:
        left = worker.submit(Job(), Slow())
        assert begun.wait(30)
        worker.cancel(left)
        alone = worker.submit(Job(), lambda job: events.append("alone"), urgent=True).outcome
        wait([alone], 0.05)  # its chance to start too early
        may_end.set()
        alone.result(30)
    assert events == ["prepared", "alone"]


def test_an_unforeseen_fault_is_logged_and_the_next_job_runs(caplog):
    with closing(Worker(room=2)) as worker:
        failing, following = (worker.submit(Job(), work) for work in (lambda job: 1 / 0, lambda job: "done"))
        assert following.outcome.result() == "done"
    with pytest.raises(SdfastError, match=r"a fault \(ZeroDivisionError\)"):
        failing.outcome.result()
    assert "Traceback" in caplog.text


def test_a_fault_in_encoding_reaches_its_visitor_and_the_next_frame_comes(url, spy, monkeypatch):
    with live(url) as visitor:
        with monkeypatch.context() as patch:
            patch.setattr(Pictures, "frame", lambda *arguments: 1 / 0)
            visitor.send()
            assert visitor.outcome()["status"] == 500
        visitor.send()
        assert visitor.outcome()["type"] == "frame"


def test_running_and_waiting_jobs_are_told_that_the_server_stopped():
    def work(job):
        while True:
            job.report("Generating")
            time.sleep(0.01)

    with closing(Worker(room=2)) as worker:
        jobs = [worker.submit(Job(), work) for _ in range(2)]
        until(lambda: jobs[0].status["doing"] == "Generating")
    assert [job.outcome.exception().status for job in jobs] == [503, 503]

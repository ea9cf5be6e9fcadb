// What goes to the server, and when.

import assert from "node:assert/strict";
import test from "node:test";

import { LOST, settle, Studio } from "./studio.mjs";

async function penDown(reply) {
  const studio = await Studio.open();
  Object.assign(studio, { reply, held: [] });
  await studio.do("beginStroke", { layer: "lines" }, [0, 0, 6]);
  return studio;
}

async function move(studio, times = 3) {
  for (let i = 0; i < times; i++) await studio.do("continueStroke", [[i, i, 6]]);
  return studio.orders.length;
}

test("a quick device gets two frames at once, and they are shown in order", async () => {
  const studio = await penDown({ milliseconds: 1 });
  const seen = [];
  studio.workspace.watch(({ shown }) => [shown], (shown) => shown && seen.push(shown.url ?? "png"));
  assert.equal(await move(studio), 1); // nothing is known of the device yet
  await studio.release(0);
  assert.equal(await move(studio), 3);
  await studio.do("endStroke");
  await studio.release(1);
  await studio.release(3); // the lifted pen's, which overtakes a draft
  await studio.release(2);
  assert.deepEqual(seen, ["preview 1", "preview 2", "preview 3", "preview 4", "png"]);
});

for (const [why, reply] of Object.entries({ slow: { milliseconds: 51 }, busy: { milliseconds: 1, status: { doing: "Next in line" } } })) {
  test(`a ${why} server gets one frame at a time`, async () => {
    const studio = await penDown(reply);
    await studio.release(0);
    assert.equal(await move(studio), 2);
  });
}

test("a draft gives up half of its steps on a slow device, and the lifted pen's frame has them all", async () => {
  for (const [milliseconds, steps] of [[2000, 2], [100, 4]]) {
    const studio = await penDown({ milliseconds });
    await studio.release();
    await move(studio, 1);
    assert.equal(studio.sent.steps, steps);
    await studio.do("endStroke");
    assert.equal(studio.sent.steps, 4);
  }
});

test("an outdated frame is finished only if it is mostly done", async () => {
  for (const [done, sent] of [[1, 2], [3, 1]]) {
    const studio = await Studio.open();
    Object.assign(studio, { held: [], reply: { status: { done, total: 4 } } });
    await studio.draw();
    await studio.draw();
    assert.equal(studio.orders.length, sent);
  }
});

for (const kind of ["frame", "generate"]) {
  test(`nothing runs after Cancel of a ${kind} job, even after a reload`, async () => {
    const studio = await Studio.open();
    studio.held = [];
    await studio.draw();
    if (kind === "generate") await studio.do("generate");
    await studio.draw();
    const sent = studio.orders.length;
    assert.equal(studio.state.job.kind, kind);
    studio.renderer.jobs.cancel();
    await settle();
    assert.deepEqual([studio.orders.length, studio.state.job, studio.state.waiting, studio.ids], [sent, null, [], []]);
    assert.equal((await studio.reloaded()).orders.length, 0);
  });
}

test("the last stroke gets its picture after Compare, a reload or a lost server has come between", async () => {
  const studio = await Studio.open();
  studio.held = [];
  await studio.draw();
  assert.ok((await studio.reloaded()).state.shown);
  await studio.do("compare", 3);
  assert.equal(studio.orders.length, 2);
  studio.fault = LOST;
  await studio.release();
  assert.deepEqual([studio.orders.length, studio.state.message.about], [2, "server"]);
  studio.fault = null;
  assert.ok(await studio.do("serverIsBack"));
  assert.equal(studio.state.message, null);
});

test("Generate finishes the live picture, and takes a new seed when there is nothing to finish", async () => {
  const studio = await Studio.open();
  const [live, finished, next] = [await studio.draw(), await studio.do("generate"), await studio.do("generate")];
  assert.deepEqual([finished.seed, finished.steps], [live.seed, 8]);
  assert.notEqual(next.seed, live.seed);
  const whole = await studio.do("set", { steps: 2 });
  assert.notEqual((await studio.do("generate")).seed, whole.seed);
});

test("the seed outlasts the switch of pipelines and a reload, and so do Compare's findings", async () => {
  const studio = await Studio.open();
  await studio.do("set", { live: false });
  await studio.draw();
  const { seed } = await studio.do("generate");
  await studio.do("compare", 3);
  await studio.do("set", { kernels: false });
  const later = await studio.reloaded();
  assert.deepEqual([later.state.findings.report, later.state.drawing.undone], ["{}", []]);
  assert.deepEqual([(await later.do("generate")).seed, later.sent.kernels], [seed, false]);
  assert.notEqual((await later.do("generate")).seed, seed);
});

test("an error goes when the user goes on, unless only the server can put it right", async () => {
  const studio = await Studio.open();
  for (const [error, stays] of [[new Error("count should be less"), false], [LOST, true], [{ message: "log in", code: "unauthorized" }, true]]) {
    await studio.do("fail", error, "picture");
    await studio.do("set", { count: 2 });
    assert.equal(Boolean(studio.state.message), stays);
  }
});

test("a model brings the defaults in which it differs, but spares what is set while it loads", async () => {
  const studio = await Studio.open();
  await studio.do("set", { count: 3, reference: "data:" });
  await studio.draw();
  assert.deepEqual([studio.sent.prompt, studio.sent.reference], ["a shape", null]); // mini takes none
  studio.workspace.chooseModel({ model: "mine/dream" });
  await studio.do("set", { steps: 5 });
  const { size, steps, reference } = studio.sent;
  assert.deepEqual([size, steps, studio.state.settings.count, reference], ["512", 5, 3, "data:"]);
});

test("with no model open, Generate tries the wanted one again, and makes no picture with another", async () => {
  const studio = await Studio.open({ fault: new Error("no room") });
  await studio.do("chooseModel", { model: "mine/dream" });
  await studio.do("generate");
  assert.deepEqual([studio.orders, studio.state.message.text], [[], "Cannot open mine/dream: no room"]);
  studio.fault = null;
  await studio.do("generate");
  assert.deepEqual([studio.orders.at(-1).choice.model, studio.sent.steps], ["mine/dream", 20]);
});

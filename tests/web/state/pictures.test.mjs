// A picture that the user chose, kept or went back from changes only when they act.

import assert from "node:assert/strict";
import test from "node:test";

import { has, stepsOf } from "../../../sdfast/web/static/state/drawing.js";
import { LOST, SETUP, Studio } from "./studio.mjs";

/** An older picture that Generate made, and the live picture of a later stroke and prompt. */
async function twoPictures() {
  const studio = await Studio.open();
  await studio.draw();
  const older = await studio.do("generate");
  await studio.do("set", { prompt: "later words" });
  return { studio, older, newest: await studio.draw() };
}

test("the live pictures of a drawing share one place, which a new seed or the other pipeline does not take", async () => {
  const studio = await Studio.open();
  await studio.draw();
  await studio.draw();
  assert.equal(studio.ids.length, 1);
  await studio.do("newSeed");
  await studio.do("set", { kernels: false });
  assert.equal(studio.ids.length, 3);
});

test("a chosen picture keeps its mask through a reload, a lost server and a stroke", async () => {
  let { studio, older } = await twoPictures();
  await studio.do("choose", older.id);
  await studio.do("openMask");
  await studio.brushMask();
  studio = await studio.reloaded();
  await studio.do("fail", LOST);
  await studio.do("serverIsBack");
  assert.equal(studio.orders.length, 0);
  await studio.draw();
  assert.equal(studio.orders.length, 1);
  assert.deepEqual([studio.state.shown.id, studio.state.mask.done.length], [older.id, 1]);
});

for (const start of ["draw", "generate"]) {
  test(`what was on its way from ${start} when a picture is chosen goes only to the history`, async () => {
    const { studio, older } = await twoPictures();
    const count = studio.ids.length;
    studio.held = [];
    await (start === "draw" ? studio.draw() : studio.do("generate"));
    await studio.do("choose", older.id);
    await studio.release();
    assert.deepEqual([studio.state.shown.id, studio.ids.length], [older.id, count + 1]);
    assert.notEqual((await studio.draw()).id, older.id);
  });
}

test("a stroke after Restore leaves both the restored and the newest live picture", async () => {
  const { studio, older, newest } = await twoPictures();
  await studio.do("choose", older.id);
  assert.equal((await studio.do("restore")).id, older.id);
  const next = await studio.draw();
  assert.deepEqual(studio.ids.slice(0, 3), [next.id, newest.id, older.id]);
});

test("a starred live picture stays, and so does the 501st", async () => {
  const studio = await Studio.open();
  const { id } = await studio.draw();
  await studio.do("star", [id], true);
  await studio.draw();
  await studio.do("set", { live: false, count: 100 });
  for (let i = 0; i < 5; i++) await studio.do("generate");
  const { state, ids } = await studio.reloaded();
  assert.deepEqual([ids.length, ids.at(-1), state.pictures.at(-1).starred], [502, id, true]);
});

test("Undo returns each deleted picture to its place", async () => {
  const studio = await Studio.open();
  await studio.do("set", { count: 3 });
  await studio.do("generate");
  await studio.do("generate");
  const all = studio.ids;
  await studio.do("choose", all[1]);
  assert.equal((await studio.do("remove", [all[1]])).id, all[2]);
  await studio.do("remove", [all[4]]);
  assert.equal(studio.ids.length, 4);
  const { transition, parameters } = studio.state.message.offer;
  await studio.do(transition, ...parameters);
  assert.deepEqual(studio.ids, all);
});

test("a kept picture stays on show, and is painted on with its own prompt", async () => {
  const { studio, older } = await twoPictures();
  await studio.do("choose", older.id);
  assert.equal((await studio.keep()).id, older.id);
  await studio.draw();
  assert.equal(studio.sent.prompt, older.recipe.settings.prompt);
  assert.notEqual(studio.sent.seed, older.seed);
  await studio.do("undo");
  await studio.do("undo");
  assert.equal(studio.state.settings.prompt, "later words");
});

test("a restored live picture is finished by Generate, and leaves Steps and the seed as they were set", async () => {
  const studio = await Studio.open();
  const live = await studio.draw();
  await studio.do("newSeed");
  await studio.do("choose", live.id);
  await studio.do("restore");
  assert.deepEqual([live.steps, studio.state.settings.steps, studio.state.settings.seed], [4, 8, "-1"]);
  assert.equal((await studio.do("generate")).seed, live.seed);
});

test("a picture's seed and size last for its drawing alone, unless the user has changed them", async () => {
  const { studio, older } = await twoPictures();
  const seedAndSize = () => [studio.state.settings.seed, studio.state.settings.size];
  await studio.do("choose", older.id);
  await studio.do("restore");
  assert.deepEqual(seedAndSize(), [older.seed, "256"]);
  await studio.do("edit", "enlarge");
  await studio.keep();
  assert.deepEqual(seedAndSize(), ["-1", "512"]);
  await studio.draw();
  await studio.keep();
  const later = await studio.reloaded();
  await later.do("clear");
  assert.deepEqual([later.state.settings.size, later.state.settings.denoise], ["256", 0.6]);
  await later.do("undo");
  assert.equal(later.state.settings.size, "512");

  await studio.do("set", { size: "384" });
  await studio.do("clear");
  assert.deepEqual(seedAndSize(), ["-1", "384"]);
});

test("Clear takes the picture and the eraser away, and Undo brings the picture back", async () => {
  const studio = await Studio.open();
  await studio.draw();
  const { id } = await studio.do("generate");
  await studio.do("takeTool", "eraser");
  assert.deepEqual([await studio.do("clear"), studio.state.tools.tool, has(studio.state.drawing)], [null, "pen", false]);
  assert.deepEqual([(await studio.do("undo")).id, studio.orders.length], [id, 2]);
});

test("a dropped picture goes on show as it is, whatever model it has to open", async () => {
  const { studio } = await twoPictures();
  const [sent, png] = [studio.orders.length, { size: 1234 }];
  const picture = { png, seed: "7", size: [64, 64], notices: [] };
  const file = { steps: [{ id: "1", layer: "lines" }], size: [512, 512], settings: { seed: "7", steps: 3 }, choice: { model: "dream" }, notices: [], picture };
  await studio.do("dropPicture", file);
  const shown = await studio.do("dropPicture", file);
  assert.deepEqual([shown.png, studio.orders.length, studio.ids.length], [png, sent, 4]);
  assert.deepEqual([studio.state.model.current.model, studio.state.settings.steps], ["mine/dream", 3]);
});

test("Redo tries again from the same source until a new stroke, and Restore makes an edit again", async () => {
  const { studio, newest } = await twoPictures();
  await studio.do("openMask");
  await studio.brushMask();
  const first = await studio.do("edit", "redo");
  const again = await studio.reloaded();
  const second = await again.do("edit", "redo");
  assert.deepEqual([first.edit.source.id, second.edit.source.id, again.sent.steps], [newest.id, newest.id, 8]);
  assert.notEqual(first.seed, second.seed);
  await again.brushMask();
  assert.deepEqual([(await again.do("edit", "redo")).edit.source.id, again.state.mask.done.length], [second.id, 1]);

  await again.do("remove", [newest.id]);
  await again.do("choose", first.id);
  assert.equal((await again.do("restore")).id, newest.id);
  assert.deepEqual((await again.do("edit", "redo")).edit.settings, first.edit.settings);
});

test("variations keep their picture's seed, and each can be made again alone", async () => {
  const { studio, older } = await twoPictures();
  await studio.do("set", { live: false, count: 2 });
  await studio.do("choose", older.id);
  await studio.do("edit", "vary");
  const { prompt, seed, variation_seed, variation_strength } = studio.sent;
  assert.deepEqual([prompt, seed, variation_strength], [older.recipe.settings.prompt, older.seed, 0.3]);
  await studio.do("choose", studio.ids[1]);
  await studio.do("restore");
  await studio.do("generate");
  assert.deepEqual([studio.sent.seed, Number(studio.sent.variation_seed), studio.sent.count], [seed, Number(variation_seed) + 1, 1]);
  await studio.do("clear");
  assert.equal(studio.state.settings.variation_strength, 0);
});

test("Extend leaves the lines where they are on the picture, and stops at the largest size", async () => {
  const { studio, newest } = await twoPictures();
  await studio.do("set", { extend_sides: ["left"], extend_share: 0.5 });
  const { size, recipe } = await studio.do("edit", "extend");
  assert.deepEqual([size, recipe.size, recipe.steps.at(-1).moves], [[384, 256], [768, 512], [1, 0, 0, 1, 128, 0]]);
  await studio.do("restore");
  assert.deepEqual([stepsOf(studio.state.drawing), studio.state.extending], [newest.recipe.steps, true]);

  await studio.do("set", { size: "2000x1000", extend_sides: ["left", "right", "top"] });
  await studio.do("edit", "extend");
  assert.deepEqual(studio.sent.extend, { left: 24, top: 496, right: 24, bottom: 0 });
});

test("a model or a LoRA that has moved is found by its name, and the user picks for one that is gone", async () => {
  const studio = await Studio.open();
  await studio.do("chooseModel", { model: "mine/dream" });
  await studio.do("set", { loras: [{ name: "styles/ink", strength: 0.5 }] });
  const { id } = await studio.draw();
  const files = ({ choice, settings }) => [choice.model, settings.loras];

  studio.setup = { ...SETUP, models: ["mini", "old/Dream"], loras: ["ink"] };
  await studio.do("edit", "enlarge");
  assert.deepEqual(files(studio.orders.at(-1)), ["old/Dream", [{ name: "ink", strength: 0.5 }]]);
  const { state } = await studio.reloaded();
  assert.deepEqual(files({ choice: state.model.current, ...state }), files(studio.orders.at(-1)));

  studio.setup = { ...SETUP, models: ["mini"], loras: ["a/ink", "b/ink"] };
  await studio.do("choose", id);
  const sent = studio.orders.length;
  await studio.do("edit", "enlarge");
  assert.deepEqual([studio.missing.map(({ name }) => name), studio.orders.length], [["mine/dream", "styles/ink"], sent]);
  studio.instead = { "models/mine/dream": "mini", "loras/styles/ink": "" };
  await studio.do("edit", "enlarge");
  assert.deepEqual(files(studio.orders.at(-1)), ["mini", []]);
  assert.match((await studio.reloaded()).state.message.text, /no longer has mine\/dream/);
});

test("under any order of events, only the user takes away a chosen picture", async () => {
  let seed = 1;
  const pick = (options) => options[(seed = (seed * 48271) % 2147483647) % options.length];
  let studio = await Studio.open();
  const acts = [
    ...["generate", "undo", "redo", "clear", "newSeed", "closeRetouch"].map((name) => () => studio.do(name)),
    ...Array(4).fill(() => studio.draw()),
    () => studio.state.shown?.png && studio.do(...pick([["restore"], ["openMask"], ["edit", "vary"], ["edit", "extend"]])),
    () => studio.state.shown?.png && studio.keep(),
  ];
  const events = [
    () => (studio.held ? studio.release() : (studio.held = [])),
    () => studio.do("fail", LOST).then(() => studio.do("serverIsBack")),
    async () => (studio = await studio.reloaded()),
  ];
  const chosen = new Set();
  for (let round = 0; round < 60; round++) {
    await pick(events)();
    for (let i = 0; i < 2; i++) await pick(acts)();
    if (!studio.ids.length) continue;
    const { id } = await studio.do("choose", pick(studio.ids));
    chosen.add(id);
    for (let i = 0; i < 2; i++) await pick(events)();
    assert.equal(studio.state.shown.id, id);
    assert.ok([...chosen].every((each) => studio.ids.includes(each)));
  }
  assert.ok(chosen.size > 10);
});

import assert from "node:assert/strict";
import test from "node:test";

import { resumed } from "../../../sdfast/web/static/state/stored.js";
import { initialState } from "../../../sdfast/web/static/state/workspace.js";
import { SETUP, Studio } from "./studio.mjs";

test("a painted picture of the first release is made again in that release's way, until it is changed", async () => {
  const settings = { prompt: "a #sign | [x:0.5] (y:1.2) <lora:a#b:1>", seed: "3", size: "64", steps: 2, loras: [] };
  const record = { id: "1", png: {}, size: [64, 64], uses: ["dab"], recipe: { size: [512, 512], settings, choice: { model: "mini" } } };
  const studio = await Studio.open({ state: resumed(initialState(SETUP), undefined, [record], new Map([["dab", { id: "dab", layer: "paint" }]])) });
  await studio.do("choose", "1");
  await studio.do("restore");
  const later = await studio.reloaded();
  await later.do("generate");
  assert.deepEqual([later.sent.prompt, later.sent.legacy_pictures], [String.raw`a \#sign \| [x\:0.5] (y:1.2) <lora:a#b:1>`, true]);
  await later.draw();
  assert.equal(later.sent.legacy_pictures, false);
});

test("the chosen model opens again, unless the server was started on another", async () => {
  const studio = await Studio.open();
  await studio.do("chooseModel", { model: "mine/dream" });
  assert.equal((await studio.reloaded()).state.model.current.model, "mine/dream");
  assert.equal((await studio.reloaded({ ...SETUP, models: ["sdxl", ...SETUP.models] })).state.model.chosen, null);
});

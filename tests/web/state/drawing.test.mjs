import assert from "node:assert/strict";
import test from "node:test";

import { recutting } from "../../../sdfast/web/static/state/drawing.js";
import { Studio } from "./studio.mjs";

const moved = ([a, b, c, d, e, f], [x, y]) => [a * x + c * y + e, b * x + d * y + f].map((at) => Math.round(at) + 0);

test("a stroke stays on its part of an upload that is turned and cropped, and then made whole again", () => {
  const whole = { turns: 0, box: [0, 0, 1, 1], size: [768, 512] };
  const turned = { turns: 1, box: [0, 0, 1, 1], size: [512, 768] };
  const cropped = { turns: 1, box: [0.5, 0, 1, 1 / 3], size: [512, 512] };
  assert.deepEqual(moved(recutting(whole, turned), [-384, -256]), [256, -384]); // the top left corner goes to the right
  assert.deepEqual(moved(recutting(whole, cropped), [-256, -128]), [0, 0]);
  assert.deepEqual(moved(recutting(cropped, whole), [-256, 256]), [-128, 0]);
});

test("an example keeps a typed prompt, and Undo leaves later typing", async () => {
  const studio = await Studio.open();
  const prompt = () => studio.state.settings.prompt;
  await studio.do("set", { prompt: "" });
  await studio.do("takeExample", { layer: "lines" }, { default: "a cat" });
  assert.equal(prompt(), "a cat");
  await studio.do("undo");
  assert.equal(prompt(), "");
  await studio.do("redo");
  await studio.do("set", { prompt: "my own words" });
  await studio.do("takeExample", { layer: "lines" }, { default: "a fish" });
  assert.match(studio.state.message.text, /prompt is kept/);
  for (let i = 0; i < 2; i++) await studio.do("undo");
  assert.deepEqual([prompt(), studio.state.drawing.done], ["my own words", []]);
});

// The drawing on the screen.

import { Layer, prepare } from "../canvas/layer.js";
import { $ } from "../dom.js";
import { has, newId, sizeOf, stepsOf } from "../state/drawing.js";

/** A step as the transitions take it: with its images decoded, so that it can be painted at once. */
export async function prepared(step) {
  step = { ...step, id: newId() };
  await prepare([step]);
  return step;
}

/** Returns a function that gives the canvas's layers for a plan, if they show that plan's drawing. */
export function connectPaper(workspace) {
  const layers = { paint: new Layer("paint", $("painting")), lines: new Layer("lines", $("sketch")) };
  workspace.watch(
    ({ drawing }) => [drawing],
    (drawing) => {
      for (const layer of Object.values(layers)) layer.replay(stepsOf(drawing), sizeOf(drawing), drawing.stroke);
    },
  );
  workspace.watch(
    ({ drawing }) => [sizeOf(drawing)[0] / sizeOf(drawing)[1], has(drawing), has(drawing, "paint")],
    (ratio, marked, painted) => {
      $("paper").style.setProperty("--ratio", ratio);
      $("invitation").hidden = marked;
      $("studio").classList.toggle("painted", painted);
    },
  );
  return ({ recipe, edit }) => {
    const { drawing } = workspace.state;
    return !edit && (drawing.stroke ? recipe.steps.at(-1) === drawing.stroke : recipe.steps === stepsOf(drawing)) ? layers : null;
  };
}

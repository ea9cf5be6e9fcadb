// From the plan of a picture to what the server needs to make it.

import { blankCanvas, toDataURL } from "../dom.js";
import { marks } from "../state/drawing.js";
import { sourceOf } from "../state/edits.js";
import { Layer, prepare } from "./layer.js";

/** `layers` are the canvas's own, if it shows the recipe's steps: to paint them again would slow a live frame. */
export async function orderFor({ recipe, edit }, { layers, draft }) {
  const { steps, size, choice } = edit ? sourceOf({ recipe, edit }).recipe : recipe;
  const { kernels, loras, reference, ...settings } = { ...recipe.settings, ...edit?.settings };
  if (!layers) await prepare(steps);
  const sheet = (name) => (layers?.[name] ?? Layer.of(name, steps, size)).toDataURL({ draft });
  const image = edit ? await toDataURL(edit.source.png) : marks(steps, "paint") ? sheet("paint") : null;
  // Until it is drawn on or resized, a dropped picture's control map goes back as it came, and gives the same picture.
  const [{ exact } = {}, ...later] = steps.filter((step) => step.layer === "lines" || step.moves);
  const asItCame = exact && !later.length && String([exact.resolution, exact.canvas]) === String([settings.size, size]);
  const sketch = image && !marks(steps, "lines") ? null : asItCame ? exact.image : sheet("lines");
  return { ...choice, sketch, image, mask: edit?.mask && maskImage(edit), reference, settings, loras, kernels };
}

/** Each stroke is as light as its `level`. `feather` is a share of the picture's short side. */
function maskImage({ mask, feather, source: { size } }) {
  const inGrey = mask.map(({ level = 1, ...stroke }) => ({ ...stroke, colour: `hsl(0 0% ${100 * level}%)` }));
  const layer = Layer.of("mask", inGrey, size);
  if (!feather) return layer.toDataURL();
  const context = blankCanvas(...size);
  context.filter = `blur(${feather * Math.min(...size)}px)`;
  // Mirrored all round, or the blur would weaken the mask where it meets the picture's edge.
  const mirrored = blankCanvas(3 * size[0], 3 * size[1]);
  for (const [x, y] of [-1, 0, 1].flatMap((x) => [-1, 0, 1].map((y) => [x, y]))) {
    mirrored.setTransform(x ? -1 : 1, 0, 0, y ? -1 : 1, size[0] * (x > 0 ? 3 : 1), size[1] * (y > 0 ? 3 : 1));
    mirrored.drawImage(layer.canvas, 0, 0);
  }
  context.drawImage(mirrored.canvas, -size[0], -size[1]);
  return context.canvas.toDataURL("image/png");
}

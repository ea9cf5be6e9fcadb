// From a recipe to what the server needs to make its picture.

import { Layer } from "./layer.js";
import { marks } from "./sketch.js";

/** `layers` are those of the recipe's steps, if they are painted already. An `image` takes the place of its paint. */
export function orderFor({ steps, size, choice, settings: { kernels, loras, reference, ...settings } }, { layers, image, draft }) {
  const sheet = (name) => (layers?.[name] ?? Layer.of(name, steps, size)).toDataURL({ draft });
  image ??= marks(steps, "paint") ? sheet("paint") : null;
  // Until it is drawn on or resized, a dropped picture's control map goes back as it came, and gives the same picture.
  const [{ exact } = {}, ...later] = steps.filter((step) => step.layer === "lines");
  const asItCame = exact && !later.length && String([exact.resolution, exact.canvas]) === String([settings.size, size]);
  const sketch = image && !marks(steps, "lines") ? null : asItCame ? exact.image : sheet("lines");
  return { ...choice, sketch, image, reference, settings, loras, kernels };
}

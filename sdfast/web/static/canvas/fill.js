// The paint bucket. It stops at lines and at other paint, and does not leak through the gaps that a sketch has.

import { blankCanvas } from "../dom.js";
import { extentOf } from "../state/drawing.js";
import { Layer } from "./layer.js";

const GAP = 5; // half the widest gap that holds, in the points' measure
const UNDER = 2; // how far the colour goes on under a line
const TOLERANCE = 48; // levels of 255

/** The step that fills the area around a point. */
export function filling(steps, size, point, colour) {
  const extent = extentOf(size);
  const scale = Math.min(1, 2048 / Math.max(...extent));
  const [width, height] = extent.map((side) => Math.max(1, Math.round(side * scale)));
  const [x, y] = [width, height].map((side, axis) => Math.min(side - 1, Math.max(0, Math.floor(point[axis] * scale + side / 2))));

  // A kept picture's shading would make the fill patchy.
  const paint = Layer.of("paint", steps.filter((step) => !step.kept), size).pixels(width, height);
  const lines = Layer.of("lines", steps, size).pixels(width, height);
  const isInk = (i) => lines[4 * i] < 128;
  let start = y * width + x;
  while (isInk(start) && start < width * height - 1) start++; // a press on a line is for what lies beside it
  const differs = (i, channel) => Math.abs(paint[4 * i + channel] - paint[4 * start + channel]) > TOLERANCE;
  const isOther = (i) => differs(i, 3) || (paint[4 * i + 3] > TOLERANCE && (differs(i, 0) || differs(i, 1) || differs(i, 2)));
  const walls = new Uint8Array(width * height).map((_, i) => isInk(i) || isOther(i));

  // Flood between walls that are thick enough to close the gaps, and then win back what their thickness took.
  let thick = spread(walls, width, GAP);
  if (thick[start]) thick = walls; // a narrow place, or a press beside a line
  const seed = new Uint8Array(walls.length);
  seed[start] = 1;
  const flood = spread(seed, width, Infinity, thick);
  const near = (part) => spread(part, width, 2 * GAP, walls);
  // The tips of sharp corners lie further in, and belong to it unless they lead to another area.
  const others = near(thick.map((wall, i) => !wall && !flood[i]));
  const area = spread(spread(near(flood), width, Infinity, others.map((other, i) => other | walls[i])), width, UNDER);

  const context = blankCanvas(width, height);
  const image = context.createImageData(width, height);
  const rgba = [1, 3, 5].map((at) => parseInt(colour.slice(at, at + 2), 16)).concat(255);
  area.forEach((filled, i) => filled && image.data.set(rgba, 4 * i));
  context.putImageData(image, 0, 0);
  return { layer: "paint", image: context.canvas.toDataURL("image/png"), extent };
}

/** The pixels that are at most `reach` steps from those of `area`, by ways that cross no `walls`. */
function spread(area, width, reach, walls) {
  const reached = area.slice();
  let edge = [];
  area.forEach((inside, i) => inside && edge.push(i));
  for (let step = 0; step < reach && edge.length; step++) {
    const next = [];
    const visit = (i) => {
      if (reached[i] !== 0 || walls?.[i]) return; // beyond the top and the bottom, it is undefined
      reached[i] = 1;
      next.push(i);
    };
    for (const i of edge) {
      if (i % width > 0) visit(i - 1);
      if (i % width < width - 1) visit(i + 1);
      visit(i - width);
      visit(i + width);
    }
    edge = next;
  }
  return reached;
}

// A drawing is its steps, `done` and `undone`, and the `stroke` under the pen.
//
// A step is plain data with an `id`, and never changes once it is made: it is stored once, and pictures refer to it.
//   wipes           hides the steps before it, on every layer
//   size            the canvas's width and height from here on
//   layer           the layer of its `points` or its `image`: lines, or the paint under them
//   points          a stroke: x, y and width, for one point after another. It has a `colour`, or `erases`
//   image           a data URL. Lines have the `upload` that they were read from or the `exact` map that they stand
//                   for. Paint has its `extent`, and is a fill or a `kept` picture
//   moves           a matrix, a to f as a canvas takes it, by which all that came before is moved
//   steps           an earlier drawing, brought back whole
//   change          the settings `before` and `after` it, which are undone with it
//   displaced       the user's own settings, for which this drawing has a picture's; the next drawing gets them back
//
// Points are measured from the canvas's centre, in 512ths of its short side. A new shape therefore crops or widens
// the view, and loses no stroke.

export const UNIT = 512;
export const NO_STEPS = { done: [], undone: [], stroke: null };
const DRAWINGS_KEPT = 30; // Undo reaches back through this many wipes

/** Unique among a browser's tabs, and in order of age. */
export const newId = () => `${Date.now()}-${Math.random().toString(36).slice(2)}`;

export const unfold = (steps) => steps.flatMap((step) => step.steps ?? step);

const visible = new WeakMap(); // by `done`, since every move of the pen asks

/** The finished steps that make what is on the canvas. */
export function stepsOf({ done }) {
  if (!visible.has(done)) visible.set(done, unfold(done.slice(Math.max(0, done.findLastIndex((step) => step.wipes)))));
  return visible.get(done);
}

export const sizeOf = ({ done }) => done.findLast((step) => step.size)?.size ?? [UNIT, UNIT];

/** The width and height of a canvas of this size, in the points' measure. */
export const extentOf = (size) => size.map((side) => (side * UNIT) / Math.min(...size));

/** Whether the steps put anything on a layer, or on any. */
export const marks = (steps, layer) => steps.some((step) => step.layer && step.layer === (layer ?? step.layer) && !step.erases);

export const has = (drawing, layer) => marks(stepsOf(drawing), layer) || marks([drawing.stroke ?? {}], layer);

export function withStep(drawing, step) {
  const done = [...drawing.done, step];
  const oldest = done.filter(({ wipes }) => wipes).at(-DRAWINGS_KEPT);
  return { ...drawing, done: oldest ? done.slice(done.indexOf(oldest)) : done, undone: [] };
}

export const begun = (drawing, brush, point) => continued({ ...drawing, stroke: { ...brush, id: newId(), points: [] } }, [point]);

export function continued(drawing, points) {
  const { stroke } = drawing;
  return { ...drawing, stroke: { ...stroke, points: stroke.points.concat(points.flat().map(Math.fround)) } };
}

export function ended({ stroke, ...drawing }) {
  return withStep({ ...drawing, stroke: null }, { ...stroke, points: Float32Array.from(stroke.points) });
}

export const undone = (drawing) => ({ ...drawing, done: drawing.done.slice(0, -1), undone: [...drawing.undone, drawing.done.at(-1)] });

export const redone = (drawing) => ({ ...drawing, done: [...drawing.done, drawing.undone.at(-1)], undone: drawing.undone.slice(0, -1) });

/** The step that covers a canvas of `size` with a picture of that `shape`, as its paint. */
export function keeping(image, shape, size) {
  const cover = Math.max(...extentOf(size).map((side, axis) => side / shape[axis]));
  return { id: newId(), layer: "paint", kept: true, image, extent: shape.map((side) => side * cover) };
}

/**
 * The `moves` that keep a drawing on its upload, when that is cut anew. A cut is a number of quarter `turns` to the
 * right, and then the `box` that is kept: left, top, right and bottom, as shares of the turned image. Its `size` is
 * the canvas's.
 */
export function recutting(before, after) {
  const turn = ([x, y], turns) => (turns % 4 ? turn([1 - y, x], turns - 1) : [x, y]);
  const move = (point) => {
    const [[from, to], shares] = [[before.box, after.box], point.map((at, axis) => at / extentOf(before.size)[axis] + 0.5)];
    const inImage = turn(shares.map((share, axis) => from[axis] + share * (from[axis + 2] - from[axis])), 4 + after.turns - before.turns);
    return inImage.map((share, axis) => ((share - to[axis]) / (to[axis + 2] - to[axis]) - 0.5) * extentOf(after.size)[axis]);
  };
  const origin = move([0, 0]);
  const along = (axis) => move(axis).map((at, i) => at - origin[i]);
  return [...along([1, 0]), ...along([0, 1]), ...origin];
}

// The drawing, kept as a list of steps so that any of them can be undone.
//
// A step is plain data with an `id`, and never changes once it is made: it is stored once, and pictures refer to it.
//   wipes           hides the steps before it, on every layer
//   size            the canvas's width and height from here on
//   layer           the layer of its `points` or its `image`: lines, or the paint under them
//   points          a stroke: x, y and width, for one point after another. It has a `colour`, or `erases`
//   image           a data URL. Lines have the `upload` that they were read from or the `exact` map that they stand
//                   for. Paint has its `extent`, and is a fill or a `kept` picture
//   steps           an earlier drawing, brought back whole
//   change          the settings `before` and `after` it, which are undone with it

import { loadImage, newId } from "./dom.js";
import { extentOf, Layer, prepare, UNIT } from "./layer.js";

const DRAWINGS_KEPT = 30; // Undo reaches back through this many wipes

const unfold = (steps) => steps.flatMap((step) => step.steps ?? step);

/** Whether the steps put anything on a layer. */
export const marks = (steps, layer) => steps.some((step) => step.layer === layer && !step.erases);

export const KEEPING = 0.5; // the most denoise at which a kept picture is still itself

/** The step that covers a canvas of `size` with a picture, as its paint. */
export async function keeping(image, size) {
  const { naturalWidth, naturalHeight } = await loadImage(image);
  const shape = [naturalWidth, naturalHeight];
  const cover = Math.max(...extentOf(size).map((side, axis) => side / shape[axis]));
  return { id: newId(), layer: "paint", kept: true, image, extent: shape.map((side) => side * cover) };
}

export class Sketch extends EventTarget {
  #done = [];
  #undone = [];
  #stroke = null;
  #paper;

  /** `canvases` are the layers' by name, stacked in the element `paper`. */
  constructor(paper, canvases) {
    super();
    this.#paper = paper;
    this.layers = Object.fromEntries(Object.entries(canvases).map(([name, canvas]) => [name, new Layer(name, canvas)]));
    this.#replay();
  }

  get size() {
    return this.#done.findLast((step) => step.size)?.size ?? [UNIT, UNIT];
  }

  /** The steps that make what is on the canvas. */
  get steps() {
    return unfold(this.#done.slice(Math.max(0, this.#done.findLastIndex((step) => step.wipes))));
  }

  get blank() {
    return !Object.keys(this.layers).some((layer) => this.has(layer));
  }

  has(layer) {
    return marks(this.steps, layer);
  }

  get penIsDown() {
    return this.#stroke !== null;
  }

  get canUndo() {
    return this.#done.length > 0;
  }

  get canRedo() {
    return this.#undone.length > 0;
  }

  get state() {
    return { done: this.#done.filter((step) => step !== this.#stroke), undone: [...this.#undone] };
  }

  async resume({ done, undone }) {
    await prepare(unfold([...done, ...undone]));
    this.startFrom(done, undone);
  }

  /** For steps that are prepared. */
  startFrom(done, undone = []) {
    [this.#done, this.#undone, this.#stroke] = [done, undone, null];
    this.#replay();
  }

  async penLifted() {
    while (this.penIsDown) await new Promise((resolve) => this.addEventListener("change", resolve, { once: true }));
  }

  /** From a position on the screen to a point of the drawing. */
  locate({ clientX, clientY }) {
    const box = this.#paper.getBoundingClientRect();
    const scale = UNIT / Math.min(box.width, box.height);
    return [(clientX - box.x - box.width / 2) * scale, (clientY - box.y - box.height / 2) * scale];
  }

  beginStroke(brush, point) {
    this.#stroke = { ...brush, id: newId(), points: [] };
    this.#done.push(this.#stroke);
    this.#undone = [];
    this.extendStroke([point]);
  }

  extendStroke(points) {
    const from = this.#stroke.points.length;
    this.#stroke.points.push(...points.flat().map(Math.fround));
    this.layers[this.#stroke.layer].extend(this.#stroke, from);
    this.#changed();
  }

  endStroke() {
    this.#stroke.points = Float32Array.from(this.#stroke.points);
    this.#stroke = null;
    this.#changed();
  }

  clear() {
    if (!this.blank) this.add({ wipes: true, size: this.size });
  }

  /** Takes any step but a stroke, once the pen is up. */
  async add(step) {
    step = { ...step, id: newId() };
    await prepare(unfold([step]));
    await this.penLifted();
    this.#done.push(step);
    this.#undone = [];
    const oldest = this.#done.filter(({ wipes }) => wipes).at(-DRAWINGS_KEPT);
    if (oldest) this.#done.splice(0, this.#done.indexOf(oldest));
    this.#replay();
    if (step.change) this.#changeSettings({ to: step.change.after });
  }

  undo() {
    const change = this.#move(this.#done, this.#undone)?.change;
    if (change) this.#changeSettings({ from: change.after, to: change.before });
  }

  redo() {
    const change = this.#move(this.#undone, this.#done)?.change;
    if (change) this.#changeSettings({ from: change.before, to: change.after });
  }

  #move(from, to) {
    if (this.penIsDown || !from.length) return null;
    to.push(from.pop());
    this.#replay();
    return to.at(-1);
  }

  #replay() {
    const { steps, size } = this;
    for (const layer of Object.values(this.layers)) layer.replay(steps, size);
    this.#paper.style.setProperty("--ratio", size[0] / size[1]);
    this.#changed();
  }

  #changeSettings(detail) {
    this.dispatchEvent(new CustomEvent("settings", { detail }));
  }

  #changed() {
    this.dispatchEvent(new Event("change"));
  }
}

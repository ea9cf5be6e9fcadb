// One layer of a drawing: it paints steps on the screen, and on a sheet that is sent to the server.

import { blankCanvas, loadImage, shapeOf } from "../dom.js";
import { extentOf, unfold, UNIT } from "../state/drawing.js";

const PAPER = { lines: "#fff" }; // other layers are clear where nothing is painted
const DRAFT_QUALITY = 0.9; // quicker to encode and to send than the best
const images = new Map(); // by their steps' ids

/** Makes steps ready to be painted at once. */
export async function prepare(steps) {
  const waiting = unfold(steps).filter(({ id, image }) => image && !images.has(id));
  await Promise.all(waiting.map(async ({ id, image }) => images.set(id, await loadImage(image))));
}

export class Layer {
  #screen; // as sharp as the display
  #sheet; // at the canvas's own size, in main memory
  #shown = {}; // the `steps` that are painted, and their `key`
  #stroke = null; // as far as it is painted
  #encoded = null;
  #opaque = false; // once the sheet is found to be, only an eraser or other steps can change that

  /** With no `canvas`, it has only its sheet. */
  constructor(name, canvas) {
    this.name = name;
    this.#screen = canvas?.getContext("2d");
    this.#sheet = document.createElement("canvas").getContext("2d", { willReadFrequently: true, alpha: !PAPER[name] });
  }

  /** A layer of some other drawing than the one on the screen, whose steps are prepared. */
  static of(name, steps, size) {
    const layer = new Layer(name);
    layer.replay(steps, size);
    return layer;
  }

  get canvas() {
    return this.#sheet.canvas;
  }

  /** A kept picture takes a live frame's time to encode as a PNG. The best JPEG is within a few levels, and quick. */
  toDataURL({ draft } = {}) {
    if (this.#encoded) return this.#encoded;
    const { canvas } = this.#sheet;
    const isPhoto = this.#shown.steps.some((step) => step.kept) && (this.#opaque ||= isOpaque(this.#sheet));
    if (isPhoto && draft) return canvas.toDataURL("image/jpeg", DRAFT_QUALITY);
    return (this.#encoded = isPhoto ? canvas.toDataURL("image/jpeg", 1) : canvas.toDataURL("image/png"));
  }

  pixels(width, height) {
    const context = blankCanvas(width, height);
    context.drawImage(this.#sheet.canvas, 0, 0, width, height);
    return context.getImageData(0, 0, width, height).data;
  }

  /** Paints those of a drawing's steps that are this layer's, and as much of the `stroke` under the pen as is new. */
  replay(steps, size, stroke) {
    steps = steps.filter((step) => step.layer === this.name || step.moves);
    if (stroke?.layer !== this.name) stroke = null;
    const keyOf = (all) => String([size, all.map((step) => step.id)]);
    const key = keyOf(stroke ? [...steps, stroke] : steps);
    if (key !== this.#shown.key && !(stroke && keyOf(steps) === this.#shown.key)) {
      [this.#shown, this.#stroke, this.#encoded, this.#opaque] = [{ steps }, null, null, false];
      const sharpness = (Math.min(2, 1.25 * devicePixelRatio) * UNIT) / Math.min(...size);
      if (this.#screen) this.#paint(this.#screen, size, Math.min(sharpness, 4096 / Math.max(...size)));
      this.#paint(this.#sheet, size, detailOf(steps, size));
    }
    this.#shown = { key, steps };
    if (stroke && stroke !== this.#stroke) this.#extend(stroke);
  }

  #extend(stroke) {
    const from = this.#stroke?.id === stroke.id ? this.#stroke.points.length : 0;
    [this.#stroke, this.#encoded] = [stroke, null];
    this.#opaque &&= !stroke.erases;
    for (const context of [this.#screen, this.#sheet]) paintStroke(context, stroke, from, PAPER[this.name]);
  }

  #paint(context, size, scale) {
    const [paper, { steps }] = [PAPER[this.name], this.#shown];
    const [width, height] = size.map((side) => Math.round(side * scale));
    Object.assign(context.canvas, { width, height });
    Object.assign(context, { fillStyle: paper, lineCap: "round", imageSmoothingQuality: "high" });
    if (paper) context.fillRect(0, 0, width, height);
    const zoom = Math.min(width, height) / UNIT;
    const view = new DOMMatrix([zoom, 0, 0, zoom, width / 2, height / 2]);
    const places = new Map();
    steps.reduceRight((place, step) => {
      places.set(step, place);
      return step.moves ? place.multiply(new DOMMatrix(step.moves)) : place;
    }, view);
    const own = steps.filter((step) => step.layer === this.name);
    // On paper, the last image lies under all the strokes, so that an upload can be read again beneath them.
    for (const step of paper ? [...own.filter((step) => step.image).slice(-1), ...own.filter((step) => step.points)] : own) {
      context.setTransform(places.get(step));
      if (step.image) paintImage(context, step);
      else paintStroke(context, step, 0, paper);
    }
    context.setTransform(view);
  }
}

const sizeOf = ({ id }) => shapeOf(images.get(id));

/** How much finer than the canvas a sheet must be, for a kept picture to lose nothing. */
function detailOf(steps, size) {
  const kept = steps.find((step) => step.kept);
  const scale = kept ? (sizeOf(kept)[0] / kept.extent[0]) * (UNIT / Math.min(...size)) : 1;
  return Math.max(1, Math.min(scale, 2048 / Math.max(...size)));
}

function isOpaque(context) {
  const { data } = context.getImageData(0, 0, context.canvas.width, context.canvas.height);
  for (let alpha = 3; alpha < data.length; alpha += 4) if (data[alpha] < 255) return false;
  return true;
}

function paintImage(context, step) {
  const [width, height] = step.extent ?? extentOf(sizeOf(step));
  context.globalCompositeOperation = "source-over";
  context.drawImage(images.get(step.id), -width / 2, -height / 2, width, height);
}

function paintStroke(context, { colour = "#000", erases, points }, from, paper) {
  context.strokeStyle = (erases && paper) || colour;
  context.globalCompositeOperation = erases && !paper ? "destination-out" : "source-over";
  for (let end = from; end < points.length; end += 3) {
    const start = Math.max(0, end - 3);
    context.lineWidth = points[end + 2];
    context.beginPath();
    context.moveTo(points[start], points[start + 1]);
    context.lineTo(points[end] + 0.01, points[end + 1]); // a line of no length would leave no dot
    context.stroke();
  }
}

// One layer of a drawing: it paints steps on the screen, and on a sheet that is sent to the server.
//
// Points are measured from the canvas's centre, in 512ths of its short side. A new shape therefore
// crops or widens the view, and loses no stroke.

import { blankCanvas, loadImage } from "./dom.js";

export const UNIT = 512;

const PAPER = { lines: "#fff" }; // other layers are clear where nothing is painted
const DRAFT_QUALITY = 0.9; // quicker to encode and to send than the best
const images = new Map(); // by their steps' ids

/** Makes steps ready to be painted at once. */
export async function prepare(steps) {
  const waiting = steps.filter(({ id, image }) => image && !images.has(id));
  await Promise.all(waiting.map(async ({ id, image }) => images.set(id, await loadImage(image))));
}

/** The width and height of a canvas of this size, in the points' measure. */
export const extentOf = (size) => size.map((side) => (side * UNIT) / Math.min(...size));

export class Layer {
  #screen; // as sharp as the display
  #sheet; // at the canvas's own size, in main memory
  #shown = {}; // the `steps` and `size` that are painted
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

  /** Paints those of a drawing's steps that are this layer's. */
  replay(steps, size) {
    steps = steps.filter((step) => step.layer === this.name);
    const key = String([size, steps.map((step) => step.id)]);
    if (key === this.#shown.key) return;
    [this.#shown, this.#encoded, this.#opaque] = [{ key, steps }, null, false];
    const sharpness = (Math.min(2, 1.25 * devicePixelRatio) * UNIT) / Math.min(...size);
    if (this.#screen) this.#paint(this.#screen, size, Math.min(sharpness, 4096 / Math.max(...size)));
    this.#paint(this.#sheet, size, detailOf(steps, size));
  }

  extend(stroke, from) {
    [this.#shown.key, this.#encoded] = [null, null];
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
    context.setTransform(zoom, 0, 0, zoom, width / 2, height / 2);
    // On paper, the last image lies under all the strokes, so that an upload can be read again beneath them.
    const inOrder = paper ? [steps.findLast((step) => step.image) ?? {}, ...steps.filter((step) => step.points)] : steps;
    for (const step of inOrder) {
      if (step.image) paintImage(context, step);
      else if (step.points) paintStroke(context, step, 0, paper);
    }
  }
}

const sizeOf = ({ id }) => [images.get(id).naturalWidth, images.get(id).naturalHeight];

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

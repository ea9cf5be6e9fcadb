// One layer of the drawing: it paints steps on the screen, and on a sheet that is sent to the server.
//
// Points are measured from the canvas's centre, in 512ths of its short side. A new shape therefore
// crops or widens the view, and loses no stroke.

import { loadImage } from "./dom.js";

export const UNIT = 512;

const images = new Map(); // by their steps' ids

/** Makes steps ready to be painted at once. */
export async function prepare(steps) {
  const waiting = steps.filter(({ id, image }) => image && !images.has(id));
  await Promise.all(waiting.map(async ({ id, image }) => images.set(id, await loadImage(image))));
}

export class Layer {
  #screen; // as sharp as the display
  #sheet; // at the canvas's own size, in main memory

  constructor(canvas) {
    this.#screen = canvas.getContext("2d");
    this.#sheet = document.createElement("canvas").getContext("2d", { willReadFrequently: true, alpha: false });
  }

  toDataURL() {
    return this.#sheet.canvas.toDataURL("image/png");
  }

  /** The last image lies under all the strokes, so that an upload can be read again beneath them. */
  replay(steps, size) {
    const image = images.get(steps.findLast((step) => step.image)?.id);
    const sharpness = (Math.min(2, 1.25 * devicePixelRatio) * UNIT) / Math.min(...size);
    for (const [context, scale] of [[this.#screen, Math.min(sharpness, 4096 / Math.max(...size))], [this.#sheet, 1]]) {
      const [width, height] = size.map((side) => Math.round(side * scale));
      Object.assign(context.canvas, { width, height });
      Object.assign(context, { fillStyle: "#fff", lineCap: "round", imageSmoothingQuality: "high" });
      context.fillRect(0, 0, width, height);
      const zoom = Math.min(width, height) / UNIT;
      context.setTransform(zoom, 0, 0, zoom, width / 2, height / 2);
      if (image) paintImage(context, image);
      for (const step of steps) if (step.points) paintStroke(context, step, 0);
    }
  }

  extend(stroke, from) {
    for (const context of [this.#screen, this.#sheet]) paintStroke(context, stroke, from);
  }
}

function paintImage(context, image) {
  const size = [image.naturalWidth, image.naturalHeight];
  const [width, height] = size.map((side) => (side * UNIT) / Math.min(...size));
  context.drawImage(image, -width / 2, -height / 2, width, height);
}

function paintStroke(context, { erases, points }, from) {
  context.strokeStyle = erases ? "#fff" : "#000";
  for (let end = from; end < points.length; end += 3) {
    const start = Math.max(0, end - 3);
    context.lineWidth = points[end + 2];
    context.beginPath();
    context.moveTo(points[start], points[start + 1]);
    context.lineTo(points[end] + 0.01, points[end + 1]); // a line of no length would leave no dot
    context.stroke();
  }
}

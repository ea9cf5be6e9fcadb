// The drawing, kept as a list of actions so that any of them can be undone.
//
// Points are measured from the canvas's centre, in 512ths of its short side. A new shape therefore
// crops or widens the view, and loses no stroke.

const UNIT = 512;
const SQUARE = [UNIT, UNIT];

export class Sketch extends EventTarget {
  #actions = [];
  #undone = [];
  #stroke = null;
  #screen; // as sharp as the display
  #sheet; // at the canvas's own size, in main memory: this one is sent

  constructor(canvas) {
    super();
    this.#screen = canvas.getContext("2d");
    this.#sheet = document.createElement("canvas").getContext("2d", { willReadFrequently: true, alpha: false });
    this.#replay();
  }

  get size() {
    return this.#actions.findLast((action) => action.size)?.size ?? SQUARE;
  }

  get blank() {
    return !this.#visible().some((action) => action.image || action.colour === "#000");
  }

  get penIsDown() {
    return this.#stroke !== null;
  }

  get canUndo() {
    return this.#actions.length > 0;
  }

  get canRedo() {
    return this.#undone.length > 0;
  }

  async penLifted() {
    while (this.penIsDown) await new Promise((resolve) => this.addEventListener("change", resolve, { once: true }));
  }

  toDataURL() {
    return this.#sheet.canvas.toDataURL("image/png");
  }

  /** From a position on the screen to a point of the drawing. */
  locate({ clientX, clientY }) {
    const box = this.#screen.canvas.getBoundingClientRect();
    const scale = UNIT / Math.min(box.width, box.height);
    return { x: (clientX - box.x - box.width / 2) * scale, y: (clientY - box.y - box.height / 2) * scale };
  }

  beginStroke(erasing, point) {
    this.#stroke = { colour: erasing ? "#fff" : "#000", points: [] };
    this.#actions.push(this.#stroke);
    this.#undone = [];
    this.extendStroke([point]);
  }

  /** Each point has `x`, `y` and `width`. */
  extendStroke(points) {
    const from = this.#stroke.points.length;
    this.#stroke.points.push(...points);
    for (const context of [this.#screen, this.#sheet]) paint(context, this.#stroke, from);
    this.#changed();
  }

  endStroke() {
    this.#stroke = null;
    this.#changed();
  }

  clear() {
    if (!this.blank) this.#do({ wipes: true });
  }

  reshape(size) {
    this.#do({ size });
  }

  /** Replaces the drawing with a black-on-white image, whose size the canvas takes. */
  place(image) {
    this.#do({ wipes: true, image, size: [image.naturalWidth, image.naturalHeight] });
  }

  undo() {
    this.#move(this.#actions, this.#undone);
  }

  redo() {
    this.#move(this.#undone, this.#actions);
  }

  #move(from, to) {
    if (this.penIsDown || !from.length) return;
    to.push(from.pop());
    this.#replay();
  }

  #do(action) {
    this.#stroke = null;
    this.#actions.push(action);
    this.#undone = [];
    this.#replay();
  }

  #visible() {
    return this.#actions.slice(Math.max(0, this.#actions.findLastIndex((action) => action.wipes)));
  }

  #replay() {
    const sharpness = (Math.min(2, 1.25 * devicePixelRatio) * UNIT) / Math.min(...this.size);
    for (const [context, scale] of [[this.#screen, Math.min(sharpness, 4096 / Math.max(...this.size))], [this.#sheet, 1]]) {
      const [width, height] = this.size.map((side) => Math.round(side * scale));
      Object.assign(context.canvas, { width, height });
      Object.assign(context, { fillStyle: "#fff", lineCap: "round" });
      context.fillRect(0, 0, width, height);
      const zoom = Math.min(width, height) / UNIT;
      context.setTransform(zoom, 0, 0, zoom, width / 2, height / 2);
      for (const action of this.#visible()) paint(context, action);
    }
    this.#screen.canvas.style.setProperty("--ratio", this.size[0] / this.size[1]);
    this.#changed();
  }

  #changed() {
    this.dispatchEvent(new Event("change"));
  }
}

function paint(context, { image, size, colour, points = [] }, from = 0) {
  if (image) {
    const [width, height] = size.map((side) => (side * UNIT) / Math.min(...size));
    context.drawImage(image, -width / 2, -height / 2, width, height);
  }
  for (let i = from; i < points.length; i++) {
    const [start, end] = [points[i - 1] ?? points[i], points[i]];
    Object.assign(context, { strokeStyle: colour, lineWidth: end.width });
    context.beginPath();
    context.moveTo(start.x, start.y);
    context.lineTo(end.x + 0.01, end.y); // a line of no length would leave no dot
    context.stroke();
  }
}

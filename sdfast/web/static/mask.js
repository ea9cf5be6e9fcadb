// The mask that is brushed over the picture: a drawing of one layer, with an undo of its own.

import { $ } from "./dom.js";
import { Layer } from "./layer.js";
import { connectPointer, shortcut, showCursor } from "./pointer.js";
import { Sketch } from "./sketch.js";

const COLOUR = "#ff2ea6";
const EDGE = 5; // of the outline that a used mask leaves, so that its result can be seen

const widened = (stroke) => ({ ...stroke, id: `${stroke.id}+`, points: stroke.points.map((value, i) => (i % 3 === 2 ? value + EDGE : value)) });

/** White on nothing, as a data URL. */
export function maskImage(strokes, size) {
  const inWhite = strokes.map((stroke) => ({ ...stroke, colour: "#fff" }));
  return Layer.of("mask", inWhite, size).toDataURL();
}

export class Mask extends Sketch {
  used = false; // the next stroke then begins a new mask

  constructor() {
    super($("overlay"), { mask: $("mask") });
    const width = () => $("mask-brush").valueAsNumber;
    connectPointer(this, $("mask"), (event, turned) => {
      if (this.used) this.reset(this.size);
      return { layer: "mask", colour: COLOUR, width: width(), erases: turned || event.altKey };
    });
    $("mask-brush").oninput = () => showCursor($("mask"), width());
    new ResizeObserver($("mask-brush").oninput).observe($("mask"));
    $("undo-mask").onclick = () => {
      if (this.used) this.reset(this.size, this.strokes); // it comes back, to be changed
      else if (this.strokes.length) this.undo();
    };
    document.addEventListener("keydown", (event) => this.#type(event), { capture: true });
  }

  get strokes() {
    return this.steps.filter((step) => step.points);
  }

  reset(size, strokes = []) {
    this.#use(false);
    this.startFrom([{ size }, ...strokes]);
  }

  /** From here on only its outline shows. */
  markUsed() {
    const strokes = this.strokes;
    const hollow = strokes.filter((stroke) => !stroke.erases).map((stroke) => ({ ...stroke, id: `${stroke.id}-`, erases: true }));
    this.layers.mask.replay([...strokes.map(widened), ...hollow], this.size);
    this.#use(true);
  }

  #use(used) {
    this.used = used;
    $("overlay").classList.toggle("used", used);
  }

  #type(event) {
    const undoes = (event.ctrlKey || event.metaKey) && !event.shiftKey && shortcut(event) === "z";
    if (!undoes || $("overlay").hidden) return;
    event.preventDefault();
    event.stopImmediatePropagation();
    $("undo-mask").click();
  }
}

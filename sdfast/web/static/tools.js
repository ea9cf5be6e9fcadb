// What changes the drawing: the toolbar, the palette, and their keys.

import { $, make } from "./dom.js";
import { filling } from "./fill.js";
import { colourAt } from "./pixels.js";
import { connectPointer, shortcut, showCursor } from "./pointer.js";

const KEYS = { b: "pen", c: "paint", e: "eraser", g: "fill", i: "dropper" };
const WIDTHS = { pen: 1, eraser: 4, paint: 6 }; // times the slider's
const PALETTE = {
  red: "#dc2828",
  orange: "#f5821e",
  yellow: "#fad732",
  green: "#32aa46",
  teal: "#1ea0a0",
  blue: "#2864e6",
  purple: "#8c3cc8",
  pink: "#fa96be",
  brown: "#82502d",
  black: "#1e1e1e",
  grey: "#969696",
  white: "#fafafa",
};

const parseSize = (text) => text.split("x").map(Number);
const ratio = ([width, height]) => width / height;

/** Says `change` when its `state` does. */
export class Tools extends EventTarget {
  #tool = "pen";
  #painter = "paint"; // what a new colour is for: the brush or the fill
  #layer = "lines"; // the eraser works where the last tool did

  constructor(sketch) {
    super();
    this.sketch = sketch;
    connectPointer(sketch, $("sketch"), (event, turned) => this.#press(event, turned));
    for (const tool of Object.values(KEYS)) $(tool).onclick = () => this.#choose(tool);
    for (const [name, value] of Object.entries(PALETTE)) {
      const onclick = () => this.#dip(value);
      $("swatches").append(make("button", { value, ariaLabel: name, title: name, style: `--colour: ${value}`, onclick }));
    }
    $("colour").value = PALETTE.red;
    $("colour").oninput = () => this.#dip($("colour").value);
    $("brush").oninput = () => this.#show();
    $("picture").addEventListener("click", (event) => this.#pickFromPicture(event), { capture: true });
    $("undo").onclick = () => sketch.undo();
    $("redo").onclick = () => sketch.redo();
    $("clear").onclick = () => sketch.clear();
    $("shape").onchange = () => sketch.add({ size: parseSize($("shape").value) });
    document.addEventListener("keydown", (event) => this.#type(event));
    new ResizeObserver(() => showCursor($("sketch"), this.#width(this.#tool))).observe($("sketch"));
    sketch.addEventListener("change", () => this.#reflect());
    this.#reflect();
    this.#show();
  }

  get state() {
    return { brush: $("brush").value, colour: $("colour").value };
  }

  resume({ brush, colour = PALETTE.red }) {
    [$("brush").value, $("colour").value] = [brush, colour];
    this.#show();
  }

  /** Takes up the colour brush, unless a tool for colour is in hand. */
  startPainting() {
    this.#choose(this.#painter);
  }

  #choose(tool) {
    this.#tool = tool;
    if (tool !== "eraser") this.#layer = tool === "pen" ? "lines" : "paint";
    if (tool === "paint" || tool === "fill") this.#painter = tool;
    this.#show();
  }

  #dip(colour) {
    if (colour) $("colour").value = colour;
    this.startPainting();
  }

  #width(tool) {
    return $("brush").valueAsNumber * (WIDTHS[tool] ?? 0);
  }

  #press(event, turned) {
    const tool = turned ? "eraser" : event.altKey && this.#layer === "paint" ? "dropper" : this.#tool;
    const [{ sketch }, colour, width] = [this, $("colour").value, this.#width(tool)];
    if (tool === "dropper") this.#dip(colourAt($("painting"), event));
    else if (tool === "fill") sketch.add(filling(sketch, sketch.locate(event), colour));
    else return { layer: this.#layer, width, ...(tool === "paint" ? { colour } : { erases: tool === "eraser" }) };
    return null;
  }

  #pickFromPicture(event) {
    if (this.#tool !== "dropper") return;
    event.stopImmediatePropagation();
    this.#dip(colourAt($("picture"), event));
  }

  #type(event) {
    const key = shortcut(event);
    if (event.ctrlKey || event.metaKey) {
      if (key !== "z" && key !== "y") return;
      event.preventDefault();
      $(key === "y" || event.shiftKey ? "redo" : "undo").click();
    } else if (Object.hasOwn(KEYS, key)) {
      this.#choose(KEYS[key]);
    } else if (key === "[" || key === "]") {
      $("brush").stepUp(key === "]" ? 1 : -1);
      this.#show();
    }
  }

  #show() {
    const painting = this.#layer === "paint";
    for (const tool of Object.values(KEYS)) $(tool).ariaPressed = tool === this.#tool;
    for (const swatch of $("swatches").children) swatch.ariaPressed = painting && swatch.value === $("colour").value;
    $("eraser").title = `Erase ${painting ? "colour" : "lines"} (E)`;
    $("paint").style.setProperty("--colour", $("colour").value);
    $("drawing").classList.toggle("painting", painting);
    $("picture").style.cursor = this.#tool === "dropper" ? "crosshair" : "";
    showCursor($("sketch"), this.#width(this.#tool));
    this.dispatchEvent(new Event("change"));
  }

  #reflect() {
    const { sketch } = this;
    $("undo").disabled = !sketch.canUndo;
    $("redo").disabled = !sketch.canRedo;
    $("invitation").hidden = !sketch.blank;
    $("studio").classList.toggle("painted", sketch.has("paint"));
    const fits = ({ value }) => Math.abs(ratio(parseSize(value)) / ratio(sketch.size) - 1) < 0.02;
    $("shape").value = [...$("shape").options].find(fits)?.value ?? "";
  }
}

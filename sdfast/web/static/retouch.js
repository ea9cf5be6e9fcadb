// Going on from the picture that is shown: restoring it, painting on it, redoing a part, and enlarging it.
//
// A redone or enlarged picture has the recipe of the one that it began as, and an `edit`: the `source` picture, the
// `settings` that differ from the recipe's, and the strokes of its `mask`, if it has one.

import { firstStep } from "./desk.js";
import { $, toDataURL } from "./dom.js";
import { addField } from "./form.js";
import { prepare } from "./layer.js";
import { Mask, maskImage } from "./mask.js";
import { shortcut } from "./pointer.js";
import { randomSeed } from "./render.js";
import { keeping, KEEPING } from "./sketch.js";

const SHARE = { kind: "slider", own: true, min: 0, max: 1, step: 0.01 };
const FIELDS = {
  redo: { ...SHARE, name: "redo_denoise", label: "Denoise", place: "mask", value: 1, help: "How far to leave the part as it is: 1 starts anew." },
  enlarge: { ...SHARE, name: "enlarge_denoise", label: "Denoise of Enlarge", place: "advanced", value: 0.3, help: "More adds detail, and changes more." },
};

/** The picture's size as the Resolution setting. */
const resolutionOf = ({ size, recipe }) => (/^[\d.\s]+$/.test(recipe.settings.size) ? String(Math.min(...size)) : size.join("x"));

/** Says `change` when its `state` does. */
export class Retouch extends EventTarget {
  #mask = new Mask();
  #fields;
  #busy = false;
  #redone = null; // the `source` and the `result` of the last Redo, so that pressing it again tries again
  #restored = null; // the edit whose seed and pipeline the next one takes

  constructor(longestSide, parts) {
    super();
    Object.assign(this, parts, { longestSide });
    const changed = () => this.dispatchEvent(new Event("change"));
    this.#fields = { redo: addField(FIELDS.redo, changed), enlarge: addField(FIELDS.enlarge, changed) };
    $("restore").onclick = () => this.#restore(this.viewer.shown);
    $("keep").onclick = () => this.#keep(this.viewer.shown);
    $("enlarge").onclick = () => this.#enlarge(this.viewer.shown);
    $("start-mask").onclick = () => {
      this.#showMask([]);
      $("mask-bar").scrollIntoView({ block: "nearest" }); // on a phone, the picture grows past the fold
    };
    $("end-mask").onclick = () => this.#showMask(null);
    $("redo-part").onclick = () => this.#redo();
    $("part-prompt").oninput = changed;
    $("part-prompt").onkeydown = ({ key, isComposing }) => key === "Enter" && !isComposing && $("redo-part").click();
    document.addEventListener("keydown", (event) => shortcut(event) === "escape" && this.#showMask(null));
    this.viewer.addEventListener("show", () => this.#reflect());
    this.#mask.addEventListener("change", () => {
      this.#reflect();
      if (!this.#mask.penIsDown) changed();
    });
    this.#reflect();
  }

  get state() {
    const mask = $("overlay").hidden ? null : this.#mask.used ? [] : this.#mask.strokes;
    return { mask, prompt: $("part-prompt").value, redo: this.#fields.redo.get(), enlarge: this.#fields.enlarge.get() };
  }

  resume({ mask, prompt, redo, enlarge } = this.state) {
    $("part-prompt").value = prompt;
    this.#fields.redo.set(redo);
    this.#fields.enlarge.set(enlarge);
    this.#showMask(this.viewer.shown && mask);
  }

  /** With `strokes` of null, the mask is put away. */
  #showMask(strokes) {
    $("overlay").hidden = $("mask-bar").hidden = !strokes;
    $("result").classList.toggle("masking", Boolean(strokes));
    this.#mask.reset(strokes ? this.viewer.shown.size : [1, 1], strokes ?? []);
  }

  #reflect() {
    const { shown } = this.viewer;
    if (!$("overlay").hidden && String(shown?.size) !== String(this.#mask.size)) return this.#showMask(null);
    const ready = Boolean(shown?.png) && !this.#busy;
    $("keep").disabled = $("start-mask").disabled = !ready;
    $("enlarge").disabled = !ready || Math.max(...shown.size) >= this.longestSide;
    $("redo-part").disabled = !ready || this.#mask.blank;
    $("undo-mask").disabled = !this.#mask.strokes.length;
    $("mask-hint").hidden = !this.#mask.blank;
  }

  #restore({ recipe: { steps, size, settings, choice }, recipe, edit }) {
    const notices = [];
    if (edit) {
      this.history.bringBack({ ...edit.source, recipe, live: false });
      this.#restored = edit;
      this.#fields[edit.mask ? "redo" : "enlarge"].set(edit.settings.denoise);
      if (edit.mask) $("part-prompt").value = edit.settings.prompt ?? "";
      this.#showMask(edit.mask);
      notices.push(`This is what it was made from, and ${edit.mask ? "Redo this part" : "Enlarge"} makes it again.`);
    }
    this.desk.restore({ wipes: true, steps, size }, settings, choice, notices);
  }

  /** The picture becomes the paint, under the lines that made it. */
  async #keep(picture) {
    const { desk, renderer, tools } = this;
    const { steps, size, settings } = picture.recipe;
    const kept = await keeping(await toDataURL(picture.png), size);
    const after = { size: resolutionOf(picture), denoise: Math.min(KEEPING, desk.form.values.denoise) };
    if (firstStep(picture.recipe) !== firstStep(desk.recipe)) after.prompt = settings.prompt; // the present one is another drawing's
    this.#showMask(null);
    renderer.drawSeed(); // the noise that made a picture would overdo it
    await desk.add({ wipes: true, size, steps: [kept, ...steps.filter((step) => step.layer === "lines")] }, after);
    tools.startPainting();
  }

  #enlarge(picture) {
    const scale = Math.min(2, this.longestSide / Math.max(...picture.size));
    const size = picture.size.map((side) => 8 * Math.round((side * scale) / 8)).join("x");
    return this.#edit("Enlarging", picture, { size, denoise: this.#fields.enlarge.get() });
  }

  async #redo() {
    const { shown } = this.viewer;
    const source = this.#mask.used && shown === this.#redone.result ? this.#redone.source : shown;
    const prompt = $("part-prompt").value.trim();
    const settings = { size: String(Math.min(...source.size)), denoise: this.#fields.redo.get(), ...(prompt && { prompt }) };
    await this.#mask.penLifted();
    const { strokes } = this.#mask;
    if (!(await this.#edit("Redoing the part", source, settings, strokes))) return;
    this.#redone = { source, result: this.viewer.shown };
    if (strokes.at(-1) === this.#mask.strokes.at(-1)) this.#mask.markUsed(); // unless it has been brushed on meanwhile
    this.dispatchEvent(new Event("change"));
  }

  async #edit(doing, picture, changes, mask) {
    const { recipe, edit, url, uses, ...source } = picture;
    const again = this.#restored?.source.id === source.id && this.#restored.settings;
    const { seed, kernels } = again || { seed: randomSeed(), kernels: this.desk.form.values.kernels };
    const settings = { ...changes, seed, kernels, steps: source.allSteps ?? recipe.settings.steps };
    [this.#restored, this.#busy] = [null, true];
    this.#reflect();
    try {
      await prepare(recipe.steps);
      const pictures = { image: await toDataURL(source.png), mask: mask && maskImage(mask, source.size) };
      return await this.renderer.edit(doing, recipe, { source, settings, mask }, pictures);
    } finally {
      this.#busy = false;
      this.#reflect();
    }
  }
}

// Brings back the last visit, and stores every change. The drawing comes first: pictures make room for it.

import { Database } from "./database.js";
import { $, newId, setText } from "./dom.js";
import { complain, resolved } from "./messages.js";

const isFull = (error) => error.name === "QuotaExceededError";

export class Memory {
  #database;
  #tab; // each has a desk of its own, and a new one starts from the desk that was used last
  #unsaved = new Set(); // pictures
  #gone = [];
  #due = false;
  #busy = false;

  constructor(parts) {
    Object.assign(this, parts);
  }

  /** Resolves to the state of the models, if there was an earlier visit. */
  async resume() {
    const { sketch, form, models, renderer, viewer, history, tools, retouch } = this;
    let desk;
    try {
      this.#tab = sessionStorage.sdfastTab ??= newId();
      this.#database = await Database.open();
      const { steps, desks, pictures } = await this.#database.read();
      const stepsOf = ({ uses }) => uses.map((id) => steps.get(id));
      desk = desks.find(({ id }) => id === this.#tab) ?? desks[0];
      if (desk) {
        await sketch.resume({ done: stepsOf(desk).slice(0, desk.done), undone: stepsOf(desk).slice(desk.done) });
        form.set(desk.values);
        renderer.resume(desk.renderer);
        tools.resume(desk);
      }
      history.resume(pictures.map((picture) => ({ ...picture, recipe: { ...picture.recipe, steps: stepsOf(picture) } })), desk?.shown);
      retouch.resume(desk?.retouch);
      this.#database.tidy().catch(() => {}); // the next save reports a fault
    } catch (error) {
      this.#warn(`This browser's storage cannot be used, so a reload loses the drawing and the pictures (${error.name}).`);
      return undefined;
    }

    history.addEventListener("change", ({ detail: { added, gone } }) => {
      for (const picture of added) this.#unsaved.add(picture);
      for (const picture of gone) this.#unsaved.delete(picture);
      this.#gone.push(...gone);
      this.#save();
    });
    viewer.addEventListener("show", () => viewer.shown?.id && this.#save());
    for (const source of [sketch, form, models, tools, retouch]) source.addEventListener("change", () => sketch.penIsDown || this.#save());
    return desk?.models;
  }

  /** One save at a time: the next takes all that has changed meanwhile. */
  async #save() {
    this.#due = true;
    if (this.#busy) return;
    this.#busy = true;
    $("studio").dataset.saving = "";
    await null; // changes that are made together are saved together
    while (this.#due) {
      this.#due = false;
      this.#warn(await this.#saveAll());
    }
    this.#busy = false;
    delete $("studio").dataset.saving;
  }

  /** Resolves to a warning, if something is not stored. */
  async #saveAll() {
    const faultOf = (saving) => saving.then(() => null, (error) => error);
    const deskFault = await faultOf(Promise.all([this.#deleteGone(), this.#saveDesk()]));
    const picturesFault = await faultOf(this.#savePictures());
    const fault = deskFault ?? picturesFault;
    if (!fault) return null;
    const cause = `This browser's storage ${isFull(fault) ? "is full" : `failed (${fault.name})`}`;
    if (deskFault) return `${cause}: the drawing stays until you leave or reload this page.`;
    return `${cause}: the drawing is kept, but a reload loses some pictures. Download those that you need, and delete others.`;
  }

  async #deleteGone() {
    const gone = this.#gone.splice(0);
    if (gone.length) await this.#database.deletePictures(gone.map(({ id }) => id));
    if (gone.some((picture) => !picture.live)) await this.#database.tidy();
  }

  async #savePictures() {
    for (const picture of this.#unsaved) {
      const { steps, ...recipe } = picture.recipe;
      await this.#database.put("pictures", { ...picture, url: null, recipe }, steps);
      this.#unsaved.delete(picture);
    }
  }

  async #saveDesk(evictions = 1) {
    const { done, undone } = this.sketch.state;
    const desk = {
      id: this.#tab,
      done: done.length,
      values: this.form.values,
      models: this.models.state,
      renderer: this.renderer.state,
      ...this.tools.state,
      retouch: this.retouch.state,
      shown: this.viewer.shown?.id,
    };
    try {
      await this.#database.put("desks", desk, [...done, ...undone]);
    } catch (error) {
      const evicted = isFull(error) ? await this.#database.makeRoom(evictions) : [];
      if (!evicted.length) throw error;
      // They stay on the page, and are stored again when there is room.
      for (const picture of this.history.pictures) if (evicted.includes(picture.id)) this.#unsaved.add(picture);
      await this.#saveDesk(2 * evictions);
    }
  }

  #warn(warning) {
    if (warning && warning !== $("unsaved").textContent) complain(new Error(warning), "storage");
    if (!warning) resolved("storage");
    setText($("unsaved"), warning);
  }
}

// All that a picture is made from: the drawing, the settings and the model.
//
// A recipe is the desk at one moment, as plain data: `steps` and `size` of the drawing, `settings`, and the `choice`
// of model and preset.

import { tell } from "./messages.js";

const same = (a, b) => JSON.stringify(a) === JSON.stringify(b);

/** Whether two recipes agree in all but the settings that are named. */
export function alike(a, b, ...apartFrom) {
  const essence = ({ steps, size, settings, choice }) => [
    steps.filter((step) => step.layer).map((step) => step.id),
    size,
    Object.entries(settings).filter(([name]) => !apartFrom.includes(name)),
    choice,
  ];
  return same(essence(a), essence(b));
}

/** It tells one drawing from another, however either has gone on. */
export const firstStep = ({ steps }) => steps.find((step) => step.layer)?.id;

export class Desk extends EventTarget {
  constructor({ sketch, form, models }) {
    super();
    Object.assign(this, { sketch, form, models });
    sketch.addEventListener("settings", ({ detail }) => this.#change(detail));
    for (const source of [sketch, form]) source.addEventListener("change", () => this.dispatchEvent(new Event("change")));
  }

  get recipe() {
    const { sketch, form, models } = this;
    return { steps: sketch.steps, size: sketch.size, settings: form.settings, choice: models.current };
  }

  /** Takes a step of the drawing together with new settings, so that one Undo takes both back. */
  add(step, after) {
    const now = this.#values;
    const before = Object.fromEntries(Object.keys(after).map((name) => [name, now[name]]));
    return this.sketch.add({ ...step, change: { before, after } });
  }

  /** Takes a picture's settings and, if this server has it, its model. */
  async restore(step, settings, choice, notices = []) {
    const offered = this.models.offers(choice);
    // Another model brings defaults, and Undo has to put back what they replace.
    await this.add(step, offered ? { ...this.form.settings, ...settings, choice } : settings);
    const missing = choice.model && !offered && [choice.model, choice.preset].filter(Boolean).join(" with ");
    const what = step.wipes ? "drawing and settings" : "settings";
    const news = `Restored the picture's ${what}${missing ? `, but this server does not have ${missing}` : ""}.`;
    tell([news, ...notices, "Undo brings yours back."].join(" "));
  }

  get #values() {
    return { ...this.form.values, choice: this.models.wanted };
  }

  /** Undo and Redo leave alone what the user has changed since. */
  #change({ from, to }) {
    const now = this.#values;
    const untouched = ([name]) => !from || same(now[name], from[name]);
    const { choice, ...values } = Object.fromEntries(Object.entries(to).filter(untouched));
    this.form.set(values);
    if (choice?.model && !same(choice, this.models.wanted)) this.models.open(choice, Object.keys(to));
  }
}

// Making pictures: live frames as the drawing changes, Generate, and edits of a picture.

import { alike } from "./desk.js";
import { $ } from "./dom.js";
import { complain, resolved, tell } from "./messages.js";
import { orderFor } from "./order.js";
import { call, connection } from "./server.js";

const DRAFT_MS = 200; // a picture that comes later than this does not seem to follow the pen
const QUICK_MS = 50; // past this, a second frame in flight gains little, and goes stale if the first is late

export const LIVE_STEPS = {
  name: "live_steps",
  label: "Live steps",
  help: "The most steps that a live frame takes. Generate takes all of them.",
  kind: "slider",
  own: true,
  place: "advanced",
  min: 1,
  max: 100,
  step: 1,
  value: 8,
};

export const randomSeed = () => String(Math.floor(Math.random() * 2 ** 31));
const withSettings = (recipe, settings) => ({ ...recipe, settings: { ...recipe.settings, ...settings } });

export class Renderer {
  #seed = randomSeed(); // stands in for -1, so that live frames differ by the drawing alone
  #seedIsSpent = false;
  #switched = false; // to the other pipeline, whose first picture is for comparing and so keeps the seed
  #stepMs = 0; // of the last picture
  #quickMs = null; // the engine's time for the last picture, if the device was quick and the server not busy

  constructor({ desk, jobs, viewer, history, progress }) {
    Object.assign(this, { desk, sketch: desk.sketch, form: desk.form, jobs, viewer, history, progress });
    desk.addEventListener("change", () => this.#refresh());
    connection.addEventListener("back", () => this.#refresh());
    $("kernels").addEventListener("change", () => (this.#switched = true));
    $("generate").onclick = () => this.#generate();
    $("reroll").onclick = () => this.#reroll();
    $("prompt").onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      $("generate").click();
    };
  }

  get state() {
    return { seed: this.#seed, seedIsSpent: this.#seedIsSpent };
  }

  resume({ seed, seedIsSpent }) {
    [this.#seed, this.#seedIsSpent] = [seed, seedIsSpent];
  }

  /** What the server needs to render the canvas as it is now. */
  order(recipe = this.#recipe, draft = false) {
    return orderFor(recipe, { layers: this.sketch.layers, draft });
  }

  drawSeed() {
    [this.#seed, this.#seedIsSpent] = [randomSeed(), false];
  }

  /** Makes a picture from the `image` of an earlier one, whose recipe this is. Resolves to whether it came. */
  edit(doing, recipe, edit, { image, mask }) {
    const order = { ...orderFor(withSettings(recipe, edit.settings), { image }), mask };
    return this.#onRequest(doing, (signal) => this.#render(order, { recipe, edit, allSteps: edit.settings.steps }, { signal }));
  }

  get #recipe() {
    const { recipe } = this.desk;
    return recipe.settings.seed === "-1" ? withSettings(recipe, { seed: this.#seed }) : recipe;
  }

  #refresh() {
    if ($("live").checked && !this.sketch.blank) this.jobs.requestFrame({ hurry: !this.sketch.penIsDown });
    else this.jobs.cancelFrames();
    if (this.sketch.blank && this.viewer.shown?.live) this.viewer.show(null);
  }

  async frame({ signal, onStatus, earlier, makeWay }) {
    if (!this.desk.models.current.model) return; // its loading was cancelled
    const whole = this.#recipe;
    const draft = this.sketch.penIsDown;
    const { count, steps } = whole.settings;
    const recipe = withSettings(whole, { count: 1, steps: this.#frameSteps(steps, draft) });
    const shown = !earlier && this.viewer.shown?.recipe; // an earlier frame is about to replace it
    if (shown && [whole, recipe].some((wanted) => alike(shown, wanted, "count"))) return; // never replace a picture by its draft
    this.progress.startQuietly(() => {
      this.jobs.cancelFrames();
      tell("Cancelled. Switch Live off to draw without pictures");
    });
    // The server sends no control map with a draft.
    const order = { ...this.order(recipe, draft), draft: draft && !this.viewer.showsControl };
    // The next frame takes as long to get there as this one, so it arrives as the device comes free.
    if (draft && this.#quickMs !== null) setTimeout(makeWay, this.#quickMs);
    const about = { recipe, live: true, allSteps: steps };
    const rendered = await this.#render(order, about, { draft, signal, onStatus, earlier });
    this.#seedIsSpent = rendered && !draft && count === 1 && steps === recipe.settings.steps;
  }

  /** On a slow device, a draft gives up to half of its steps to keep up with the pen. Paint needs them all to hold. */
  #frameSteps(all, draft) {
    const steps = Math.min(all, this.form.values.live_steps);
    const affordable = Math.max(2, Math.ceil(steps / 2), Math.floor(DRAFT_MS / this.#stepMs));
    return draft && !this.sketch.has("paint") ? Math.min(steps, affordable) : steps;
  }

  async #generate() {
    $("generate").disabled = true;
    await this.#onRequest("Generating", async (signal) => {
      // Generate finishes the live picture. If there is nothing to finish, it makes another.
      if (this.#seedIsSpent && !this.#switched) this.drawSeed();
      this.#switched = false;
      const recipe = this.#recipe;
      this.#seedIsSpent = await this.#render(this.order(recipe), { recipe }, { signal });
    });
    $("generate").disabled = false;
  }

  /** Runs a job that the user asked for, with its progress and Cancel. */
  #onRequest(doing, job) {
    const controller = new AbortController();
    return this.jobs.run(async () => {
      await this.sketch.penLifted();
      this.progress.start(doing, () => controller.abort());
      const outcome = await job(controller.signal);
      if (controller.signal.aborted) tell("Cancelled");
      return outcome;
    });
  }

  #reroll() {
    this.drawSeed();
    this.form.set({ seed: "-1" });
    if (!$("live").checked || this.sketch.blank) $("generate").click();
  }

  /** `about` is what the history keeps with the pictures. They, or an error, wait for `earlier` to end. */
  async #render(order, about, { draft = false, signal, onStatus: notify, earlier }) {
    let slow = false; // the server sends a status only for a job that lasts, its time in line included
    const onStatus = (status) => {
      slow = true;
      this.progress.update(status);
      notify?.(status);
    };
    try {
      let details;
      for await (const { preview, pngs, control, ...event } of call("render", order, { signal, onStatus })) {
        await earlier;
        signal.throwIfAborted();
        details ??= { ...event.details, live: Boolean(about.live) };
        if (preview) await this.viewer.preview(preview, details);
        else if (draft) await this.viewer.previewControl(control);
        else await this.history.add(pngs, { ...details, ...about, control }, signal);
      }
      if (!about.edit) this.#stepMs = details.milliseconds / details.steps / order.settings.count;
      this.#quickMs = slow || details.milliseconds > QUICK_MS ? null : details.milliseconds;
      resolved("picture");
      resolved("server");
      return true;
    } catch (error) {
      await earlier;
      complain(this.form.explain(error), "picture");
      return false;
    } finally {
      this.progress.stop();
    }
  }
}

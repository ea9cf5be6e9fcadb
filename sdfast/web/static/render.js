// Making pictures: live frames as the drawing changes, and Generate.

import { alike } from "./desk.js";
import { $ } from "./dom.js";
import { complain, resolved, tell } from "./messages.js";
import { call, connection } from "./server.js";

const DRAFT_MS = 200; // a picture that comes later than this does not seem to follow the pen

export const LIVE_STEPS = {
  name: "live_steps",
  label: "Live steps",
  help: "The most steps that a live frame takes. Generate takes all of them.",
  kind: "slider",
  place: "advanced",
  min: 1,
  max: 100,
  step: 1,
  value: 8,
};

const randomSeed = () => String(Math.floor(Math.random() * 2 ** 31));
const withSettings = (recipe, settings) => ({ ...recipe, settings: { ...recipe.settings, ...settings } });

export class Renderer {
  #seed = randomSeed(); // stands in for -1, so that live frames differ by the drawing alone
  #seedIsSpent = false;
  #switched = false; // to the other pipeline, whose first picture is for comparing and so keeps the seed
  #stepMs = 0; // of the last picture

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
  order({ steps, size, choice, settings: { kernels, loras, ...settings } } = this.#recipe) {
    // Until it is drawn on or resized, a dropped picture's control map goes back as it came, and gives the same picture.
    const [{ exact } = {}, ...later] = steps.filter((step) => step.layer === "lines");
    const asItCame = exact && !later.length && String([exact.resolution, exact.canvas]) === String([settings.size, size]);
    return { ...choice, sketch: asItCame ? exact.image : this.sketch.layers.lines.toDataURL(), settings, loras, kernels };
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

  async frame(signal, onStatus) {
    if (!this.desk.models.current.model) return; // its loading was cancelled
    const whole = this.#recipe;
    const draft = this.sketch.penIsDown;
    const { count, steps } = whole.settings;
    const recipe = withSettings(whole, { count: 1, steps: this.#frameSteps(steps, draft) });
    const shown = this.viewer.shown?.recipe;
    if (shown && [whole, recipe].some((wanted) => alike(shown, wanted, "count"))) return; // never replace a picture by its draft
    this.progress.startQuietly(() => {
      this.jobs.cancelFrames();
      tell("Cancelled. Switch Live off to draw without pictures");
    });
    const rendered = await this.#render(recipe, { live: true, draft, signal, onStatus });
    this.#seedIsSpent = rendered && !draft && count === 1 && steps === recipe.settings.steps;
  }

  /** On a slow device, a draft gives up to half of its steps to keep up with the pen. */
  #frameSteps(all, draft) {
    const steps = Math.min(all, this.form.values.live_steps);
    const affordable = Math.max(2, Math.ceil(steps / 2), Math.floor(DRAFT_MS / this.#stepMs));
    return draft ? Math.min(steps, affordable) : steps;
  }

  async #generate() {
    const controller = new AbortController();
    $("generate").disabled = true;
    await this.jobs.run(async () => {
      await this.sketch.penLifted();
      // Generate finishes the live picture. If there is nothing to finish, it makes another.
      if (this.#seedIsSpent && !this.#switched) this.#seed = randomSeed();
      this.#switched = false;
      this.progress.start("Generating", () => controller.abort());
      this.#seedIsSpent = await this.#render(this.#recipe, { live: false, signal: controller.signal });
      if (controller.signal.aborted) tell("Cancelled");
    });
    $("generate").disabled = false;
  }

  #reroll() {
    [this.#seed, this.#seedIsSpent] = [randomSeed(), false];
    this.form.set({ seed: "-1" });
    if (!$("live").checked || this.sketch.blank) $("generate").click();
  }

  async #render(recipe, { live, draft = false, signal, onStatus: notify }) {
    const onStatus = (status) => {
      this.progress.update(status);
      notify?.(status);
    };
    // The server sends no control map with a draft.
    const order = { ...this.order(recipe), draft: draft && !this.viewer.showsControl };
    try {
      let details;
      for await (const { preview, pngs, control, ...event } of call("render", order, { signal, onStatus })) {
        details ??= { ...event.details, live };
        if (preview) await this.viewer.preview(preview, details);
        else if (draft) await this.viewer.previewControl(control);
        else await this.history.add(pngs, { ...details, control, recipe }, signal);
      }
      this.#stepMs = details.milliseconds / details.steps / recipe.settings.count;
      resolved("picture");
      resolved("server");
      return true;
    } catch (error) {
      complain(this.form.explain(error), "picture");
      return false;
    } finally {
      this.progress.stop();
    }
  }
}

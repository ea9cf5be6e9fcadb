// The work that goes to the server: live frames, Generate, edits of a picture, opening a model, and Compare.

import { has } from "./drawing.js";
import { PLANS } from "./edits.js";
import { Jobs } from "./jobs.js";
import { alike, essence, located, recipeOf, withSettings } from "./recipes.js";

const DRAFT_MS = 200; // a picture that comes later than this does not seem to follow the pen
const QUICK_MS = 50; // past this, a second frame in flight gains little, and goes stale if the first is late

/** The settings that make no difference to what Compare finds. */
export const COMPARED_APART = ["kernels", "seed", "variation_seed"];

export class Renderer {
  #stepMs = 0; // of the last picture
  #quickMs = null; // the engine's time for the last picture, if the device was quick and the server not busy

  /**
   * `server` has the functions of server.js. `browser` has what needs one:
   *   orderFor(plan, draft)  a plan's pictures and settings, as the server takes them
   *   toBlob(dataURL)
   *   displayed()            resolves once the shown picture can be seen
   *   pickInstead(missing)   asks the user for files in place of missing ones, as `located` takes them, or null
   */
  constructor(workspace, server, browser) {
    Object.assign(this, { workspace, server, browser });
    this.jobs = new Jobs(workspace, (options) => this.#frame(options));
    workspace.watch(({ model }) => [model.opening], (opening) => opening && this.#open(opening));
  }

  generate() {
    return this.jobs.run("generate", async (options) => {
      const { state } = this.workspace;
      if (state.model.current.model) await this.#render({ recipe: recipeOf(state) }, { ...options, spent: state.settings.held_seed });
    });
  }

  /** Makes a picture from the shown one, by one of the `PLANS`, with the files that made it. */
  async edit(kind) {
    const { workspace } = this;
    const { recipe, edit } = PLANS[kind](workspace.state);
    await this.jobs.run(kind, async (options) => {
      const setup = await this.server.fetchSetup().catch(() => ({})); // the picture's own request reports the cause
      if (setup.models) workspace.setupRead(setup);
      const locate = (instead) => located(workspace.state.setup, recipe.choice, recipe.settings.loras, instead);
      const { missing } = locate();
      const instead = missing.length ? await this.browser.pickInstead(missing) : {};
      if (!instead) return;
      const { choice, loras } = locate(instead);
      await this.#render({ recipe: { ...withSettings(recipe, { loras }), choice }, ...(edit && { edit, allSteps: edit.settings.steps }) }, options);
    });
  }

  compare(runs) {
    return this.jobs.run("compare", async (options) => {
      const recipe = recipeOf(this.workspace.state);
      if (!recipe.choice.model) return;
      try {
        const findings = await this.server.ask("compare", { ...(await this.browser.orderFor({ recipe })), runs }, options);
        this.workspace.compared({ ...findings, essence: essence(recipe, ...COMPARED_APART) });
      } catch (error) {
        if (!options.signal.aborted) this.workspace.fail(error, "comparison");
      }
    });
  }

  async #open(opening) {
    const { workspace } = this;
    await this.jobs.run("open", async (options) => {
      const opened = await this.server.ask("open", opening.choice ?? {}, options).catch((error) => {
        const { model } = opening.choice ?? {};
        const message = model ? `Cannot open ${model}: ${error.message.replace(`${model} could not be loaded: `, "")}` : error.message;
        if (!options.signal.aborted) workspace.fail({ ...error, message }, "model");
      });
      await workspace.until(({ drawing }) => !drawing.stroke); // a banner moves the canvas
      workspace.modelOpened(opening, opened);
    });
  }

  async #frame({ signal, onStatus, earlier, makeWay }) {
    const { state } = this.workspace;
    const [whole, draft] = [recipeOf(state), Boolean(state.drawing.stroke)];
    const { count, steps } = whole.settings;
    const recipe = withSettings(whole, { count: 1, steps: this.#frameSteps(state, draft) });
    const shown = !earlier && !state.shown?.edit && state.shown?.recipe; // an earlier frame is about to replace it
    if (shown && [whole, recipe].some((wanted) => alike(shown, wanted, "count"))) return; // never replace a picture by its draft
    // The next frame takes as long to get there as this one, so it arrives as the device comes free.
    if (draft && this.#quickMs !== null) setTimeout(makeWay, this.#quickMs);
    const spent = count === 1 && steps === recipe.settings.steps ? state.settings.held_seed : null;
    await this.#render({ recipe, live: true, allSteps: steps }, { draft, spent, signal, onStatus, earlier });
  }

  /** On a slow device, a draft gives up to half of its steps to keep up with the pen. Paint needs them all to hold. */
  #frameSteps({ settings, drawing }, draft) {
    const steps = Math.min(settings.steps, settings.live_steps);
    const affordable = Math.max(2, Math.ceil(steps / 2), Math.floor(DRAFT_MS / this.#stepMs));
    return draft && !has(drawing, "paint") ? Math.min(steps, affordable) : steps;
  }

  /** The history keeps the `plan` with its pictures. They, or an error, wait for `earlier` to end. */
  async #render(plan, { draft = false, spent, signal, onStatus: report, earlier }) {
    const { workspace, browser } = this;
    let slow = false; // the server sends a status only for a job that lasts, its time in line included
    const onStatus = (status) => {
      slow = true;
      report(status);
    };
    try {
      let details;
      const order = await browser.orderFor(plan, draft);
      for await (const { preview, pngs, control, ...event } of this.server.call("render", order, { signal, onStatus })) {
        details ??= { ...event.details, live: Boolean(plan.live) };
        const made = !draft && pngs && (await Promise.all(pngs.map(browser.toBlob)));
        await earlier;
        signal.throwIfAborted();
        if (preview) workspace.previewArrived({ ...details, url: preview });
        else if (draft) workspace.controlArrived(control);
        else workspace.picturesArrived(made, { ...details, ...plan, control }, spent);
        if (preview || draft) await browser.displayed();
      }
      if (!plan.edit) this.#stepMs = details.milliseconds / details.steps / order.settings.count;
      this.#quickMs = slow || details.milliseconds > QUICK_MS ? null : details.milliseconds;
    } catch (error) {
      await earlier;
      if (signal.aborted || error.name === "AbortError") return;
      workspace.fail(error, "picture");
      if (plan.live && error.about === "server") workspace.framePostponed();
    }
  }
}

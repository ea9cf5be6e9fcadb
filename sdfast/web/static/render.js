// Making pictures: live frames as the drawing changes, and Generate.

import { $ } from "./dom.js";
import { addField } from "./form.js";
import { complain, resolved, tell } from "./messages.js";
import { call } from "./server.js";

const DRAFT_MS = 200; // a picture that comes later than this does not seem to follow the pen

const randomSeed = () => Math.floor(Math.random() * 2 ** 31);

export class Renderer {
  #seed = randomSeed(); // stands in for -1, so that live frames differ by the drawing alone
  #seedIsSpent = false;
  #generated = null; // the state of the page that Generate last rendered
  #stepMs = 0; // of the last picture

  constructor({ sketch, form, models, jobs, viewer, progress }) {
    Object.assign(this, { sketch, form, models, jobs, viewer, progress });
    const help = "The most steps that a live frame takes. Generate takes all of them.";
    this.liveSteps = addField(
      { name: "live_steps", label: "Live steps", help, kind: "slider", place: "advanced", min: 1, max: 100, step: 1, value: 8 },
      () => this.refresh(),
    );
    // 8 of sd15's 20 steps show what is coming, and a preset of 4 has none to spare.
    models.addEventListener("open", ({ detail }) => this.liveSteps.set(Math.max(4, Math.round(0.4 * detail.steps))));
    for (const source of [sketch, form, $("kernels"), $("live")]) source.addEventListener("change", () => this.refresh());
    $("generate").onclick = () => this.generate();
    $("reroll").onclick = () => this.#reroll();
    $("prompt").onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      $("generate").click();
    };
  }

  /** What the server needs to render the page as it is now. */
  order() {
    const settings = this.form.values;
    if (settings.seed === -1) settings.seed = this.#seed;
    return { ...this.models.current, sketch: this.sketch.toDataURL(), settings, kernels: $("kernels").checked };
  }

  refresh() {
    if ($("live").checked) this.jobs.requestFrame({ hurry: !this.sketch.penIsDown });
  }

  async frame(signal, onStatus) {
    if (!$("live").checked || (this.sketch.blank && this.viewer.empty)) return;
    const order = this.order();
    if (this.#generated && this.#generated === JSON.stringify(order)) return; // never replace a picture by its draft
    this.#generated = null;
    const draft = this.sketch.penIsDown;
    const { count, steps } = order.settings;
    Object.assign(order.settings, { count: 1, steps: this.#frameSteps(steps, draft) });
    this.progress.startQuietly();
    const rendered = await this.#render({ ...order, draft }, true, signal, onStatus);
    this.#seedIsSpent = rendered && !draft && count === 1 && steps === order.settings.steps;
  }

  /** On a slow device, a draft gives up to half of its steps to keep up with the pen. */
  #frameSteps(all, draft) {
    const steps = Math.min(all, this.liveSteps.get());
    const affordable = Math.max(2, Math.ceil(steps / 2), Math.floor(DRAFT_MS / this.#stepMs));
    return draft ? Math.min(steps, affordable) : steps;
  }

  async generate() {
    const controller = new AbortController();
    $("generate").disabled = true;
    await this.jobs.run(async () => {
      // Generate finishes the live picture. If there is nothing to finish, it makes another.
      if (this.#seedIsSpent) this.#seed = randomSeed();
      this.progress.start("Generating", () => controller.abort());
      const order = this.order();
      if (await this.#render(order, false, controller.signal)) {
        this.#generated = JSON.stringify(order);
        this.#seedIsSpent = true;
      }
      if (controller.signal.aborted) tell("Cancelled");
    });
    $("generate").disabled = false;
  }

  #reroll() {
    this.#seed = randomSeed();
    this.form.set({ seed: -1 });
    if (!$("live").checked) $("generate").click();
  }

  async #render(order, live, signal, notify) {
    const onStatus = (status) => {
      this.progress.update(status);
      notify?.(status);
    };
    try {
      let details;
      for await (const event of call("render", order, { signal, onStatus })) {
        if (event.preview) await this.viewer.preview(event.preview, (details = event.details));
        else await this.viewer.keep(event.pngs, event.control, details, live);
      }
      this.#stepMs = details.milliseconds / details.steps / order.settings.count;
      resolved("picture");
      return true;
    } catch (error) {
      complain(error, "picture");
      return false;
    } finally {
      this.progress.stop();
    }
  }
}

// Making pictures: live frames as the drawing changes, and Generate.

import { $ } from "./dom.js";
import { addField } from "./form.js";
import { complain, resolved, tell } from "./messages.js";
import { call } from "./server.js";

const randomSeed = () => Math.floor(Math.random() * 2 ** 31);

export class Renderer {
  #seed = randomSeed(); // stands in for -1, so that live frames differ by the drawing alone
  #seedIsSpent = false;
  #generated = null; // the state of the page that Generate last rendered

  constructor({ sketch, form, models, jobs, viewer, progress }) {
    Object.assign(this, { sketch, form, models, jobs, viewer, progress });
    const help = "The most steps that a live frame takes. Generate takes all of them.";
    this.liveSteps = addField(
      { name: "live_steps", label: "Live steps", help, kind: "slider", place: "advanced", min: 1, max: 100, step: 1, value: 8 },
      () => this.refresh(),
    );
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
    Object.assign(order.settings, { count: 1, steps: Math.min(order.settings.steps, this.liveSteps.get()) });
    const draft = this.sketch.penIsDown;
    this.progress.startQuietly();
    await this.#render({ ...order, draft }, true, signal, onStatus);
    this.#seedIsSpent = false;
  }

  async generate() {
    const controller = new AbortController();
    $("generate").disabled = true;
    await this.jobs.run(async () => {
      // After a live frame, Generate finishes that very picture; after itself, it makes another.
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

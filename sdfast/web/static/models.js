// Choosing a model and a preset, which brings its own defaults.

import { $ } from "./dom.js";
import { showHint } from "./hint.js";
import { complain, resolved } from "./messages.js";
import { ask } from "./server.js";

export class Models extends EventTarget {
  current = {};
  #defaults;
  #liveIsChosen = false;
  #bannerIsClosed = false;

  constructor({ models, presets }, { sketch, form, jobs, progress }) {
    super();
    Object.assign(this, { offered: { models, presets }, sketch, form, jobs, progress });
    this.#defaults = form.values;
    $("model").append(...models.map((name) => new Option(name)));
    $("preset").append(new Option("none", ""), ...presets.map((name) => new Option(name)));
    $("model").onchange = () => this.open({ model: $("model").value });
    $("preset").onchange = () => this.open({ model: $("model").value, preset: $("preset").value });
    $("close-banner").onclick = () => ($("banner").hidden = this.#bannerIsClosed = true);
    $("live").addEventListener("change", () => (this.#liveIsChosen = true));
  }

  offers({ model, preset }) {
    return this.offered.models.includes(model) && (!preset || this.offered.presets.includes(preset));
  }

  /** Resolves to whether it opened. If it did not, the earlier model stays. */
  async open(choice = {}) {
    $("model").disabled = $("preset").disabled = true;
    const opened = await this.jobs.run(async () => {
      this.progress.start("Loading");
      try {
        const model = await ask("open", choice, { onStatus: (status) => this.progress.update(status) });
        await this.sketch.penLifted(); // a banner moves the canvas
        this.#adopt(model);
        resolved("model");
        return true;
      } catch (error) {
        complain(error, "model");
        return false;
      } finally {
        this.progress.stop();
      }
    });
    Object.assign($("model"), { value: this.current.model, disabled: false });
    Object.assign($("preset"), { value: this.current.preset ?? "", disabled: false });
    return opened;
  }

  #adopt({ model, preset, defaults, hint, banner, live }) {
    this.current = { model, preset };
    showHint(hint);
    $("banner-text").textContent = banner;
    $("banner").hidden = !banner || this.#bannerIsClosed;
    if (!this.#liveIsChosen) $("live").checked = live;
    // A setting on which both models agree keeps what the user made of it.
    const differs = ([name, value]) => String(value) !== String(this.#defaults[name]);
    this.form.set(Object.fromEntries(Object.entries(defaults).filter(differs)));
    this.#defaults = defaults;
    this.dispatchEvent(new CustomEvent("open", { detail: defaults }));
  }
}

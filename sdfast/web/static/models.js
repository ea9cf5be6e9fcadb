// Choosing a model and a preset, which brings its own defaults.

import { $ } from "./dom.js";
import { showHint } from "./hint.js";
import { complain, prefixed, resolved, tell } from "./messages.js";
import { ask, connection } from "./server.js";

const listPresets = (names) => $("preset").replaceChildren(new Option("none", ""), ...names.map((name) => new Option(name, name)));

/** Names the model once, whether or not the server did. */
const aboutModel = (model, { name, about, message }) =>
  prefixed(`Cannot open ${model}`, { name, about, message: message.replace(`${model} could not be loaded: `, "") });

export class Models extends EventTarget {
  current = {};
  #opening = null; // has the `choice` that is loading
  #kept = new Set(); // the settings that were set while it loads, or before there was any model
  #chosen = null; // by the visitor, in place of the model that the server opens on
  #defaults;
  #liveIsChosen = false;
  #closedBanner = null;
  #suggestions; // the prompts of the last example, by model
  #examples;

  constructor({ models, presets, first, examples }, { sketch, form, jobs, progress }) {
    super();
    Object.assign(this, { offered: { models, presets }, first, sketch, form, jobs, progress });
    this.#defaults = form.values;
    this.#examples = Object.values(examples).flatMap(Object.values);
    // A model with prompts of its own needs one from the start.
    this.#suggestions = { ...Object.values(examples)[0], default: "" };
    $("model").append(...models.map((name) => new Option(name, name)));
    listPresets(presets);
    $("model").onchange = () => this.open({ model: $("model").value });
    $("preset").onchange = () => this.open({ model: $("model").value, preset: $("preset").value });
    $("close-banner").onclick = () => {
      this.#closedBanner = $("banner-text").textContent;
      $("banner").hidden = true;
      this.dispatchEvent(new Event("change"));
    };
    $("live").addEventListener("input", () => (this.#liveIsChosen = true));
    form.addEventListener("change", ({ detail }) => {
      if (this.#opening || !this.current.model) for (const name of detail) this.#kept.add(name);
    });
    connection.addEventListener("back", () => this.current.model || this.#opening || this.open(this.#chosen));
  }

  get wanted() {
    return this.#opening?.choice ?? this.current;
  }

  get state() {
    return {
      first: this.first,
      chosen: this.#opening?.choice ?? this.#chosen,
      kept: [...this.#kept],
      defaults: this.#defaults,
      liveIsChosen: this.#liveIsChosen,
      closedBanner: this.#closedBanner,
      suggestions: this.#suggestions,
    };
  }

  /** Opens the model of an earlier visit, unless the server has since been started on another. */
  resume(state = this.state) {
    this.#kept = new Set(state.kept);
    this.#defaults = state.defaults;
    this.#liveIsChosen = state.liveIsChosen;
    this.#closedBanner = state.closedBanner;
    this.#suggestions = state.suggestions;
    return this.open(state.chosen && state.first === this.first && this.offers(state.chosen) ? state.chosen : null);
  }

  offers({ model, preset }) {
    return this.offered.models.includes(model) && (!preset || this.offered.presets.includes(preset));
  }

  /** The one of `prompts` for this model, as a setting; none if the user has a prompt of their own. */
  suggest(prompts) {
    const { prompt } = this.form.values;
    if (prompt.trim() && !this.#examples.includes(prompt)) return {};
    this.#suggestions = prompts;
    return { prompt: prompts[this.current.model] ?? prompts.default };
  }

  /** If it does not open, the earlier model stays. A `choice` of null is the server's own. */
  async open(choice, kept = []) {
    const opening = (this.#opening = { choice });
    for (const name of kept) this.#kept.add(name);
    this.dispatchEvent(new Event("change")); // a reload during a long download goes on with it
    const controller = new AbortController();
    $("model").disabled = $("preset").disabled = true;
    await this.jobs.run(async () => {
      this.progress.start("Loading", () => controller.abort());
      try {
        const onStatus = (status) => this.progress.update(status);
        const model = await ask("open", choice ?? {}, { signal: controller.signal, onStatus });
        await this.sketch.penLifted(); // a banner moves the canvas
        if (this.#opening === opening) this.#adopt(model, choice);
        resolved("model");
      } catch (error) {
        if (controller.signal.aborted) tell("Cancelled");
        complain(choice ? aboutModel(choice.model, error) : error, "model");
      }
      this.progress.stop();
    });
    if (this.#opening !== opening) return; // a later choice is on its way
    this.#opening = null;
    if (this.current.model) this.#kept.clear();
    Object.assign($("model"), { value: this.current.model, disabled: false });
    Object.assign($("preset"), { value: this.current.preset ?? "", disabled: false });
    this.dispatchEvent(new Event("change"));
  }

  #adopt({ model, preset, presets, defaults, hint, banner, live }, choice) {
    this.current = { model, preset };
    this.#chosen = choice && this.current;
    listPresets(presets);
    showHint(hint);
    $("banner-text").textContent = banner;
    $("banner").hidden = !banner || banner === this.#closedBanner;
    // 8 of sd15's 20 steps show what is coming, and a preset of 4 has none to spare.
    defaults = { ...defaults, live_steps: Math.max(4, Math.round(0.4 * defaults.steps)) };
    // A setting on which both models agree keeps what the user made of it.
    const differing = Object.entries(defaults).filter(([name, value]) => String(value) !== String(this.#defaults[name]));
    const suggestion = model === this.#defaults.model ? {} : this.suggest(this.#suggestions);
    const brought = [...differing, ...Object.entries(suggestion)].filter(([name]) => !this.#kept.has(name));
    this.#defaults = { ...defaults, model };
    this.form.set({ ...Object.fromEntries(brought), ...(!this.#liveIsChosen && { live }) });
  }
}

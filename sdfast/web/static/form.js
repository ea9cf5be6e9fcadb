// The settings' controls, built from the server's description of them.

import { $, make } from "./dom.js";

/** Its `change` event has the names of the settings in `detail`. */
export class Form extends EventTarget {
  #fields = new Map();
  #sent; // the names that make a picture; the others are the page's own

  constructor(controls) {
    super();
    for (const control of controls) this.add(control);
    this.include("kernels");
    this.#sent = [...this.#fields.keys()];
  }

  add(control) {
    this.#fields.set(control.name, addField(control, () => this.#changed([control.name])));
  }

  /** Takes in a switch that is already on the page. */
  include(name) {
    const input = $(name);
    input.addEventListener("change", () => this.#changed([name]));
    this.#fields.set(name, { input, get: () => input.checked, set: (value) => (input.checked = value) });
  }

  /** Takes in a setting with a control of its own: `input`, `get` and `set`. Returns what to call when it changes. */
  attach(name, field) {
    this.#fields.set(name, field);
    this.#sent.push(name);
    return () => this.#changed([name]);
  }

  get values() {
    return this.#read([...this.#fields.keys()]);
  }

  get settings() {
    return this.#read(this.#sent);
  }

  set(values) {
    for (const [name, value] of Object.entries(values)) this.#fields.get(name)?.set(value);
    this.#changed(Object.keys(values));
  }

  /** Marks the controls that an error is about, and puts their labels in place of the server's names for them. */
  explain(error) {
    if (!error.fields) return error;
    const labels = new Map();
    for (const name of error.fields.filter((name) => this.#fields.has(name))) {
      const { input } = this.#fields.get(name);
      input.ariaInvalid = true;
      input.closest("details")?.setAttribute("open", "");
      labels.set(name, input.labels[0]?.textContent ?? name);
    }
    // What stands in quotes is the user's own text.
    return new Error(error.message.replace(/\B'[^']*'\B|\w+/g, (word) => labels.get(word) ?? word));
  }

  #read(names) {
    return Object.fromEntries(names.map((name) => [name, this.#fields.get(name).get()]));
  }

  #changed(detail) {
    for (const { input } of this.#fields.values()) input.ariaInvalid = null;
    this.dispatchEvent(new CustomEvent("change", { detail }));
  }
}

/** Adds a labelled control to its place, and returns its `input`, `get` and `set`. An `own` slider is no setting of the server's. */
export function addField(control, onChange) {
  const id = control.name.replaceAll("_", "-");
  const input = Object.assign(INPUTS[control.kind](control), { id });
  const [off, on] = control.choices ?? [false, true]; // of a switch
  const row = make("div", { className: `field ${control.kind}`, title: control.help });
  row.append(make("label", { htmlFor: id }, control.label), input);
  $(`${control.place}-controls`).append(row);

  let slider;
  if (control.kind === "slider") {
    const { min, max, step } = control;
    slider = make("input", { type: "range", min, max, step, tabIndex: -1, ariaHidden: true });
    slider.oninput = () => {
      input.value = slider.value;
      onChange();
    };
    row.append(slider);
  }
  // A number that is half typed is not yet a setting.
  input.addEventListener(control.kind === "prose" ? "input" : "change", () => {
    if (control.kind !== "prose") input.value = input.value.trim() || (slider?.value ?? control.value);
    if (slider) slider.value = input.value;
    if (control.own) input.value = slider.value; // kept in range here, since the server's error would name another control
    onChange();
  });

  const field = {
    input,
    get() {
      if (control.kind === "switch") return input.checked ? on : off;
      return input.type !== "number" ? input.value : input.value ? input.valueAsNumber : control.value;
    },
    set(value) {
      if (control.choices && !control.choices.includes(value)) return; // it was stored by another version
      if (control.kind === "switch") input.checked = value === on;
      else input.value = value;
      if (slider) slider.value = value;
    },
  };
  field.set(control.value);
  return field;
}

const number = ({ min, max, step, value }) =>
  make("input", { type: "number", min, max, step, placeholder: value === null ? "default" : "" });

const INPUTS = {
  slider: number,
  number,
  text: () => make("input", { type: "text", spellcheck: false }),
  prose: ({ help }) => make("textarea", { rows: 1, placeholder: help.split(".")[0] }),
  switch: () => make("input", { type: "checkbox" }),
  choice: ({ choices }) => make("select", {}, ...choices.map((name) => new Option(name))),
};

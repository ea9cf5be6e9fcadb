// The settings' controls, built from the server's description of them.

import { $, make } from "./dom.js";

export class Form extends EventTarget {
  #fields = new Map();

  constructor(controls) {
    super();
    for (const control of controls) {
      const field = addField(control, () => this.dispatchEvent(new Event("change")));
      this.#fields.set(control.name, field);
    }
  }

  get values() {
    return Object.fromEntries([...this.#fields].map(([name, field]) => [name, field.get()]));
  }

  set(values) {
    for (const [name, value] of Object.entries(values)) this.#fields.get(name)?.set(value);
    this.dispatchEvent(new Event("change"));
  }
}

/** Adds a labelled control to its place on the page, and returns its `get` and `set`. */
export function addField(control, onChange) {
  const id = control.name.replaceAll("_", "-");
  const input = Object.assign(INPUTS[control.kind](control), { id });
  const property = control.kind === "switch" ? "checked" : "value";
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
    if (input.type === "number" && input.value === "") input.value = slider?.value ?? control.value;
    if (slider) slider.value = input.value;
    onChange();
  });

  const field = {
    get: () => (input.type === "number" && input.value ? input.valueAsNumber : input[property]),
    set(value) {
      input[property] = value;
      if (slider) slider.value = value;
    },
  };
  field.set(control.value);
  return field;
}

const number = ({ min, max, step }) => make("input", { type: "number", min, max, step });

const INPUTS = {
  slider: number,
  number,
  text: () => make("input", { type: "text" }),
  prose: ({ help }) => make("textarea", { rows: 1, placeholder: help.split(".")[0] }),
  switch: () => make("input", { type: "checkbox" }),
  choice: ({ choices }) => make("select", {}, ...choices.map((name) => new Option(name))),
};

// The settings' controls, built from the server's description of them, and the buttons that make a picture of them.

import { $, make } from "../dom.js";
import { has } from "../state/drawing.js";
import { OWN_SETTINGS } from "../state/recipes.js";

const SHARE = { kind: "slider", min: 0, max: 1, step: 0.01 };
const OWN_CONTROLS = {
  live_steps: { ...SHARE, min: 1, max: 100, step: 1, label: "Live steps", help: "The most steps that a live frame takes. Generate takes all of them." },
  vary_strength: { ...SHARE, min: 0.01, label: "Strength of Vary", help: "How far a variation may be from its picture: 1 is another seed." },
  enlarge_denoise: { ...SHARE, label: "Denoise of Enlarge", help: "More adds more detail. The colours stay." },
  mask_feather: { ...SHARE, max: 0.1, step: 0.005, place: "mask", label: "Feather", help: "Blurs the mask's edge, so that the part fades into the rest." },
  redo_denoise: { ...SHARE, place: "mask", label: "Denoise", help: "How far to leave the part as it is: 1 starts anew." },
};

export const inputOf = (name) => $(name.replaceAll("_", "-"));

export function connectForm(workspace, renderer) {
  const own = Object.entries(OWN_CONTROLS).map(([name, control]) => ({ name, value: OWN_SETTINGS[name], own: true, place: "advanced", ...control }));
  const follow = (name, show) => workspace.watch(({ settings }) => [settings[name]], show);
  for (const control of [...workspace.state.setup.controls, ...own].filter(({ place }) => place)) {
    follow(control.name, addField(control, (value) => workspace.set({ [control.name]: value })));
  }
  // These are in the page already.
  for (const [name, property] of Object.entries({ live: "checked", kernels: "checked", part_prompt: "value", file_settings: "checked" })) {
    const input = inputOf(name);
    input.oninput = () => workspace.set({ [name]: input[property] });
    follow(name, (value) => (input[property] = value));
  }
  workspace.watch(({ message }) => [message?.fields], markInvalid);

  $("generate").onclick = () => renderer.generate();
  workspace.watch(({ waiting }) => [waiting.includes("generate")], (busy) => ($("generate").disabled = busy));
  $("prompt").onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    $("generate").click();
  };
  $("reroll").onclick = () => {
    workspace.newSeed();
    const { settings, drawing, mask } = workspace.state;
    if (!settings.live || !has(drawing) || mask) $("generate").click();
  };
}

function markInvalid(names = []) {
  for (const input of $("studio").querySelectorAll("[aria-invalid]")) input.ariaInvalid = null;
  for (const input of names.map(inputOf).filter((input) => input?.matches("input, select, textarea"))) {
    input.ariaInvalid = true;
    input.closest("details")?.setAttribute("open", "");
  }
}

/** Adds a labelled control to its place, and returns what shows a value in it. An `own` one is no setting of the server's. */
export function addField(control, onChange) {
  const id = control.name.replaceAll("_", "-");
  const input = Object.assign(INPUTS[control.kind](control), { id });
  const [off, on] = control.choices ?? [false, true]; // of a switch
  const { min, max, step } = control;
  const slider = control.kind === "slider" && make("input", { type: "range", min, max, step, tabIndex: -1, ariaHidden: true });
  const row = make("div", { className: `field ${control.kind}`, title: control.help }, make("label", { htmlFor: id }, control.label), input, slider || "");
  $(`${control.place}-controls`).append(row);

  function read() {
    if (control.kind === "switch") return input.checked ? on : off;
    if (control.kind === "prose") return input.value;
    if (input.type !== "number") return input.value.trim() || control.value;
    if (!input.value) return slider ? slider.valueAsNumber : control.value;
    const number = step >= 1 ? Math.round(input.valueAsNumber) : input.valueAsNumber;
    return control.own ? Math.min(max, Math.max(min, number)) : number; // the server's error would name another control
  }

  function show(value) {
    if (control.kind === "switch") input.checked = value === on;
    else if (input.value !== value) input.value = value; // or the caret would jump
    if (slider) slider.value = value;
  }

  if (slider) slider.oninput = () => onChange(slider.valueAsNumber);
  // A number that is half typed is not yet a setting.
  input.addEventListener(control.kind === "prose" ? "input" : "change", () => {
    const value = read();
    show(value);
    onChange(value);
  });
  return show;
}

const number = ({ min, max, step, value }) => make("input", { type: "number", min, max, step, placeholder: value === null ? "default" : "" });

const INPUTS = {
  slider: number,
  number,
  text: () => make("input", { type: "text", spellcheck: false }),
  prose: ({ help }) => make("textarea", { rows: 1, placeholder: help.split(".")[0] }),
  switch: () => make("input", { type: "checkbox" }),
  choice: ({ choices }) => make("select", {}, ...choices.map((name) => new Option(name))),
};

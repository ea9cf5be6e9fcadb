// The LoRA picker. Its setting is a list of `name` and `strength`.

import { $, icon, make } from "./dom.js";

export function connectLoras(offered, limits, form) {
  const range = { min: -limits.lora_strength, max: limits.lora_strength, step: 0.05 };
  let picked = [];

  function row(lora) {
    const ariaLabel = `Strength of ${lora.name}`;
    const number = make("input", { type: "number", ...range, value: lora.strength, ariaLabel });
    const slider = make("input", { type: "range", ...range, value: lora.strength, tabIndex: -1, ariaHidden: true });
    slider.oninput = () => (number.value = slider.value);
    // Only once the slider is let go, since each new strength packs the model again.
    slider.onchange = number.onchange = () => {
      slider.value = number.value ||= slider.value;
      picked = picked.map((other) => (other.name === lora.name ? { ...other, strength: number.valueAsNumber } : other));
      changed();
    };
    const onclick = () => form.set({ loras: picked.filter(({ name }) => name !== lora.name) });
    const remove = make("button", { className: "tool", ariaLabel: `Remove ${lora.name}`, onclick }, icon("close"));
    return make("div", { className: "field slider lora" }, make("span", { title: lora.name }, lora.name), number, remove, slider);
  }

  function set(loras) {
    picked = loras;
    $("picked-loras").replaceChildren(...picked.map(row));
    const others = offered.filter((name) => !picked.some((lora) => lora.name === name));
    $("loras").replaceChildren(new Option("Add…", ""), ...others.map((name) => new Option(name, name)));
    $("loras").disabled = !others.length || picked.length >= limits.loras;
    // One that the server no longer has stays in view, so that it can be removed.
    $("lora-picker").hidden = !offered.length && !picked.length;
  }

  const changed = form.attach("loras", { input: $("loras"), get: () => picked, set });
  $("loras").onchange = () => form.set({ loras: [...picked, { name: $("loras").value, strength: 1 }] });
  set([]);
}

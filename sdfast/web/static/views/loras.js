// The LoRA picker. Its setting is a list of `name` and `strength`.

import { $, icon, make } from "../dom.js";

export function connectLoras(workspace) {
  const { limits } = workspace.state.setup;
  const range = { min: -limits.lora_strength, max: limits.lora_strength, step: 0.05 };
  const change = (edit) => workspace.set({ loras: edit(workspace.state.settings.loras) });
  let rows = new Map(); // by name, and kept so that a field keeps the focus

  function row(name) {
    const number = make("input", { type: "number", ...range, ariaLabel: `Strength of ${name}` });
    const slider = make("input", { type: "range", ...range, tabIndex: -1, ariaHidden: true });
    slider.oninput = () => (number.value = slider.value);
    // Only once the slider is let go, since each new strength packs the model again.
    slider.onchange = number.onchange = () => {
      number.value ||= slider.value;
      change((loras) => loras.map((lora) => (lora.name === name ? { name, strength: number.valueAsNumber } : lora)));
    };
    const onclick = () => change((loras) => loras.filter((lora) => lora.name !== name));
    const remove = make("button", { className: "tool", ariaLabel: `Remove ${name}`, onclick }, icon("close"));
    return make("div", { className: "field slider lora" }, make("span", { title: name }, name), number, remove, slider);
  }

  $("loras").onchange = () => change((loras) => [...loras, { name: $("loras").value, strength: 1 }]);
  workspace.watch(
    ({ settings, setup }) => [settings.loras, setup.loras],
    (picked, offered) => {
      const names = picked.map(({ name }) => name);
      if (String(names) !== String([...rows.keys()])) {
        rows = new Map(names.map((name) => [name, row(name)]));
        $("picked-loras").replaceChildren(...rows.values());
      }
      for (const { name, strength } of picked) for (const input of rows.get(name).querySelectorAll("input")) input.value = strength;
      const others = offered.filter((name) => !names.includes(name));
      $("loras").replaceChildren(new Option("Add…", ""), ...others.map((name) => new Option(name, name)));
      $("loras").disabled = !others.length || picked.length >= limits.loras;
      // One that the server no longer has stays in view, so that it can be removed.
      $("lora-picker").hidden = !offered.length && !picked.length;
    },
  );
}

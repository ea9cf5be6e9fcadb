// The menus of the model, its preset, its ControlNet and its VAE, and the banner of the built-in model.

import { $, make, showDialog } from "../dom.js";
import { wantedChoice } from "../state/models.js";

const WITHOUT = { presets: "none", loras: "none", controlnets: "the model's own", vaes: "the model's own" };

const optionsOf = (list, names = []) => [...(WITHOUT[list] ? [new Option(WITHOUT[list], "")] : []), ...names.map((name) => new Option(name, name))];

/** While there is no model, the one that will be opened. */
const named = (state) => (wantedChoice(state).model ? wantedChoice(state) : (state.model.chosen ?? { model: state.setup.models[0] }));

export function connectModels(workspace) {
  const menus = { model: "models", preset: "presets", controlnet: "controlnets", vae: "vaes" };
  for (const [part, list] of Object.entries(menus)) {
    const menu = $(part);
    // The parts of one model may not fit another.
    menu.onchange = () => workspace.chooseModel({ ...(part !== "model" && named(workspace.state)), [part]: menu.value });
    workspace.watch(
      (state) => [(part === "preset" && state.model.about.presets) || state.setup[list], named(state)[part], Boolean(state.model.opening)],
      (names, wanted, opening) => {
        menu.replaceChildren(...optionsOf(list, names));
        Object.assign(menu, { value: wanted ?? "", disabled: opening });
        menu.parentElement.hidden = !names?.length && part !== "preset";
      },
    );
  }
  $("close-banner").onclick = () => workspace.closeBanner();
  workspace.watch(
    ({ model }) => [model.about.banner, model.closedBanner],
    (banner, closed) => {
      $("banner-text").textContent = banner;
      $("banner").hidden = !banner || banner === closed;
    },
  );
}

/** Asks which of the server's files should stand in for each that a picture was made with. Null if none. */
export async function pickInstead({ setup, model }, missing) {
  const menus = missing.map(({ name, list }) => make("select", { name: `${list}/${name}` }, ...optionsOf(list, setup[list])));
  missing.forEach(({ list }, i) => list === "models" && (menus[i].value = model.current.model ?? setup.models[0]));
  $("missing-files").replaceChildren(...missing.map(({ name }, i) => make("label", { className: "field" }, `In place of ${name}`, menus[i])));
  return (await showDialog($("missing"))) ? Object.fromEntries(menus.map(({ name, value }) => [name, value])) : null;
}

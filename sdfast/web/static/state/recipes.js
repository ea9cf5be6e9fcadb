// A recipe is all that a picture is made from, as plain data: the `steps` and `size` of the drawing, the `settings`,
// and the `choice` of `model` and `preset`, and of a `controlnet` and a `vae` if they are not the model's own.
//
// A picture has its `png`, its `control` map, its `recipe` and the server's details. edits.js has its `edit`.

import { sizeOf, stepsOf } from "./drawing.js";

/** The page's own settings, which are in no recipe. */
export const OWN_SETTINGS = {
  live: false,
  live_steps: 8,
  held_seed: "0", // stands in for a seed of -1, so that live frames differ by the drawing alone
  part_prompt: "",
  redo_denoise: 1,
  mask_feather: 0,
  enlarge_denoise: 0.3,
  vary_strength: 0.3,
  extend_sides: ["left", "right"],
  extend_share: 0.25,
  file_format: "png",
  file_settings: true,
};

export const KEEPING = 0.5; // the most denoise at which a kept picture is still itself

/** The lists of the setup in which the files of a choice are offered. */
export const PARTS = { model: "models", controlnet: "controlnets", vae: "vaes" };

export const randomSeed = () => String(Math.floor(Math.random() * 2 ** 31));

export const same = (a, b) => a === b || JSON.stringify(a) === JSON.stringify(b);

export const filtered = (object, keeps) => Object.fromEntries(Object.entries(object).filter(([name, value]) => keeps(name, value)));

export const withSettings = (recipe, settings) => ({ ...recipe, settings: { ...recipe.settings, ...settings } });

export const choiceOf = ({ model, preset, controlnet, vae }) => ({ model, preset: preset || null, ...(controlnet && { controlnet }), ...(vae && { vae }) });

const later = (seed, by) => String(BigInt(seed.replace(/_|\.0*$/g, "")) + BigInt(by)); // the server takes 1_000.0 too

/** The settings that make one image of a batch. Variations share a seed, and other images each take the next. */
export function alone(settings, index) {
  const name = settings.variation_strength > 0 ? "variation_seed" : "seed";
  return { ...settings, [name]: later(settings[name], index), count: 1 };
}

/** That of the next picture. */
export function recipeOf({ drawing, settings, model }) {
  const own = {
    seed: settings.seed === "-1" ? settings.held_seed : settings.seed,
    variation_seed: settings.variation_strength > 0 && settings.variation_seed === "-1" ? later(settings.held_seed, 1) : settings.variation_seed,
    reference: model.about.reference === false ? null : settings.reference, // it is kept for a model that takes one
  };
  return {
    steps: drawing.stroke ? [...stepsOf(drawing), drawing.stroke] : stepsOf(drawing),
    size: sizeOf(drawing),
    settings: { ...filtered(settings, (name) => !(name in OWN_SETTINGS)), ...own },
    choice: model.current,
  };
}

/** What tells a recipe from another, apart from the settings that are named. */
export function essence({ steps, size, settings, choice }, ...apartFrom) {
  const names = Object.keys(settings).filter((name) => !apartFrom.includes(name)).sort();
  return JSON.stringify([steps.filter((step) => step.layer || step.moves).map((step) => step.id), size, names.map((name) => [name, settings[name]]), choiceOf(choice)]);
}

export const alike = (a, b, ...apartFrom) => essence(a, ...apartFrom) === essence(b, ...apartFrom);

/** A file that has moved to another folder is known by its name, unless several have that. */
export function findByName(name, offered = []) {
  const stem = (path) => path.split("/").at(-1).toLowerCase();
  const matches = offered.includes(name) ? [name] : offered.filter((other) => stem(other) === stem(name));
  return matches.length === 1 ? matches[0] : null;
}

/**
 * A choice and LoRAs under the names that this server has for them. Those that are `missing` each have a `name` and
 * the `list` of the setup that lacks it. `instead` has the user's pick for such a name, or "" to go without.
 */
export function located(setup, choice, loras = [], instead = {}) {
  const missing = [];
  const locate = (name, list) => {
    const found = name && (instead[`${list}/${name}`] ?? findByName(name, setup[list]));
    if (name && found === null) missing.push({ name, list });
    return found ?? name;
  };
  const parts = Object.entries({ ...PARTS, preset: "presets" }).map(([part, list]) => [part, locate(choice[part], list)]);
  return {
    choice: choiceOf(Object.fromEntries(parts)),
    loras: loras.map((lora) => ({ ...lora, name: locate(lora.name, "loras") })).filter(({ name }) => name),
    missing,
  };
}

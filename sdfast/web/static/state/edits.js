// Pictures that are made from pictures. Each function gives a plan: the `recipe` of the result, and its `edit`.
//
// An edit has the `source` picture, the `settings` that differ from the recipe's, and the strokes of a `mask` with
// its `feather`, or the `margins` that were added and their `share`. Extend's recipe has one more step, which moves
// the drawing into a new size; the edit has the earlier one as `canvas`.

import { extentOf, newId, UNIT } from "./drawing.js";
import { randomSeed, withSettings } from "./recipes.js";

export const SIDES = ["left", "top", "right", "bottom"];

export const kindOf = (edit) => (edit.mask ? "redo" : edit.margins ? "extend" : "enlarge");

export function sourceOf({ recipe, edit }) {
  const before = edit.canvas ? { ...recipe, steps: recipe.steps.slice(0, -1), size: edit.canvas } : recipe;
  return { ...edit.source, recipe: before, live: false };
}

/** In pixels by side, and smaller than was asked for if the picture would outgrow the limit. */
export function marginsOf({ shown, settings, setup }) {
  const margin = (side, i) => {
    const [length, sharing] = [shown.size[i % 2], 1 + settings.extend_sides.includes(SIDES[(i + 2) % 4])];
    const wanted = Math.min(Math.max(8, length * settings.extend_share), (setup.limits.side - length) / sharing);
    return settings.extend_sides.includes(side) ? 8 * Math.max(0, Math.floor(wanted / 8)) : 0;
  };
  return Object.fromEntries(SIDES.map((side, i) => [side, margin(side, i)]));
}

function editing(state, picture, changes, more) {
  const { recipe, edit, starred, ...source } = picture;
  const fresh = { seed: randomSeed(), kernels: state.settings.kernels, variation_strength: 0, legacy_pictures: false };
  const { seed, kernels, variation_seed, variation_strength, legacy_pictures } = state.again?.id === source.id ? { ...fresh, ...state.again.settings } : fresh;
  const settings = { ...changes, seed, kernels, ...(variation_strength && { variation_seed }), variation_strength, legacy_pictures };
  return { recipe, edit: { source, settings: { keep_colours: false, ...settings, steps: source.allSteps ?? recipe.settings.steps }, ...more } };
}

/** Whether this is to repeat an edit of the first release. */
const isOld = ({ again, shown }) => again?.id === shown.id && again.settings.legacy_pictures;

const ownPrompt = ({ settings }) => (settings.part_prompt.trim() ? { prompt: settings.part_prompt.trim() } : {});

export const PLANS = {
  enlarge(state) {
    const { shown, settings, setup } = state;
    const scale = Math.min(2, setup.limits.side / Math.max(...shown.size));
    const size = shown.size.map((side) => 8 * Math.round((side * scale) / 8)).join("x");
    return editing(state, shown, { size, denoise: settings.enlarge_denoise, keep_colours: !isOld(state) });
  },

  /** With the mask that made the shown picture, this is another try from the same source. */
  redo(state) {
    const { shown, settings, mask } = state;
    const source = mask.used && shown.edit?.mask?.at(-1).id === mask.done.at(-1).id ? sourceOf(shown) : shown;
    const changes = { size: String(Math.min(...source.size)), denoise: settings.redo_denoise, ...ownPrompt(state) };
    return editing(state, source, changes, { mask: mask.done, feather: settings.mask_feather });
  },

  extend(state) {
    const { shown, setup } = state;
    const margins = marginsOf(state);
    const { left, top, right, bottom } = margins;
    const grown = [shown.size[0] + left + right, shown.size[1] + top + bottom];
    const changes = { extend: margins, size: String(Math.min(...shown.size)), denoise: state.defaults.denoise };
    const { recipe, edit } = editing(state, shown, changes, { margins, share: state.settings.extend_share, canvas: shown.recipe.size });
    // The lines stay where they are on the picture, for whatever is made from the result.
    const perPixel = UNIT / Math.min(...grown);
    const scale = perPixel * Math.min(...extentOf(recipe.size).map((side, axis) => shown.size[axis] / side));
    const moves = [scale, 0, 0, scale, (perPixel * (left - right)) / 2, (perPixel * (top - bottom)) / 2];
    const size = grown.map((side) => Math.round(side * Math.min(perPixel, setup.limits.side / Math.max(...grown))));
    return { recipe: { ...recipe, steps: [...recipe.steps, { id: newId(), moves, size }], size }, edit };
  },

  /** The job that made the shown picture, with some of its noise exchanged. */
  vary({ shown, settings }) {
    const { recipe, edit, seed, allSteps = recipe.settings.steps } = shown;
    const changes = { seed, variation_seed: randomSeed(), variation_strength: settings.vary_strength, count: settings.count };
    if (edit) return { recipe, edit: { ...edit, settings: { ...edit.settings, ...changes } } };
    return { recipe: withSettings(recipe, { ...changes, steps: allSteps }) };
  },
};

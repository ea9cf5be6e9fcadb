// The state as the records of database.js, and back. Every release must read what an earlier one wrote here, so a
// field may be added, and none may change.

import { marks, NO_STEPS } from "./drawing.js";
import { filtered } from "./recipes.js";

/** A tab's record, and the steps that it `uses`. Findings are large and seldom change, so they are stored as a step is. */
export function workspaceRecord(state) {
  const { drawing, settings, model, tools, mask, findings } = state;
  const { kept, defaults, liveIsChosen, closedBanner, suggestions } = model;
  const record = {
    done: drawing.done.length,
    values: settings,
    models: { first: state.setup.models[0], chosen: model.opening?.choice ?? model.chosen, kept, defaults, liveIsChosen, closedBanner, suggestions },
    renderer: { seed: settings.held_seed, seedIsSpent: state.seedIsSpent, switched: state.switched, frameDue: state.frameDue || state.job?.kind === "frame" },
    brush: tools.brush,
    colour: tools.colour,
    retouch: { mask: mask?.done, used: mask?.used, extending: state.extending, again: state.again },
    shown: state.shown?.id,
    awaited: state.awaited === "any" ? "any" : null,
    findings: findings?.id,
  };
  return [record, [...drawing.done, ...drawing.undone, ...(findings ? [findings] : [])]];
}

export function pictureRecord({ recipe: { steps, ...recipe }, ...picture }) {
  return [{ ...picture, recipe }, steps];
}

// The first release read paint and masks in another way, and `#`, `|` and `:0.5]` in a prompt were plain text. Its
// records have no `legacy_pictures`.
const NEW_SYNTAX = /(<[^<>]*>)|\||(?<!\w)#(?!\d)|:(?=\s*[\d.]+\s*\])/g;

function upgraded(settings, legacy_pictures) {
  if ("legacy_pictures" in settings) return settings;
  const prompts = Object.entries(filtered(settings, (name) => name.endsWith("prompt")));
  const escaped = prompts.map(([name, text]) => [name, text.replace(NEW_SYNTAX, (sign, tag) => tag ?? `\\${sign}`)]);
  return { ...settings, ...Object.fromEntries(escaped), legacy_pictures };
}

function pictureOf({ uses, url, time, recipe, edit, ...picture }, stepsById) {
  const steps = uses.map((id) => stepsById.get(id));
  return {
    ...picture,
    recipe: { ...recipe, steps, settings: upgraded(recipe.settings, marks(steps, "paint")) },
    ...(edit && { edit: { ...edit, settings: upgraded(edit.settings, true) } }),
  };
}

/** Those that this version has a setting for, and whose value it offers. */
function usable({ settings, setup }, values) {
  const choices = (name) => setup.controls.find((control) => control.name === name)?.choices;
  return filtered(values, (name, value) => name in settings && (choices(name)?.includes(value) ?? true));
}

/** `state` is an initial one. There may be pictures and no `record`. */
export function resumed(state, record, pictureRecords, stepsById) {
  const pictures = pictureRecords.map((picture) => pictureOf(picture, stepsById));
  if (!record) return { ...state, pictures };
  const { models: { first, chosen, ...model }, renderer, retouch = {} } = record;
  const steps = record.uses.filter((id) => id !== record.findings).map((id) => stepsById.get(id));
  const shown = pictures.find(({ id }) => id === record.shown) ?? null;
  const apart = { held_seed: renderer.seed, part_prompt: retouch.prompt, redo_denoise: retouch.redo, enlarge_denoise: retouch.enlarge };
  return {
    ...state,
    drawing: { ...NO_STEPS, done: steps.slice(0, record.done), undone: steps.slice(record.done) },
    settings: { ...state.settings, ...usable(state, upgraded({ ...filtered(apart, (_, value) => value !== undefined), ...record.values }, false)) },
    tools: { ...state.tools, brush: Number(record.brush), colour: record.colour ?? state.tools.colour },
    // A server that was started on another model opens on that. Settings that are new have been at their defaults.
    model: { ...state.model, ...model, defaults: { ...state.defaults, ...model.defaults }, chosen: !first || first === state.setup.models[0] ? chosen : null },
    seedIsSpent: renderer.seedIsSpent,
    switched: Boolean(renderer.switched),
    frameDue: Boolean(renderer.frameDue),
    pictures,
    shown,
    awaited: record.awaited ?? null,
    mask: shown && retouch.mask ? { ...NO_STEPS, done: retouch.mask, used: Boolean(retouch.used) } : null,
    extending: Boolean(shown && retouch.extending),
    again: retouch.again ?? null,
    findings: stepsById.get(record.findings) ?? null,
  };
}

// What a model brings with it, for the transitions that open one.

import { choiceOf, filtered } from "./recipes.js";

/** The choice that is loading, or else the one that is open. */
export const wantedChoice = ({ model }) => model.opening?.choice ?? model.current;

/** The one of `prompts` for this model, as a setting; none if the user has a prompt of their own. */
export function suggestion({ setup, settings: { prompt }, model }, prompts) {
  const isOwn = prompt.trim() && !Object.values(setup.examples).flatMap(Object.values).includes(prompt);
  return isOwn ? {} : { prompt: prompts[model.current.model] ?? prompts.default };
}

/** Settings that are set before a model has opened are safe from its defaults. */
export function sparing(model, names) {
  return model.opening || !model.current.model ? { ...model, kept: [...new Set([...model.kept, ...names])] } : model;
}

/** `opened` is the server's reply. A setting on which both models agree keeps what the user made of it. */
export function adopted(state, opened) {
  const before = state.model;
  // 8 of sd15's 20 steps show what is coming, and a preset of 4 has none to spare.
  const defaults = { ...opened.defaults, live_steps: Math.max(4, Math.round(0.4 * opened.defaults.steps)) };
  const current = choiceOf(opened);
  const chosen = before.opening.choice && current;
  const model = { ...before, current, chosen, about: opened, opening: null, kept: [], defaults: { ...defaults, model: current.model } };
  const brought = {
    ...filtered(defaults, (name, value) => String(value) !== String(before.defaults[name])),
    ...(current.model !== before.defaults.model && suggestion({ ...state, model }, model.suggestions)),
  };
  const live = before.liveIsChosen ? state.settings.live : opened.live;
  return { ...state, model, settings: { ...state.settings, ...filtered(brought, (name) => !before.kept.includes(name)), live } };
}

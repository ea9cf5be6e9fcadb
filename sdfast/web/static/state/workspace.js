// The page's one state. Views draw it and call its transitions; nothing else decides what is on show.
// This folder uses nothing of the browser, so that its tests run without one.

import { NO_STEPS } from "./drawing.js";
import { OWN_SETTINGS, randomSeed } from "./recipes.js";
import * as transitions from "./transitions.js";

/** `setup` is the server's description of its settings, files and limits. */
export function initialState(setup) {
  const defaults = { ...Object.fromEntries(setup.controls.map(({ name, value }) => [name, value])), kernels: true, loras: [], reference: null };
  return {
    setup,
    defaults, // of the settings that make a picture

    // What the next picture is made from
    drawing: NO_STEPS,
    settings: { ...defaults, ...OWN_SETTINGS, held_seed: randomSeed() },
    tools: { tool: "pen", painter: "paint", layer: "lines", brush: 6, colour: "#dc2828" },
    model: {
      current: {}, // a choice, as in recipes.js
      about: {}, // what the server says of it
      opening: null, // has the `choice` that is loading
      chosen: null, // by the user, in place of the model that the server opens on
      kept: [], // the settings that were set while it loads, or before there was any model
      defaults, // those that the last model brought
      liveIsChosen: false,
      closedBanner: null,
      suggestions: { ...Object.values(setup.examples)[0], default: "" }, // the last example's prompts, by model
    },
    seedIsSpent: false, // the held seed has made its picture, so Generate draws another
    switched: false, // to the other pipeline, whose first picture is for comparing and so keeps the seed

    // The pictures
    pictures: [], // the newest first
    shown: null, // one of them, or a preview, which has no `png` and no `recipe`
    awaited: null, // what may take its place: "any" result, only an "asked" one, or nothing
    passing: null, // the id of the live picture that the next one replaces
    mask: null, // a drawing over the shown picture. Once it is `used`, the next stroke begins another
    extending: false,
    again: null, // a restored edit, whose seed and pipeline the next one takes
    findings: null, // of Compare

    // The work
    frameDue: false, // the user has changed something since the last live frame began
    job: null, // its `kind`, when it `began`, and the server's `status`
    waiting: [], // the kinds of the jobs that were asked for and have not ended
    reading: null, // the name of an upload
    offline: false,
    message: null, // `text`, whether it is an `error`, what it is `about`, and an `offer` of a transition
  };
}

/** Has a method for each transition, which takes that transition's arguments after the state. */
export class Workspace {
  #watchers = new Set();

  constructor(state) {
    this.state = state;
    for (const [name, transition] of Object.entries(transitions)) {
      this[name] = (...parameters) => {
        this.state = transition(this.state, ...parameters);
        for (const watcher of this.#watchers) watcher();
      };
    }
  }

  /** Calls `react` with the values that `select` lists: now, and whenever one changes. Returns what ends that. */
  watch(select, react) {
    let last;
    const watcher = () => {
      const values = select(this.state);
      if (last?.every((value, i) => Object.is(value, values[i]))) return;
      last = values;
      react(...values);
    };
    this.#watchers.add(watcher);
    watcher();
    return () => this.#watchers.delete(watcher);
  }

  async until(holds) {
    let stop;
    await new Promise((resolve) => (stop = this.watch((state) => [holds(state)], (held) => held && resolve())));
    stop();
  }
}

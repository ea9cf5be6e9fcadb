// The page without its views: a workspace, its renderer, and a server that answers when a test lets it.

import { keeping } from "../../../sdfast/web/static/state/drawing.js";
import { Renderer } from "../../../sdfast/web/static/state/renderer.js";
import { pictureRecord, resumed, workspaceRecord } from "../../../sdfast/web/static/state/stored.js";
import { initialState, Workspace } from "../../../sdfast/web/static/state/workspace.js";

const DEFAULTS = {
  ...{ prompt: "", added_prompt: "", negative_prompt: "", seed: "-1", size: "512", steps: 20, count: 1, denoise: 0.6, ink: "auto" },
  ...{ variation_seed: "-1", variation_strength: 0, keep_colours: false, legacy_pictures: false },
};
export const SETUP = {
  controls: Object.entries(DEFAULTS).map(([name, value]) => ({ name, value })),
  models: ["mini", "mine/dream"],
  presets: ["rough"],
  loras: ["styles/ink"],
  controlnets: [],
  vaes: [],
  examples: { cat: { default: "a cat", mini: "a shape" } },
  limits: { side: 2048 },
};

export const settle = () => new Promise((resolve) => setTimeout(resolve, 2)); // and ids tell one millisecond from the next

export class Studio {
  orders = []; // all that were sent
  held = null; // while the server is held, what lets each waiting picture go
  reply = { milliseconds: 100 };
  fault = null;
  instead = null; // what the user picks for missing files

  static async open({ setup = SETUP, state = initialState(setup), fault } = {}) {
    const studio = Object.assign(new Studio(setup, state), { fault });
    studio.workspace.reopenModel();
    await settle();
    return studio;
  }

  constructor(setup, state) {
    this.setup = setup;
    this.workspace = new Workspace(state);
    const server = {
      fetchSetup: async () => this.setup,
      ask: async (route, choice) => (route !== "open" ? { report: "{}" } : this.fault ? Promise.reject(this.fault) : opened(choice)),
      call: (route, order, options) => this.#render(order, options),
    };
    this.renderer = new Renderer(this.workspace, server, {
      orderFor: async ({ recipe, edit }, draft) => ({ ...recipe, settings: { ...recipe.settings, ...edit?.settings }, edit, draft }),
      toBlob: (png) => png,
      displayed: () => {},
      pickInstead: (missing) => ((this.missing = missing), this.instead),
    });
  }

  get state() {
    return this.workspace.state;
  }

  get sent() {
    return this.orders.at(-1).settings;
  }

  get ids() {
    return this.state.pictures.map(({ id }) => id);
  }

  /** Calls a transition or starts a job, and lets all that follows from it happen. */
  async do(name, ...parameters) {
    (this.workspace[name] ? this.workspace : this.renderer)[name](...parameters);
    await settle();
    return this.state.shown;
  }

  draw() {
    this.workspace.beginStroke({ layer: "lines" }, [0, 0, 6]);
    return this.do("endStroke");
  }

  brushMask() {
    this.workspace.beginMaskStroke({ layer: "mask" }, [0, 0, 64]);
    return this.do("endMaskStroke");
  }

  keep() {
    const { size, recipe } = this.state.shown;
    return this.do("keep", keeping("data:", size, recipe.size));
  }

  async release(index) {
    const waiting = index === undefined ? this.held : [this.held[index]];
    if (index === undefined) this.held = null;
    for (const go of waiting) go();
    await settle();
  }

  /** The same browser after a reload. */
  reloaded(setup = this.setup) {
    const steps = new Map();
    const stored = ([record, used]) => {
      for (const step of used) steps.set(step.id, structuredClone(step));
      return structuredClone({ ...record, uses: used.map(({ id }) => id) });
    };
    const [record, pictures] = [stored(workspaceRecord(this.state)), this.state.pictures.map(pictureRecord).map(stored)];
    return Studio.open({ setup, state: resumed(initialState(setup), record, pictures, steps) });
  }

  async *#render(order, { signal, onStatus }) {
    const number = this.orders.push(order);
    if (this.reply.status) onStatus(this.reply.status);
    if (this.held) await new Promise((go) => (this.held.push(go), signal.addEventListener("abort", go)));
    signal.throwIfAborted();
    if (this.fault) throw this.fault;
    const { size, steps, seed, count, extend: { left = 0, top = 0, right = 0, bottom = 0 } = {} } = order.settings;
    const [width, height = width] = size.split("x").map(Number);
    yield { preview: `preview ${number}`, details: { ...this.reply, seed, steps, size: [width + left + right, height + top + bottom], notices: [] } };
    if (!order.draft) yield { pngs: Array.from({ length: count }, () => ({ size: number })), control: "map" };
  }
}

function opened({ model = "mini", ...choice }) {
  return { ...choice, model, live: true, reference: model !== "mini", defaults: { ...DEFAULTS, ...(model === "mini" && { size: "256", steps: 8 }) } };
}

export const LOST = Object.assign(new Error("the server cannot be reached"), { about: "server" });

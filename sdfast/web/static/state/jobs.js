// Decides what the server does next for this page. One job at a time, so that a stale result cannot replace a
// newer one. Only a live frame may make way for a second, which then has to show its picture after the first.

import { has } from "./drawing.js";

const framesAreOn = ({ settings, drawing }) => settings.live && has(drawing);
const frameIsDue = (state) => state.frameDue && framesAreOn(state) && !state.offline && Boolean(state.model.current.model) && !state.model.opening;

export class Jobs {
  #asked = []; // by the user: these go before any live frame
  #running = null; // the controller of the one that has begun
  #frames = []; // the live frames in flight, oldest first
  #busy = false;

  /**
   * `renderFrame` takes the state as it is when it is called. It may call `makeWay` to let the next frame start,
   * which gets the promise of its end as `earlier`.
   */
  constructor(workspace, renderFrame) {
    Object.assign(this, { workspace, renderFrame });
    workspace.watch((state) => [framesAreOn(state)], (on) => on || this.#stopFrames());
    workspace.watch(
      (state) => [frameIsDue(state), state.drawing, state.settings],
      (due, drawing) => {
        if (!due) return;
        // A slow frame of an outdated drawing is worth finishing only if it is mostly done.
        if (!drawing.stroke && this.#frames[0]?.share < 0.5) this.#stopFrames();
        this.#work();
      },
    );
    // A frame of the last drawing has no place beside a picture that was restored, kept or dropped.
    workspace.watch(({ drawing }) => [drawing.done.findLast((step) => step.wipes)], () => this.#stopFrames());
  }

  /** Runs a job that the user asked for, once the pen is up. `work` takes a `signal` and an `onStatus`. */
  run(kind, work) {
    this.workspace.ask(kind);
    if (this.#stopFrames()) this.workspace.framePostponed();
    return new Promise((resolve, reject) => {
      this.#asked.push(async () => {
        await this.workspace.until(({ drawing }) => !drawing.stroke);
        await this.#follow(kind, (this.#running = new AbortController()), work).then(resolve, reject);
        this.#running = null;
      });
      this.#work();
    });
  }

  cancel() {
    this.workspace.cancel();
    this.#running?.abort();
    this.#stopFrames();
  }

  /** Returns whether any was still going. */
  #stopFrames() {
    const going = this.#frames.filter(({ controller }) => !controller.signal.aborted);
    for (const { controller } of going) controller.abort();
    return going.length > 0;
  }

  async #work() {
    if (this.#busy) return;
    this.#busy = true;
    await null; // changes that are made together make one frame
    while (this.#asked.length || frameIsDue(this.workspace.state)) {
      await (this.#asked.length ? this.#nextAsked() : this.#nextFrame());
    }
    this.#busy = false;
  }

  async #nextAsked() {
    if (this.#frames.length) await this.#frames[0].ended;
    await this.#asked.shift()();
  }

  /** Resolves when there is room for another: at most this one is still in flight. */
  async #nextFrame() {
    const [frame, earlier] = [{ controller: new AbortController() }, this.#frames[0]?.ended];
    this.#frames.push(frame);
    await new Promise((makeWay) => {
      const work = ({ signal, onStatus: report }) => {
        const onStatus = (status) => {
          frame.share = status.total ? status.done / status.total : undefined;
          report(status);
        };
        return this.renderFrame({ signal, onStatus, earlier, makeWay });
      };
      frame.ended = this.#follow("frame", frame.controller, work).finally(() => {
        this.#frames = this.#frames.filter((other) => other !== frame);
        makeWay();
      });
    });
    await earlier;
  }

  async #follow(kind, { signal }, work) {
    const began = performance.now();
    this.workspace.jobBegan(kind, began);
    try {
      return await work({ signal, onStatus: (status) => this.workspace.jobReported({ kind, began, status }) });
    } finally {
      this.workspace.jobEnded(kind);
    }
  }
}

// Decides what the server does next for this page. One job at a time, so results arrive in order and
// a stale one cannot replace a newer one.

export class Jobs {
  #last = Promise.resolve();
  #frameIsQueued = false;
  #frame = null; // the live frame in flight

  /** `renderFrame` takes what is on the page at the moment it is called. */
  constructor(renderFrame) {
    this.renderFrame = renderFrame;
  }

  /** Runs a job that the user asked for, for which a live frame gives way. */
  run(job) {
    const interrupted = this.#frame?.controller.signal.aborted === false;
    this.#frame?.controller.abort();
    const result = this.#enqueue(job);
    if (interrupted) this.requestFrame();
    return result;
  }

  /** However often this is called during a frame, one more follows it. */
  requestFrame({ hurry = false } = {}) {
    // A slow frame of an outdated drawing is worth finishing only if it is mostly done.
    if (hurry && this.#frame?.share < 0.5) this.#frame.controller.abort();
    if (this.#frameIsQueued) return;
    this.#frameIsQueued = true;
    this.#enqueue(async () => {
      this.#frameIsQueued = false;
      const frame = (this.#frame = { controller: new AbortController() });
      const onStatus = ({ done, total }) => (frame.share = total ? done / total : undefined);
      await this.renderFrame(frame.controller.signal, onStatus).finally(() => (this.#frame = null));
    });
  }

  #enqueue(job) {
    const result = this.#last.then(job);
    this.#last = result.catch(reportError);
    return result;
  }
}

// Decides what the server does next for this page. One job at a time, so results arrive in order and
// a stale one cannot replace a newer one.

export class Jobs {
  #asked = []; // by the user: these go before any live frame
  #frameIsDue = false;
  #frame = null; // the live frame in flight
  #busy = false;

  /** `renderFrame` takes what is on the page at the moment it is called. */
  constructor(renderFrame) {
    this.renderFrame = renderFrame;
  }

  run(job) {
    this.#postponeFrame();
    return new Promise((resolve, reject) => {
      this.#asked.push(() => job().then(resolve, reject));
      this.#work();
    });
  }

  /** However often this is called during a frame, one more follows it. */
  requestFrame({ hurry }) {
    // A slow frame of an outdated drawing is worth finishing only if it is mostly done.
    if (hurry && this.#frame?.share < 0.5) this.#postponeFrame();
    this.#frameIsDue = true;
    this.#work();
  }

  cancelFrames() {
    this.#frame?.controller.abort();
    this.#frameIsDue = false;
  }

  #postponeFrame() {
    this.#frame?.controller.abort();
    this.#frameIsDue ||= this.#frame !== null;
  }

  async #work() {
    if (this.#busy) return;
    this.#busy = true;
    await null; // changes that are made together make one frame
    while (this.#asked.length || this.#frameIsDue) {
      await (this.#asked.shift()?.() ?? this.#nextFrame()).catch(reportError);
    }
    this.#busy = false;
  }

  async #nextFrame() {
    const frame = { controller: new AbortController() };
    const onStatus = ({ done, total }) => (frame.share = total ? done / total : undefined);
    [this.#frame, this.#frameIsDue] = [frame, false];
    await this.renderFrame(frame.controller.signal, onStatus).finally(() => (this.#frame = null));
  }
}

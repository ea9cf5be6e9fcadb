// Decides what the server does next for this page. One job at a time, so that a stale result cannot replace a
// newer one. Only a live frame may make way for a second, which then has to show its picture after the first.

export class Jobs {
  #asked = []; // by the user: these go before any live frame
  #frameIsDue = false;
  #frames = []; // the live frames in flight, oldest first
  #busy = false;

  /**
   * `renderFrame` takes what is on the page at the moment it is called. It may call `makeWay` to let the
   * next frame start, which gets the promise of its end as `earlier`.
   */
  constructor(renderFrame) {
    this.renderFrame = renderFrame;
  }

  run(job) {
    this.#postponeFrames();
    return new Promise((resolve, reject) => {
      this.#asked.push(() => job().then(resolve, reject));
      this.#work();
    });
  }

  /** However often this is called during a frame, one more follows it. */
  requestFrame({ hurry }) {
    // A slow frame of an outdated drawing is worth finishing only if it is mostly done.
    if (hurry && this.#frames[0]?.share < 0.5) this.#postponeFrames();
    this.#frameIsDue = true;
    this.#work();
  }

  cancelFrames() {
    for (const { controller } of this.#frames) controller.abort();
    this.#frameIsDue = false;
  }

  #postponeFrames() {
    for (const { controller } of this.#frames) controller.abort();
    this.#frameIsDue ||= this.#frames.length > 0;
  }

  async #work() {
    if (this.#busy) return;
    this.#busy = true;
    await null; // changes that are made together make one frame
    while (this.#asked.length || this.#frameIsDue) {
      await (this.#asked.length ? this.#nextAsked() : this.#nextFrame()).catch(reportError);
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
    const onStatus = ({ done, total }) => (frame.share = total ? done / total : undefined);
    this.#frames.push(frame);
    this.#frameIsDue = false;
    await new Promise((makeWay) => {
      frame.ended = this.renderFrame({ signal: frame.controller.signal, onStatus, earlier, makeWay })
        .catch(reportError)
        .finally(() => {
          this.#frames = this.#frames.filter((other) => other !== frame);
          makeWay();
        });
    });
    await earlier;
  }
}

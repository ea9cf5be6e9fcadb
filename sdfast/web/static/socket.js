// A client of /v1/live, whose messages docs/api.md describes. It connects when there is something to send.

export class LiveSocket {
  #socket = null;
  #opened;
  #listeners = new Map(); // by the request's id
  #lastId = 0;

  constructor(url, parse) {
    Object.assign(this, { url, parse });
  }

  /** Yields a request's messages, each frame with its `files`. If the socket closes, the last is of type `closed`. */
  async *send(request, signal) {
    signal?.throwIfAborted();
    const id = ++this.#lastId;
    const inbox = [];
    let wake = () => {};
    let ended = false;
    const onAbort = () => wake();
    this.#listeners.set(id, (message) => {
      inbox.push(message);
      wake();
    });
    signal?.addEventListener("abort", onAbort);
    this.#write({ ...request, id });
    try {
      while (!ended) {
        if (!inbox.length && !signal?.aborted) await new Promise((resolve) => (wake = resolve));
        signal?.throwIfAborted();
        const message = inbox.shift();
        ended = message.type === "frame" ? message.last : message.type !== "status";
        yield message;
      }
    } finally {
      this.#listeners.delete(id);
      signal?.removeEventListener("abort", onAbort);
      if (!ended && this.#socket) this.#write({ cancel: id });
    }
  }

  #write(message) {
    if (!this.#socket) this.#connect();
    this.#opened.then((socket) => socket.send(JSON.stringify(message)));
  }

  #connect() {
    const socket = (this.#socket = new WebSocket(this.url));
    let message; // a frame's, while its files arrive
    socket.binaryType = "arraybuffer";
    this.#opened = new Promise((resolve) => (socket.onopen = () => resolve(socket)));
    socket.onmessage = ({ data }) => {
      if (typeof data !== "string") message.files.push(data);
      else if ((message = this.parse(data)).type === "frame") message.files = [];
      if (message.type !== "frame" || message.files.length === message.count) this.#listeners.get(message.id)?.(message);
    };
    socket.onclose = ({ code }) => {
      this.#socket = null;
      for (const listener of this.#listeners.values()) listener({ type: "closed", code });
    };
  }
}

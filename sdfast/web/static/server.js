// Calls to the server. Pictures come over the WebSocket /v1/live, and the other replies are JSON Lines.

import { sleep } from "./dom.js";
import { LiveSocket } from "./socket.js";

export const address = (path) => new URL(`../${path}`, import.meta.url).href;

/** Says `back` when a server that was lost answers again. */
export const connection = new EventTarget();

const RETRY_MS = 1000;
const TOO_LARGE = 1009; // the code with which a WebSocket closes
const GATEWAY_FAULTS = [502, 503, 504]; // a proxy's words for a server that is away

/** Seeds are read as text: they have 64 bits, and JavaScript's numbers 53. */
const parse = (json) => JSON.parse(json.replace(/"(\w*seed)": ?(-?\d+)/g, '"$1":"$2"'));

export const fetchSetup = async () => parse(await (await fetch(address("setup"))).text());

/** Yields the reply's results, passes its statuses to `onStatus`, and throws its error. */
export async function* call(route, body, { signal, onStatus } = {}) {
  const order = body instanceof Blob ? body : flatten(body);
  let waited = false;
  // To hang up is not enough to end a download, since a reload hangs up too.
  const giveUp = () => waited && post("cancel", { model: order.model, preset: order.preset, controlnet: order.controlnet, vae: order.vae }).catch(() => {});
  signal?.addEventListener("abort", giveUp);
  try {
    let answered = false;
    for await (const event of route === "render" ? render(order, signal) : request(route, order, signal)) {
      if (event.error) throw failure(event.error);
      answered ||= !event.status;
      waited = Boolean(event.status);
      if (event.status) onStatus?.(event.status);
      else yield event;
    }
    if (!answered) throw lost();
  } catch (error) {
    throw error instanceof TypeError ? lost() : error;
  } finally {
    signal?.removeEventListener("abort", giveUp);
  }
}

/** For the routes that have one result. */
export async function ask(...parameters) {
  let result;
  for await (const event of call(...parameters)) result = event;
  return result;
}

/** The server's orders have their settings beside their other fields, and `""` for no preset. */
function flatten({ sketch, settings, ...order }) {
  const preset = order.model ? (order.preset ?? "") : order.preset;
  return { ...settings, ...order, preset, scribble: sketch, ink: "dark" };
}

const post = (route, body, signal) =>
  fetch(address(route), { method: "POST", signal, body: body instanceof Blob ? body : JSON.stringify(body) });

async function* request(route, body, signal) {
  const response = await post(route, body, signal);
  if (!response.ok) throw await refusal(response);
  for await (const line of lines(response)) yield parse(line);
}

/** A `preview` with the `details`, and then, unless it is a `draft`, the `pngs` and the `control` map. */
async function* render({ draft, ...order }, signal) {
  const whole = draft ? {} : { preview: true, output_format: "png", control_map: true };
  for await (const { type, id, ...message } of live.send({ ...order, ...whole }, signal)) {
    const { files, format, last, count, control_map: control, ...details } = message;
    if (type === "status") yield { status: message };
    else if (type === "error") yield { error: message.error };
    else if (type === "closed") throw await whyClosed(message.code);
    else if (type === "dropped") throw new DOMException("a newer request took its place", "AbortError");
    else if (format === "jpeg") yield { preview: await dataUrl(files[0], format), details };
    else yield { pngs: await Promise.all(files.map((file) => dataUrl(file, format))), control };
  }
}

const live = new LiveSocket(address("../v1/live").replace(/^http/, "ws"), parse);

function dataUrl(bytes, format) {
  const reader = new FileReader();
  reader.readAsDataURL(new Blob([bytes], { type: `image/${format}` }));
  return new Promise((resolve) => (reader.onload = () => resolve(reader.result)));
}

/** A browser does not tell a page why its socket was refused, so this asks over HTTP. */
async function whyClosed(code) {
  if (code === TOO_LARGE) return new Error("the request is past the server's limit of size");
  const response = await fetch(address("setup"), { cache: "no-store" });
  return response.ok ? lost("the server's WebSocket cannot be reached") : refusal(response);
}

function failure({ code, message, fields }) {
  if (code === "stopping") return lost(message);
  if (code === "unauthorized") message = "you are not logged in: this drawing stays while you log in again";
  return Object.assign(new Error(message), { code, fields: fields.length ? fields : undefined });
}

let watching = null;

function lost(cause = "the server cannot be reached") {
  watching ??= watch().then(() => {
    watching = null;
    connection.dispatchEvent(new Event("back"));
  });
  return Object.assign(new Error(`${cause}. Your drawing is kept, and the page goes on once it is back`), { about: "server" });
}

async function watch() {
  const answers = (response) => !GATEWAY_FAULTS.includes(response.status);
  do await sleep(RETRY_MS);
  while (!(await fetch(address("setup"), { cache: "no-store" }).then(answers, () => false)));
}

async function refusal(response) {
  const { error } = await response.json().catch(() => ({}));
  if (error?.code) return failure(error);
  if (GATEWAY_FAULTS.includes(response.status)) return lost();
  return new Error(`the server refused this (${response.status} ${response.statusText})`);
}

async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const parts = chunk.value.split("\n");
    parts[0] = rest + parts[0];
    rest = parts.pop();
    yield* parts;
  }
}

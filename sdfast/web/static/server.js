// Calls to the server, whose replies are JSON Lines.

import { sleep } from "./dom.js";

export const address = (path) => new URL(`../${path}`, import.meta.url).href;

/** Says `back` when a server that was lost answers again. */
export const connection = new EventTarget();

const RETRY_MS = 1000;
const GATEWAY_FAULTS = [502, 503, 504]; // a proxy's words for a server that is away

/** Seeds are read as text: they have 64 bits, and JavaScript's numbers 53. */
const parse = (json) => JSON.parse(json.replace(/"seed": ?(-?\d+)/g, '"seed":"$1"'));

export const fetchSetup = async () => parse(await (await fetch(address("setup"))).text());

/** Yields the reply's results, passes its statuses to `onStatus`, and throws its error. */
export async function* call(route, body, { signal, onStatus } = {}) {
  const options = body instanceof Blob ? { body } : {
    body: JSON.stringify(body),
    headers: { "Content-Type": "application/json" },
  };
  try {
    const response = await fetch(address(route), { method: "POST", signal, ...options });
    if (GATEWAY_FAULTS.includes(response.status)) throw lost();
    if (!response.ok) throw new Error(await refusal(response));
    let answered = false;
    for await (const line of lines(response)) {
      const event = parse(line);
      if (event.error?.startsWith("the server stopped")) throw lost(event.error);
      if (event.error) throw Object.assign(new Error(event.error), { fields: event.fields });
      answered ||= !event.status;
      if (event.status) onStatus?.(event.status);
      else yield event;
    }
    if (!answered) throw lost();
  } catch (error) {
    throw error instanceof TypeError ? lost() : error;
  }
}

/** For the routes that have one result. */
export async function ask(...parameters) {
  let result;
  for await (const event of call(...parameters)) result = event;
  return result;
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
  const { detail } = await response.json().catch(() => ({}));
  if (Array.isArray(detail)) return detail.map(({ loc, msg }) => `${loc.at(-1)}: ${msg}`).join("; ");
  return detail ?? `the server refused this (${response.status} ${response.statusText})`;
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

// Calls to the server, whose replies are JSON Lines.

export const address = (path) => new URL(`../${path}`, import.meta.url).href;

const UNREACHABLE = "the server cannot be reached. Your drawing is kept: try again once it is back";

/** Yields the reply's results, passes its statuses to `onStatus`, and throws its error. */
export async function* call(route, body, { signal, onStatus } = {}) {
  const options = body instanceof Blob ? { body } : {
    body: JSON.stringify(body),
    headers: { "Content-Type": "application/json" },
  };
  try {
    const response = await fetch(address(route), { method: "POST", signal, ...options });
    if (!response.ok) throw new Error(await refusal(response));
    for await (const line of lines(response)) {
      const event = JSON.parse(line);
      if (event.error) throw new Error(event.error);
      if (event.status) onStatus?.(event.status);
      else yield event;
    }
  } catch (error) {
    throw error instanceof TypeError ? new Error(UNREACHABLE) : error;
  }
}

/** For the routes that have one result. */
export async function ask(...parameters) {
  let result;
  for await (const event of call(...parameters)) result = event;
  return result;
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

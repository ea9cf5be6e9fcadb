// What the model knows. A sentence such as "Colours: red, green." is set as a list of words.

import { $, make } from "./dom.js";

export function showHint(hint) {
  $("hint").hidden = !hint;
  $("hint").replaceChildren(...(hint?.split(/(?<=\.)\s+/) ?? []).map(sentence));
}

function sentence(text) {
  const [, label, list] = text.match(/^([^:,]+): ([^:]+, [^:]+)\.$/) ?? [];
  if (!label) return `${text} `;
  return make("ul", { ariaLabel: label }, ...list.split(", ").map(word));
}

function word(text) {
  const swatch = make("i");
  swatch.style.color = text; // ignored unless it names a colour
  return make("li", {}, ...(swatch.style.color ? [swatch] : []), text);
}

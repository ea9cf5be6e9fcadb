// What the model knows. A sentence such as "Colours: red, green." is set as a list of words.

import { $, make } from "./dom.js";
import { tell } from "./messages.js";

export function showHint(hint) {
  $("hint").hidden = !hint;
  $("hint").replaceChildren(...(hint?.split(/(?<=\.)\s+/) ?? []).map(sentence));
}

/** A model with so few colours that it lists them obeys their names, whatever is painted. */
export function watchColourWords(desk) {
  const { sketch, form } = desk;
  let clashed = false;
  desk.addEventListener("change", () => {
    if (sketch.penIsDown) return;
    const colours = [...$("hint").querySelectorAll("li:has(i)")].map((item) => item.textContent.toLowerCase());
    const colourless = () => form.values.prompt.replace(/([a-z]+) ?/gi, (all, word) => (colours.includes(word.toLowerCase()) ? "" : all));
    const clashes = sketch.steps.some((step) => step.layer === "paint" && !step.kept && !step.erases) && colourless() !== form.values.prompt;
    if (clashes && !clashed) tell("On this model, colours in the prompt outweigh paint", () => desk.add({}, { prompt: colourless() }), "Take them out");
    clashed = clashes;
  });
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

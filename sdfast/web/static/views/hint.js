// What the model knows, and advice on what it makes. A sentence such as "Colours: red, green." is set as a list of words.

import { lookAlike } from "../canvas/pixels.js";
import { $, make } from "../dom.js";
import { marks, stepsOf } from "../state/drawing.js";
import { alike } from "../state/recipes.js";

const SAME_LOOK =
  "Another seed gave almost the same picture: the drawing and the prompt leave this model little to choose. " +
  "For variety, leave a colour or another detail out of the prompt, or lower Control strength.";

export function connectHints(workspace) {
  workspace.watch(
    ({ model }) => [model.about.hint],
    (hint) => {
      $("hint").hidden = !hint;
      $("hint").replaceChildren(...(hint?.split(/(?<=\.)\s+/) ?? []).map(sentence));
    },
  );
  watchColourWords(workspace);
  watchNewPictures(workspace);
}

/** A model with so few colours that it lists them obeys their names, whatever is painted. */
function watchColourWords(workspace) {
  let clashed = false;
  workspace.watch(
    ({ drawing, settings, model }) => [stepsOf(drawing), settings.prompt, model.about.hint],
    (steps, prompt) => {
      const colours = [...$("hint").querySelectorAll("li:has(i)")].map((item) => item.textContent.toLowerCase());
      const colourless = prompt.replace(/([a-z]+) ?/gi, (all, word) => (colours.includes(word.toLowerCase()) ? "" : all));
      const clashes = steps.some((step) => step.layer === "paint" && !step.kept && !step.erases) && colourless !== prompt;
      const offer = { label: "Take them out", transition: "addStep", parameters: [{}, { prompt: colourless }] };
      const isNews = clashes && (!clashed || workspace.state.message?.offer?.label === offer.label);
      clashed = clashes;
      if (isNews) workspace.tell("On this model, colours in the prompt outweigh paint", offer);
    },
  );
}

/** The place of notices, under the strip, is often below the fold, so each is also said once where it cannot be missed. */
function watchNewPictures(workspace) {
  const told = new Set();
  let newest = workspace.state.pictures[0]?.id ?? "";
  workspace.watch(
    ({ pictures }) => [pictures[0]?.id ?? ""],
    async (id) => {
      if (id <= newest) return;
      newest = id;
      const [first, second] = workspace.state.pictures;
      const differInSeed = second && !first.edit && !second.edit && second.seed !== first.seed && alike(first.recipe, second.recipe, "seed", "variation_seed");
      const looksTheSame = differInSeed && !marks(first.recipe.steps, "paint") && (await lookAlike(first.png, second.png));
      if (looksTheSame) workspace.annotate([id], SAME_LOOK);
      const news = [...first.notices, ...(looksTheSame ? [SAME_LOOK] : [])].filter((notice) => !told.has(notice));
      for (const notice of news) told.add(notice);
      if (news.length) workspace.tell(news.join(" "));
    },
  );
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

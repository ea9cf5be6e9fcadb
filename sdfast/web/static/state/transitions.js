// Every way in which the state of workspace.js can change. Each function takes a state and returns the next.
//
// The rule: a picture that the user chose, kept or went back from changes only when they act. So only `changed` and
// `ask` let a result take the shown picture's place, and only `changed` makes a live frame due.

import { begun, continued, ended, has, newId, NO_STEPS, redone, sizeOf, undone, withStep } from "./drawing.js";
import { kindOf, SIDES, sourceOf } from "./edits.js";
import { adopted, sparing, suggestion, wantedChoice } from "./models.js";
import { alone, choiceOf, filtered, KEEPING, located, OWN_SETTINGS, randomSeed, same } from "./recipes.js";

const LASTING = ["server", "login", "storage"]; // errors that nothing in the workspace can put right
const PERSONAL = ["seed", "size", "variation_seed", "variation_strength"]; // to one picture, and wrong for the next drawing
const BUTTONS = { redo: "Redo this part", extend: "Extend", enlarge: "Enlarge" };

// What the transitions share

/** The user has gone on, so an error's cause may be gone too. If it is not, the next try says so again. */
function acted(state) {
  return state.message?.error && !LASTING.includes(state.message.about) ? dismiss(state) : state;
}

/** The user has changed what the next picture is made from. A picture under a mask stays on show even so. */
function changed(state) {
  const awaited = state.settings.live && !state.mask ? "any" : state.awaited;
  const settings = state.settings.legacy_pictures ? { ...state.settings, legacy_pictures: false } : state.settings;
  return { ...acted(state), settings, frameDue: true, awaited };
}

/** A mask stays only on a picture of its size. */
function showing(state, shown) {
  const fits = Boolean(shown?.png) && same(shown.size, state.shown?.size);
  return { ...state, shown, mask: fits ? state.mask : null, extending: state.extending && Boolean(shown?.png) };
}

/** The shown picture stays on show, and every picture stays in the history. */
const held = (state) => ({ ...state, awaited: null, passing: null });

/** Ids are in order of age. */
function withPictures(state, added) {
  const others = state.pictures.filter(({ id }) => !added.some((picture) => picture.id === id));
  return { ...state, pictures: [...added, ...others].sort((a, b) => (a.id < b.id ? 1 : -1)) };
}

function amended(state, ids, changes) {
  const pictures = state.pictures.map((picture) => (ids.includes(picture.id) ? { ...picture, ...changes(picture) } : picture));
  return { ...state, pictures, shown: pictures.find(({ id }) => id === state.shown?.id) ?? state.shown };
}

/** After a first load that was cancelled or failed, whatever needs a model tries it again. */
const needingModel = (state) => (state.model.current.model || state.model.opening ? state : reopenModel(state));

const valuesOf = (state) => ({ ...state.settings, choice: wantedChoice(state) });

/** `values` are settings, and may hold a `choice` of model, whose defaults then spare the `kept` ones. */
function applied(state, { choice, ...values }, kept = Object.keys(values)) {
  values = filtered(values, (name) => name in state.settings);
  const opens = choice?.model && !same(choiceOf(choice), choiceOf(wantedChoice(state)));
  const model = opens ? sparing({ ...state.model, opening: { choice } }, kept) : sparing(state.model, Object.keys(values));
  return { ...state, settings: { ...state.settings, ...values }, model };
}

/** The user's own values of the settings that still are as this drawing's picture left them. */
function displaced({ drawing, settings }) {
  const { displaced: own = {}, change } = drawing.done.findLast((step) => step.wipes) ?? {};
  return filtered(own, (name) => same(settings[name], change.after[name]));
}

/** A step with new settings, so that one Undo takes both back. Those that are `lent` last for this drawing alone. */
function stepped(state, step, after = {}, lent = []) {
  const now = valuesOf(state);
  if (step.wipes) {
    const own = displaced(state);
    step = { ...step, displaced: filtered({ ...now, ...own }, (name) => lent.includes(name) && name in after) };
    [after, state] = [{ ...own, ...after }, { ...state, passing: null }];
  }
  step = { id: newId(), ...step, change: { before: filtered(now, (name) => name in after), after } };
  return applied({ ...state, drawing: withStep(state.drawing, step) }, after);
}

/** Undo and Redo leave alone what the user has changed since. */
function travelled(state, drawing, step, from = {}, to = {}) {
  const now = valuesOf(state);
  const untouched = filtered(to, (name) => same(now[name], from[name]));
  state = changed(applied({ ...state, drawing, passing: step.wipes ? null : state.passing }, untouched, Object.keys(to)));
  return !has(drawing) && state.shown?.live && state.awaited ? showing(state, null) : state;
}

/** The drawing, settings and model of a picture, in place of the present ones. */
function recalled(state, step, settings, wanted, notices) {
  const { choice, loras, missing } = located(state.setup, wanted, settings.loras);
  const lacks = (list) => missing.some((file) => file.list === list);
  if (settings.loras) settings = { ...settings, loras: loras.filter(({ name }) => state.setup.loras.includes(name)) };
  // Another model brings defaults, and Undo has to put back what they replace.
  const own = { ...filtered(state.settings, (name) => !(name in OWN_SETTINGS)), ...(step.wipes && displaced(state)) };
  const usable = { ...choice, ...(lacks("presets") && { preset: null }), ...(lacks("controlnets") && { controlnet: null }), ...(lacks("vaes") && { vae: null }) };
  const after = choice.model && !lacks("models") ? { ...own, ...settings, choice: choiceOf(usable) } : settings;
  const but = missing.length ? `, but this server does not have ${missing.map(({ name }) => name).join(" or ")}` : "";
  const news = `Restored the picture's ${step.wipes ? "drawing and settings" : "settings"}${but}.`;
  return tell(stepped(state, step, after, PERSONAL), [news, ...notices, "Undo brings yours back."].join(" "));
}

// The drawing

export function beginStroke(state, brush, point) {
  state = changed({ ...state, drawing: begun(state.drawing, brush, point) });
  if (!state.settings.live) return state;
  return state.mask ? tell(state, "Live pictures go only to the history until you put the mask away") : needingModel(state);
}

export const continueStroke = (state, points) => changed({ ...state, drawing: continued(state.drawing, points) });

export const endStroke = (state) => changed({ ...state, drawing: ended(state.drawing) });

export const dropStroke = (state) => changed({ ...state, drawing: { ...state.drawing, stroke: null } });

/** Takes any step but a stroke. The images of a step must be prepared, here and in the transitions below. */
export const addStep = (state, step, settings) => changed(stepped(state, step, settings));

export function takeExample(state, step, prompts) {
  const prompt = suggestion(state, prompts);
  const next = addStep(state, { ...step, wipes: true }, prompt);
  if (!("prompt" in prompt)) return tell(next, "Your prompt is kept. Empty it first to get an example's own");
  return { ...next, model: { ...next.model, suggestions: prompts } };
}

/** Reads the upload under the drawing with another ink. The setting has changed already, and is undone with it. */
export function readAgain(state, step, inkBefore) {
  return addStep({ ...state, settings: { ...state.settings, ink: inkBefore } }, step, { ink: step.upload.ink });
}

/** The picture goes too, and comes back with Undo. */
export function clear(state) {
  if (has(state.drawing)) state = addStep(state, { wipes: true, size: sizeOf(state.drawing), shown: state.shown?.id });
  return showing(state.tools.tool === "eraser" ? takeTool(state, "pen") : state, null);
}

export function undo(state) {
  const step = state.drawing.done.at(-1);
  if (!step || state.drawing.stroke) return state;
  const picture = !state.shown && state.pictures.find(({ id }) => id === step.shown);
  state = travelled(state, undone(state.drawing), step, step.change?.after, step.change?.before);
  return picture ? { ...held(showing(state, picture)), frameDue: false } : state;
}

export function redo(state) {
  const step = state.drawing.undone.at(-1);
  if (!step || state.drawing.stroke) return state;
  return travelled(state, redone(state.drawing), step, step.change?.before, step.change?.after);
}

/** The eraser works where the last tool did, and a new colour is for the last of the brush and the fill. */
export function takeTool(state, tool, changes) {
  const layer = tool === "eraser" ? state.tools.layer : tool === "pen" ? "lines" : "paint";
  const painter = tool === "paint" || tool === "fill" ? tool : state.tools.painter;
  return { ...state, tools: { ...state.tools, ...changes, tool, layer, painter } };
}

export const takeColour = (state, colour) => takeTool(state, state.tools.painter, colour && { colour });

export const sizeBrush = (state, brush) => takeTool(state, state.tools.tool, { brush });

// The settings and the model

export function set(state, values) {
  let next = applied(state, values);
  const touches = (name) => name in values && !same(values[name], state.settings[name]);
  if ("live" in values) next.model = { ...next.model, liveIsChosen: true };
  if (values.live) next = needingModel(next);
  if (touches("kernels")) Object.assign(next, { switched: true, passing: null });
  const shapesFrames = (name) => !(name in OWN_SETTINGS) || name === "live" || name === "live_steps";
  return Object.keys(values).filter(shapesFrames).some(touches) ? changed(next) : acted(next);
}

export const newSeed = (state) => changed({ ...applied(state, { seed: "-1", held_seed: randomSeed() }), seedIsSpent: false, passing: null });

export const chooseModel = (state, choice) => changed({ ...state, model: { ...state.model, opening: { choice: choiceOf(choice) } }, passing: null });

/** Opens the model of an earlier visit, wherever its files have moved to, or else the server's own. */
export function reopenModel(state) {
  const { chosen } = state.model;
  const { choice, loras, missing } = located(state.setup, chosen ?? {}, state.settings.loras);
  const gone = missing.filter(({ list }) => list !== "loras").map(({ name }) => name);
  const opening = { choice: chosen && !gone.length ? choice : null };
  state = { ...state, settings: { ...state.settings, loras }, model: { ...state.model, opening } };
  return gone.length ? fail(state, { message: `this server no longer has ${gone.join(" or ")}, so it opens its own model` }, "files") : state;
}

/** Without the server's reply, the earlier model stays. */
export function modelOpened(state, opening, opened) {
  if (state.model.opening !== opening) return state; // a later choice is on its way
  if (opened) return resolve(adopted(state, opened), "model");
  const rest = state.model.current.model ? { kept: [] } : { chosen: opening.choice };
  return { ...state, model: { ...state.model, ...rest, opening: null } };
}

export const closeBanner = (state) => ({ ...state, model: { ...state.model, closedBanner: state.model.about.banner } });

export const setupRead = (state, setup) => ({ ...state, setup });

// The pictures

export const choose = (state, id) => held(showing(acted(state), state.pictures.find((picture) => picture.id === id)));

export function star(state, ids, starred) {
  return amended({ ...state, passing: ids.includes(state.passing) ? null : state.passing }, ids, () => ({ starred }));
}

export const annotate = (state, ids, notice) => amended(state, ids, ({ notices }) => ({ notices: [...notices, notice] }));

/** Undo returns all that were deleted while it was on offer. */
export function remove(state, ids) {
  const gone = state.pictures.filter(({ id }) => ids.includes(id));
  const pictures = state.pictures.filter((picture) => !gone.includes(picture));
  const next = gone.includes(state.shown) ? held(showing(state, pictures[state.pictures.indexOf(state.shown)] ?? pictures.at(-1) ?? null)) : state;
  const deleted = [...(state.message?.offer?.transition === "undelete" ? state.message.offer.parameters[0] : []), ...gone];
  const text = deleted.length > 1 ? `${deleted.length} pictures are deleted` : "The picture is deleted";
  return tell({ ...next, pictures }, text, { label: "Undo", transition: "undelete", parameters: [deleted] });
}

export const undelete = (state, pictures) => choose(withPictures(state, pictures), pictures[0].id);

/** Brings back all that made the shown picture. For an edit, that includes its source and its mask. */
export function restore(state) {
  const { recipe, edit, live, allSteps } = state.shown;
  const source = edit && sourceOf(state.shown);
  const { steps, size, settings, choice } = source?.recipe ?? recipe;
  const own = { ...state.settings, ...displaced(state) };
  // A live picture had fewer steps than were set, and a seed that was only held.
  const asItWasSet = live && { steps: allSteps, ...(own.seed === "-1" && { seed: "-1", held_seed: settings.seed }) };
  const notices = edit ? [`This is what it was made from, and ${BUTTONS[kindOf(edit)]} makes it again.`] : [];
  state = recalled(state, { wipes: true, steps, size }, { ...state.defaults, ...settings, ...asItWasSet }, choice, notices);
  state = { ...held(state), frameDue: false, seedIsSpent: false };
  if (!edit) return state;

  if (!state.pictures.some(({ id }) => id === source.id)) state = withPictures(state, [source]);
  const { denoise, prompt = "" } = edit.settings;
  const sides = SIDES.filter((side) => edit.margins?.[side]);
  const options = {
    redo: { redo_denoise: denoise, part_prompt: prompt, mask_feather: edit.feather ?? 0 },
    enlarge: { enlarge_denoise: denoise },
    extend: { extend_sides: sides, extend_share: edit.share },
  }[kindOf(edit)];
  return {
    ...applied(choose(state, source.id), options),
    mask: edit.mask ? { ...NO_STEPS, done: edit.mask, used: false } : null,
    extending: Boolean(edit.margins),
    again: { id: source.id, settings: edit.settings },
  };
}

/** The shown picture, as the step `paint`, goes under the lines that made it. */
export function keep(state, paint) {
  const picture = state.shown;
  const { steps, size, settings } = picture.recipe;
  const { prompt, added_prompt, negative_prompt } = settings;
  const after = {
    ...{ prompt, added_prompt, negative_prompt },
    size: /^[\d.\s]+$/.test(settings.size) ? String(Math.min(...picture.size)) : picture.size.join("x"),
    denoise: Math.min(KEEPING, state.settings.denoise),
    held_seed: randomSeed(), // the noise that made a picture would overdo it
  };
  const lines = steps.filter((step) => step.layer === "lines" || step.moves);
  let next = stepped(acted(state), { wipes: true, size, steps: [...lines, paint] }, after, ["size", "denoise"]);
  if (prompt !== state.settings.prompt) next = tell(next, "The picture's own prompt came with it. Undo brings yours back");
  return { ...held(takeColour(next)), mask: null, extending: false, frameDue: false, seedIsSpent: false };
}

/**
 * A file with settings was dropped. If sdfast made it, `picture` is the file itself, which goes on show, and `steps`
 * and `size` are its drawing's. Another tool's leaves the drawing as it is.
 */
export function dropPicture(state, { steps, size, settings, choice, notices, picture }) {
  if (!picture) return changed(recalled(state, {}, settings, choice, notices));
  const next = recalled(state, { wipes: true, steps, size }, settings, choice, notices);
  const recipe = { steps, size, settings: { ...state.defaults, ...settings }, choice: choiceOf(choice) };
  const present = state.pictures.find(({ seed, png }) => seed === picture.seed && png.size === picture.png.size);
  picture = present ?? { ...picture, id: newId(), recipe };
  return { ...choose(withPictures(next, [picture]), picture.id), mask: null, frameDue: false };
}

export const reading = (state, name) => ({ ...(name ? acted(state) : state), reading: name });

// The mask and the margins

export const openMask = (state) => ({ ...held(acted(state)), mask: { ...NO_STEPS, used: false }, extending: false });

export const openExtend = (state) => ({ ...held(acted(state)), mask: null, extending: true });

export const closeRetouch = (state) => (state.mask || state.extending ? { ...acted(state), mask: null, extending: false } : state);

export function beginMaskStroke(state, brush, point) {
  const mask = state.mask.used ? { ...NO_STEPS, used: false } : state.mask;
  return { ...acted(state), mask: begun(mask, brush, point) };
}

export const continueMaskStroke = (state, points) => ({ ...state, mask: continued(state.mask, points) });

export const endMaskStroke = (state) => ({ ...state, mask: ended(state.mask) });

export const dropMaskStroke = (state) => ({ ...state, mask: { ...state.mask, stroke: null } });

/** A used mask first comes back, to be changed. */
export function undoMask(state) {
  const { mask } = state;
  return { ...acted(state), mask: mask.used || !mask.done.length ? { ...mask, used: false } : undone(mask) };
}

// The jobs

const makesPictures = (kind) => !["frame", "open", "compare"].includes(kind);

/** The user has asked for a job of this kind. */
export function ask(state, kind) {
  state = { ...state, waiting: [...state.waiting, kind] };
  if (kind === "generate" || kind === "compare") state = needingModel(state);
  if (!makesPictures(kind)) return state;
  return { ...acted(state), awaited: "asked", passing: null, again: null };
}

export function jobBegan(state, kind, began) {
  state = { ...state, job: { kind, began }, frameDue: state.frameDue && !makesPictures(kind) && kind !== "frame" };
  if (kind !== "generate") return state;
  // Generate finishes the live picture. If there is nothing to finish, it makes another.
  const settings = state.seedIsSpent && !state.switched ? { ...state.settings, held_seed: randomSeed() } : state.settings;
  return { ...state, settings, seedIsSpent: false, switched: false };
}

export const jobReported = (state, job) => ({ ...state, job });

export function jobEnded(state, kind) {
  const index = state.waiting.indexOf(kind);
  return { ...state, job: null, waiting: state.waiting.filter((_, i) => i !== index) };
}

/** A frame was stopped for another job, or lost with the server. */
export const framePostponed = (state) => ({ ...state, frameDue: true });

/** Nothing starts by itself afterwards. */
export function cancel(state) {
  const advice = !state.model.current.model ? "Generate opens the model again" : state.job?.kind === "frame" && "Switch Live off to draw without pictures";
  return tell({ ...state, frameDue: false }, advice ? `Cancelled. ${advice}` : "Cancelled");
}

const mayShow = ({ awaited }, { live }) => awaited === "any" || (awaited === "asked" && !live);

/** A quick JPEG, for as long as the pen is down or the PNG is on its way. */
export const previewArrived = (state, preview) => (mayShow(state, preview) && !state.mask ? showing(state, preview) : state);

export const controlArrived = (state, control) => (state.shown && !state.shown.png ? { ...state, shown: { ...state.shown, control } } : state);

/** The PNGs of one job, and what they share. `spent` is the held seed that it has used up, or null, if it used that. */
export function picturesArrived(state, pngs, about, spent) {
  const [id, key] = [newId(), about.edit ? "edit" : "recipe"];
  const pictures = pngs.map((png, index) => {
    const settings = alone({ ...about[key].settings, seed: about.seed }, index);
    return { ...about, [key]: { ...about[key], settings }, id: `${id}-${99 - index}`, seed: settings.seed, png };
  });
  const [first] = pictures;
  const others = state.pictures.filter((picture) => !about.live || picture.id !== state.passing);
  state = { ...resolve(state, "picture", "server", "login"), pictures: [...pictures, ...others], passing: about.live ? first.id : null };
  if (spent !== undefined) state.seedIsSpent = spent === state.settings.held_seed;
  if (!mayShow(state, about)) return state;
  const { mask } = state;
  // A mask that was brushed on meanwhile is not used up.
  const used = mask && about.edit?.mask && { ...mask, used: !mask.stroke && mask.done.at(-1) === about.edit.mask.at(-1) };
  return { ...showing(state, first), mask: used || null, extending: false };
}

export const compared = (state, findings) => ({ ...resolve(state, "comparison"), findings: { ...findings, id: newId() } });

export const serverIsBack = (state) => needingModel({ ...resolve(state, "server"), offline: false });

// The messages

export const tell = (state, text, offer) => ({ ...state, message: { text, offer } });

/** An error stays until it is dismissed, the user goes on, or what it is `about` succeeds. */
export function fail(state, { message: text, fields, code, about: cause }, about) {
  about = code === "unauthorized" ? "login" : (cause ?? about);
  return { ...state, message: { text, error: true, about, fields }, offline: state.offline || about === "server" };
}

export const resolve = (state, ...subjects) => (subjects.includes(state.message?.about) ? dismiss(state) : state);

export const dismiss = (state) => ({ ...state, message: null });

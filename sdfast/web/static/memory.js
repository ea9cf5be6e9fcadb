// Brings back the last visit, and stores every change. Nothing is deleted to make room: the user is warned instead.

import { prepare } from "./canvas/layer.js";
import { Database } from "./database.js";
import { $, setText } from "./dom.js";
import { newId } from "./state/drawing.js";
import { pictureRecord, resumed, workspaceRecord } from "./state/stored.js";
import { Workspace } from "./state/workspace.js";

const ADVICE = "Download the pictures that you need from History, and delete others.";

const faultOf = (saving) => saving.then(() => null, (error) => error);
const isFull = (fault) => fault?.name === "QuotaExceededError";

/** The workspace as this tab left it. A new tab starts from the one that was used last. */
export async function openWorkspace(initial) {
  try {
    const tab = (sessionStorage.sdfastTab ??= newId());
    const database = await Database.open();
    const { steps, workspaces, pictures } = await database.read();
    const state = resumed(initial, workspaces.find(({ id }) => id === tab) ?? workspaces[0], pictures, steps);
    await prepare([...state.drawing.done, ...state.drawing.undone]);
    database.tidy().catch(() => {}); // the next save reports a fault
    return new Memory(new Workspace(state), database, tab).workspace;
  } catch (error) {
    const workspace = new Workspace(initial);
    warn(workspace, `This browser's storage cannot be used, so a reload loses the drawing and the pictures (${error.name}).`);
    return workspace;
  }
}

function warn(workspace, warning) {
  if (warning && warning !== $("unsaved").textContent) workspace.fail(new Error(warning), "storage");
  if (!warning) workspace.resolve("storage");
  setText($("unsaved"), warning);
}

class Memory {
  #stored; // the pictures as they are in the database, by id
  #due = false;
  #busy = false;
  #failed = false;
  #nearlyFull = false;
  #lastChecked; // the pictures that there were when the reserve was last looked for

  constructor(workspace, database, tab) {
    Object.assign(this, { workspace, database, tab });
    this.#stored = new Map(workspace.state.pictures.map((picture) => [picture.id, picture]));
    const lasting = (state) => [state.drawing.done, state.mask?.done, state.mask?.used, state.shown?.id, state.job?.kind, state.frameDue];
    const whole = ["settings", "tools", "model", "pictures", "awaited", "extending", "findings"];
    workspace.watch(
      (state) => (state.drawing.stroke ? [true] : [false, ...lasting(state), ...whole.map((name) => state[name])]),
      (penIsDown) => penIsDown || this.#save(),
    );
    addEventListener("beforeunload", (event) => this.#failed && event.preventDefault());
  }

  /** One save at a time: the next takes all that has changed meanwhile. */
  async #save() {
    this.#due = true;
    if (this.#busy) return;
    this.#busy = true;
    $("studio").dataset.saving = "";
    await null; // changes that are made together are saved together
    while (this.#due) {
      this.#due = false;
      warn(this.workspace, await this.#saveAll());
    }
    this.#busy = false;
    delete $("studio").dataset.saving;
  }

  /** The drawing comes first. Resolves to a warning, if something is not stored or there is little room left. */
  async #saveAll() {
    const { state } = this.workspace;
    const [record, steps] = workspaceRecord(state);
    const drawingFault = await this.#withRoom(() => this.#deleteGone(state).then(() => this.database.put("desks", { ...record, id: this.tab }, steps)));
    const fault = drawingFault ?? (await this.#withRoom(() => this.#savePictures(state)));
    this.#failed = Boolean(fault);
    if (fault) {
      const loss = drawingFault ? "a reload loses your latest work" : "the drawing is kept, but a reload loses the newest pictures";
      return `This browser's storage ${isFull(fault) ? "is full" : `failed (${fault.name})`}: ${loss}. ${ADVICE}`;
    }
    if (state.pictures !== this.#lastChecked) this.#nearlyFull = state.pictures.length > 0 && isFull(await faultOf(this.database.holdReserve()));
    this.#lastChecked = state.pictures;
    return this.#nearlyFull ? `This browser's storage is nearly full. ${ADVICE}` : null;
  }

  /** Resolves to the fault, if there is one even with the reserve's room. */
  async #withRoom(save) {
    const fault = await faultOf(save());
    if (!isFull(fault)) return fault;
    this.#lastChecked = null;
    return faultOf(this.database.releaseReserve().then(save));
  }

  async #deleteGone({ pictures }) {
    const present = new Set(pictures.map(({ id }) => id));
    const gone = [...this.#stored.values()].filter(({ id }) => !present.has(id));
    if (gone.length) await this.database.deletePictures(gone.map(({ id }) => id));
    for (const { id } of gone) this.#stored.delete(id);
    if (gone.some((picture) => !picture.live)) await this.database.tidy();
  }

  async #savePictures({ pictures }) {
    for (const picture of pictures.filter((picture) => this.#stored.get(picture.id) !== picture)) {
      await this.database.put("pictures", ...pictureRecord(picture));
      this.#stored.set(picture.id, picture);
    }
  }
}

// What is kept in the browser, in IndexedDB.
//
//   steps     the steps of drawings, with their images and files, each stored once
//   desks     each tab's workspace: drawing, undo steps and settings
//   pictures  the history
//   reserve   a blank that holds room for later. Browsers do not say how much is left, so giving it up is the warning
//
// Workspaces and pictures list the ids of their steps in `uses`. state/stored.js has the rest of their fields.

// Entry n brings version n to n + 1. A change to a store, or to a field that is there, adds one.
const MIGRATIONS = [
  (database) => {
    for (const store of ["steps", "desks", "pictures"]) database.createObjectStore(store, { keyPath: "id" });
  },
  (database) => database.createObjectStore("reserve"),
];
const RESERVE_BYTES = 8 * 2 ** 20;
const MOST_WORKSPACES = 10;

const answer = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

export class Database {
  static async open() {
    const request = indexedDB.open("sdfast", MIGRATIONS.length);
    request.onupgradeneeded = ({ oldVersion }) => {
      for (const migrate of MIGRATIONS.slice(oldVersion)) migrate(request.result, request.transaction);
    };
    return new Database(await answer(request));
  }

  constructor(connection) {
    this.connection = connection;
    connection.onversionchange = () => connection.close(); // a newer page must not wait for this one
  }

  /** Workspaces and pictures, the newest first, and the steps by id. */
  read() {
    return this.#transact("readonly", async (stores) => {
      const [steps, workspaces, pictures] = await Promise.all(["steps", "desks", "pictures"].map((name) => answer(stores[name].getAll())));
      return { steps: new Map(steps.map((step) => [step.id, step])), workspaces: workspaces.sort(byTime), pictures: pictures.reverse() };
    });
  }

  /** Stores a record and the steps that it uses, all or nothing. */
  put(store, record, steps) {
    return this.#transact("readwrite", async (stores) => {
      const stored = new Set(await answer(stores.steps.getAllKeys())); // asked each time, since another tab may tidy
      for (const step of steps) if (!stored.has(step.id)) stores.steps.put(step);
      stores[store].put({ ...record, uses: steps.map((step) => step.id), time: Date.now() });
    });
  }

  deletePictures(ids) {
    return this.#transact("readwrite", ({ pictures }) => ids.forEach((id) => pictures.delete(id)));
  }

  holdReserve() {
    return this.#transact("readwrite", async ({ reserve }) => (await answer(reserve.count())) || reserve.put(new Blob([new Uint8Array(RESERVE_BYTES)]), 0));
  }

  releaseReserve() {
    return this.#transact("readwrite", ({ reserve }) => reserve.clear());
  }

  /** Deletes the workspaces of tabs long gone, and the steps that nothing uses. */
  tidy() {
    return this.#transact("readwrite", async (stores) => {
      const [workspaces, pictures, ids] = await Promise.all([stores.desks.getAll(), stores.pictures.getAll(), stores.steps.getAllKeys()].map(answer));
      for (const { id } of workspaces.sort(byTime).splice(MOST_WORKSPACES)) stores.desks.delete(id);
      const used = new Set([...workspaces, ...pictures].flatMap((record) => record.uses));
      for (const id of ids) if (!used.has(id)) stores.steps.delete(id);
    });
  }

  async #transact(mode, work) {
    const names = [...this.connection.objectStoreNames];
    const transaction = this.connection.transaction(names, mode);
    const ended = new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error ?? new Error("the browser gave up"));
    });
    const [result] = await Promise.all([work(Object.fromEntries(names.map((name) => [name, transaction.objectStore(name)]))), ended]);
    return result;
  }
}

const byTime = (a, b) => b.time - a.time;

// Copies the page's database to plain JSON and back, with none of the page's own code.
({
  answer: (request) =>
    new Promise((resolve, reject) => {
      request.onsuccess = () => resolve(request.result);
      request.onerror = () => reject(request.error);
    }),

  async encode(value) {
    if (value instanceof Blob) {
      const bytes = new Uint8Array(await value.arrayBuffer());
      return { $: value.constructor.name, name: value.name, type: value.type, base64: btoa(String.fromCharCode(...bytes)) };
    }
    if (value instanceof Float32Array) return { $: "Float32Array", values: [...value] };
    if (value === undefined) return { $: "undefined" };
    if (Array.isArray(value)) return Promise.all(value.map((item) => this.encode(item)));
    if (value === null || typeof value !== "object") return value;
    if (value.constructor !== Object) throw new Error(`cannot encode a ${value.constructor.name}`);
    const entries = Object.entries(value).map(async ([key, item]) => [key, await this.encode(item)]);
    return Object.fromEntries(await Promise.all(entries));
  },

  decode(_, value) {
    if (!value?.$) return value;
    if (value.$ === "undefined") return undefined;
    if (value.$ === "Float32Array") return Float32Array.from(value.values);
    const parts = [Uint8Array.from(atob(value.base64), (letter) => letter.charCodeAt())];
    return value.$ === "File" ? new File(parts, value.name, { type: value.type }) : new Blob(parts, { type: value.type });
  },

  async dump() {
    const database = await this.answer(indexedDB.open("sdfast"));
    const stores = {};
    for (const name of database.objectStoreNames) {
      const store = database.transaction(name).objectStore(name);
      stores[name] = { keyPath: store.keyPath, records: await this.encode(await this.answer(store.getAll())) };
    }
    database.close();
    return JSON.stringify({ version: database.version, stores });
  },

  async load(text) {
    const { version, stores } = JSON.parse(text, this.decode);
    const request = indexedDB.open("sdfast", version);
    request.onupgradeneeded = () => {
      for (const [name, { keyPath, records }] of Object.entries(stores)) {
        const store = request.result.createObjectStore(name, { keyPath });
        for (const record of records) store.put(record);
      }
    };
    (await this.answer(request)).close();
  },
})

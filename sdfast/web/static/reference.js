// The place for a reference picture. Its setting is a small data URL, or null.

import { $ } from "./dom.js";

export function connectReference(form) {
  let reference = null;

  function set(value) {
    reference = value;
    if (value) $("reference-picture").src = value;
    $("reference-picture").hidden = $("remove-reference").hidden = !value;
    $("studio").classList.toggle("referenced", Boolean(value));
  }

  form.attach("reference", { input: $("reference"), get: () => reference, set });
  $("remove-reference").onclick = () => form.set({ reference: null });
  set(null);
}

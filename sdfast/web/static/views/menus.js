// A closed menu takes its next entry at each arrow key, and the first that begins with a letter at that letter. Here
// that would load a model or add a LoRA, and letters take tools. So those keys open the menu, or leave it alone.

const MOVES = /^(Arrow|Page|Home$|End$)/;

export function connectMenus() {
  document.addEventListener("keydown", (event) => {
    const { target, key = "" } = event;
    if (!target.matches("select") || event.ctrlKey || event.metaKey || event.altKey) return;
    if (MOVES.test(key) && target.showPicker) target.showPicker();
    else if (key.trim().length !== 1) return;
    event.preventDefault();
  });
}

// What the lists of sessions and of files share: how they are refreshed and drawn.

import { button } from "./dom.js";
import { restoreFocus } from "./focus.js";

/** Wrap an async function so that it never runs twice at once. Calls that come meanwhile lead to one more run. */
export function oneAtATime(work) {
  let isRunning = false;
  let isDue = false;
  return async () => {
    isDue = true;
    if (isRunning) return;
    isRunning = true;
    try {
      while (isDue) {
        isDue = false;
        await work();
      }
    } finally {
      isRunning = false;
    }
  };
}

/** Show a row for each item. An unchanged item keeps its row, so that a refresh does not swallow a click or the focus. */
export function showRows(list, items, makeRow) {
  const shown = new Map([...list.children].map((row) => [row.dataset.item, row]));
  const rows = items.map((item) => {
    const text = JSON.stringify(item);
    const row = shown.get(text) ?? makeRow(item);
    row.dataset.item = text;
    return row;
  });
  if (rows.length === list.children.length && rows.every((row, place) => row === list.children[place])) return;
  list.replaceChildren(...rows);
  restoreFocus({ isBusy: true });
}

/** Make a button that shows only an icon. `icon` is "rename" or "delete", which style.css draws. */
export function iconButton(icon, label, onClick) {
  return Object.assign(button(`icon ${icon}`, "", onClick), { title: label, ariaLabel: label });
}

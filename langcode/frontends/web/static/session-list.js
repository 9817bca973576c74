// The list of the user's sessions, in the side panel. Each is a link, and can be renamed or deleted.

import { remember, request, requestJson } from "./api.js";
import { byId, confirmed, make } from "./dom.js";
import { iconButton, oneAtATime, showRows } from "./rows.js";
import { addressOf } from "./session.js";

const PAGE_ROWS = 100;

/** Return the time of day for today, and otherwise the date. */
function whenUsed(isoTime) {
  const [time, now] = [new Date(isoTime), new Date()];
  if (time.toDateString() === now.toDateString()) return time.toLocaleTimeString([], { timeStyle: "short" });
  const year = time.getFullYear() === now.getFullYear() ? undefined : "numeric";
  return time.toLocaleDateString([], { day: "numeric", month: "short", year });
}

/** Ask for a title in a dialog. Resolves to null if the user cancels. */
function askForTitle(title) {
  const dialog = byId("rename");
  const input = dialog.querySelector("input");
  [input.value, dialog.returnValue] = [title, ""];
  dialog.querySelector("[type=button]").onclick = () => dialog.close();
  dialog.showModal();
  input.select();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes" ? input.value.trim() : null)));
}

export class SessionList {
  #wanted = PAGE_ROWS;

  /** `attempt` is the function of that name in page.js. */
  constructor(session, attempt) {
    Object.assign(this, { session, attempt });
    byId("more-sessions").addEventListener("click", () => {
      this.#wanted += PAGE_ROWS;
      this.refresh();
    });
  }

  refresh = oneAtATime(async () => {
    const listed = [];
    let hasMore = true;
    while (hasMore && listed.length < this.#wanted) {
      const page = await requestJson("GET", `sessions?limit=${PAGE_ROWS}&offset=${listed.length}`).catch(() => null);
      if (!page) return; // The list stays as it is. The page's status says if the server is lost.
      listed.push(...page);
      hasMore = page.length === PAGE_ROWS;
    }
    const items = listed.map(({ id, title, updated }) => (
      { id, title: title ?? "Untitled", when: whenUsed(updated), isOpen: id === this.session.id }
    ));
    byId("more-sessions").hidden = !hasMore;
    showRows(byId("session-list"), items, (item) => this.#row(item));
    const title = listed.find(({ id }) => id === this.session.id)?.title ?? this.session.state?.title;
    document.title = title ? `${title} · langcode` : "langcode";
  });

  #row({ id, title, when, isOpen }) {
    const link = Object.assign(make("a", "entry", make("span", "", title), make("small", "", when)), { href: addressOf(id), title });
    if (isOpen) link.ariaCurrent = "page";
    const rename = iconButton("rename", `Rename ${title}`, () => this.#rename(id, title));
    return make("li", "row", link, rename, iconButton("delete", `Delete ${title}`, () => this.#delete(id, title)));
  }

  async #rename(id, earlier) {
    const title = await askForTitle(earlier);
    if (title) await this.attempt(() => request("PATCH", `sessions/${id}`, { title }));
    this.refresh();
  }

  async #delete(id, title) {
    const parts = this.session.server.shares_folder ? "cells and variables" : "cells, variables and files";
    const text = `This deletes the session's ${parts}, and cannot be undone. Download what you want to keep first.`;
    if (!(await confirmed(`Delete “${title}”?`, text, "Delete"))) return;
    const isOpen = id === this.session.id;
    await this.attempt(async () => {
      await request("DELETE", `sessions/${id}`);
      remember(`draft:${id}`, "");
      if (isOpen) location.replace(addressOf(null));
    }, "Deleting");
    this.refresh();
  }
}

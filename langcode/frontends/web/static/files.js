// The Files panel. It lists the session's working folder, and uploads, downloads and deletes files.

import { button, byId, confirmed, count, make, save, size } from "./dom.js";
import { iconButton, oneAtATime, showRows } from "./rows.js";

const LISTED = 500;

const address = (path) => `/files/${path.split("/").map(encodeURIComponent).join("/")}`;

function spanOfTime(milliseconds) {
  const [unit, length] = [["day", 8.64e7], ["hour", 3.6e6], ["minute", 6e4]].find(([, each]) => milliseconds >= each) ?? ["second", 1e3];
  return count(Math.floor(milliseconds / length), unit);
}

/** Return a sentence that says whether the server will keep the files, and for how long. */
function retentionNote({ shares_folder, keeps_sessions, retention, idle, session }) {
  if (shares_folder) {
    const undo = session.track_files === false ? " Undo leaves its files as they are, since the server has --no-track-files." : "";
    return `This is the server's own folder, which every session shares.${undo}`;
  }
  if (keeps_sessions && retention) return `The server deletes a session and its files after ${spanOfTime(retention)} without use.`;
  if (keeps_sessions) return "The server keeps these files with the session.";
  const when = idle ? `, or after ${spanOfTime(idle)} without use` : "";
  return `These files are deleted when the server stops${when}. Download what you want to keep.`;
}

export class FilePanel {
  files = [];

  /** `withSession` is the function of that name in page.js. */
  constructor(session, withSession) {
    Object.assign(this, { session, withSession });
    byId("add").addEventListener("click", () => byId("chooser").click());
    byId("chooser").addEventListener("change", ({ target }) => {
      this.#upload([...target.files]);
      target.value = "";
    });
    for (const type of ["dragover", "dragleave", "drop"]) addEventListener(type, (event) => this.#drag(event));
  }

  refresh = oneAtATime(async () => {
    try {
      this.files = this.session.state ? await (await this.session.request("GET", "/files")).json() : [];
      this.#draw(this.files.length > LISTED ? `And ${count(this.files.length - LISTED, "more file")}.` : "");
    } catch (error) {
      if (error.status === 422) this.#draw(error.message);
    }
  });

  #draw(note) {
    const { server } = this.session;
    const items = [...this.files.slice(0, LISTED), ...(note ? [{ note }] : [])];
    showRows(byId("file-list"), items, (item) => (item.note ? make("li", "remark", item.note) : this.#row(item)));
    byId("fate").textContent = server ? retentionNote(server) : "";
    byId("fate").className = this.files.length && !server.shares_folder && !server.keeps_sessions ? "warning" : "remark";
  }

  #row({ path, size: bytes }) {
    const entry = button("entry file", make("span", "", path), () => this.#download(path));
    entry.title = `Download ${path}`;
    entry.append(make("small", "", size(bytes)));
    return make("li", "row", entry, iconButton("delete", `Delete ${path}`, () => this.#delete(path)));
  }

  async #delete(path) {
    if (!(await confirmed(`Delete ${path}?`, "Undo does not bring back a file that you delete here.", "Delete"))) return;
    this.withSession(async () => {
      this.#refuseWhileBusy();
      await this.session.request("DELETE", address(path));
    }, "Deleting");
  }

  #download(path) {
    this.withSession(async () => {
      this.#refuseWhileBusy();
      save(await (await this.session.request("GET", address(path))).blob(), path.split("/").at(-1));
    });
  }

  #drag(event) {
    if (!event.dataTransfer?.types.includes("Files")) return;
    event.preventDefault();
    // dragleave also fires when the pointer moves between elements. It has left the window only if relatedTarget is null.
    document.body.classList.toggle("dragging", event.type === "dragover" || (event.type === "dragleave" && event.relatedTarget !== null));
    if (event.type !== "drop") return;
    const folder = [...event.dataTransfer.items].map((item) => item.webkitGetAsEntry()).find((entry) => entry?.isDirectory);
    this.#upload([...event.dataTransfer.files], folder?.name);
  }

  #upload(files, folder) {
    this.withSession(async () => {
      const limit = this.session.server.file_bytes;
      const large = files.find((file) => file.size > limit);
      if (folder) throw new Error(`${folder} is a folder. Drop the files that are in it, or a zip of it.`);
      if (large) throw new Error(`${large.name} is ${size(large.size)}, and the server's limit for a file is ${size(limit)}.`);
      this.#refuseWhileBusy();
      for (const file of files) {
        const exists = this.files.some(({ path }) => path === file.name);
        if (exists && !(await confirmed(`Replace ${file.name}?`, "The working folder already has a file with this name.", "Replace"))) continue;
        const row = byId("file-list").appendChild(make("li", "remark", `Uploading ${file.name}…`));
        await this.session.request("PUT", address(file.name), file).finally(() => row.remove());
      }
    }, "Uploading");
  }

  /** Files are transferred by the kernel. While it is busy the request would wait, and the page's buttons would stay disabled. */
  #refuseWhileBusy() {
    if (this.session.state.busy) throw new Error("Files cannot be uploaded, downloaded or deleted while code is running. Wait for it to end, or stop it.");
  }
}

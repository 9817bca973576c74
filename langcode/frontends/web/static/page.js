// The page's entry point. It connects the buttons and the editor to the session (session.js), and passes the session's
// events to the feed (feed.js), which shows them as cards (cards.js). A checkpoint is taken before each step, for Undo.

import { recall, remember } from "./api.js";
import { button, byId, confirmed, make, save } from "./dom.js";
import { Editor } from "./editor.js";
import { EXAMPLES } from "./examples.js";
import { Feed } from "./feed.js";
import { FilePanel } from "./files.js";
import { restoreFocus } from "./focus.js";
import { SessionList } from "./session-list.js";
import { KEPT_CHECKPOINTS, Session } from "./session.js";

const PLACEHOLDERS = {
  code: "Python to run",
  run: "What should the code do?",
  chat: "What would you like to know?",
};
const DRAFT_CHARS = 1_000_000;
const ENDINGS = ["cell_finished", "run_finished", "failed"];
const FILE_EVENTS = [...ENDINGS, "file_uploaded", "file_deleted", "restored", "preview_closed", "session_closed"];
const LIST_EVENTS = [...ENDINGS, "cell_started", "preview_started", "question_started", "file_uploaded", "session_closed"];

const editor = new Editor(byId("editor"), {
  onSubmit: () => run(),
  onLeave: () => byId("modes").querySelector(":checked").focus(),
  onChange: keepDraft,
});
const feed = new Feed(byId("feed"), { edit, undo, closePreview, forcePreview });
const session = new Session({ onEvent, onChange: refresh, onError: showError, onReconnect });
const filePanel = new FilePanel(session, withSession);
const sessionList = new SessionList(session, attempt);
/** A label, such as "Uploading", for each action in progress. The status shows the first. */
const waits = [];
/** Whether to keep the feed scrolled to its end as output arrives. */
let followsEnd = true;
/** The name under which the editor's text was last stored. Each session has its own draft. */
let draftName = nameOfDraft();

function onEvent(event) {
  feed.add(event);
  if (FILE_EVENTS.includes(event.type)) filePanel.refresh();
  if (LIST_EVENTS.includes(event.type)) sessionList.refresh();
  if (event.type !== "execution_event" && event.type !== "model_text") refresh();
}

/**
 * Return whether to fetch all events again. If a step was running, the server may have been killed and have lost the
 * end of its output, so the feed is rebuilt from what the server still has.
 */
function onReconnect() {
  if (!feed.running) return false;
  feed.clear();
  return true;
}

function status() {
  if (session.connectionProblem) return ["lost", "Disconnected"];
  if (feed.running) return ["running", "Running"];
  if (waits.length) return ["waiting", waits[0]];
  if (session.isParked) return ["waiting", "Saved"];
  return session.state || (session.server && !session.id) ? ["ready", "Ready"] : ["waiting", "Not connected"];
}

/** Return whether the Undo button can do anything, and a sentence that says what, or why not. */
function undoOffer() {
  const step = feed.live.at(-1);
  if (feed.openPreview) return [true, "Discard the preview"];
  if (!step) return [false, "There is nothing to undo"];
  if (session.state?.checkpoints.includes(step.checkpoint)) return [true, "Undo the last step's changes to variables and files"];
  if (step.checkpoint === null) return [false, "No checkpoint was taken before the last step"];
  return [false, `Undo goes back up to ${KEPT_CHECKPOINTS} steps, and not past a time when the session was saved to disk`];
}

/** Bring the status and the buttons up to date. */
function refresh() {
  const isOpen = session.state !== null && !session.connectionProblem;
  const isBusy = waits.length > 0 || feed.running !== null || session.connectionProblem !== null;
  [byId("status").dataset.state, byId("status").textContent] = status();
  byId("loss").hidden = !session.connectionProblem;
  byId("loss").firstChild.textContent = session.connectionProblem;
  if (session.connectionProblem) feed.cutShort("Connection lost");
  byId("welcome").hidden = byId("feed").querySelector(".card, .divider button") !== null;
  byId("stop").hidden = !feed.running || !isOpen;
  byId("run").disabled = byId("preview").disabled = isBusy;
  byId("restart").disabled = byId("notebook").disabled = waits.length > 0 || !isOpen;
  const [canUndo, aboutUndo] = undoOffer();
  Object.assign(byId("undo"), { disabled: isBusy || !canUndo, title: aboutUndo });
  feed.offerUndo(isBusy ? [] : session.state?.checkpoints ?? []);
  if (draftName !== nameOfDraft()) keepDraft();
  restoreFocus({ isBusy: waits.length > 0 });
}

/** Show an error, or ask for the token if that is what the server refused. */
function showError(error) {
  if (error.status !== 401) return Object.assign(byId("problem"), { hidden: false, textContent: error.message });
  byId("refused").hidden = !recall("token");
  byId("login").showModal();
}

/** Run `work`. The status shows `label` meanwhile, and any error is shown afterwards. */
async function attempt(work, label = "Working") {
  waits.push(label);
  byId("problem").hidden = true;
  refresh();
  try {
    await work();
  } catch (error) {
    showError(error);
  }
  waits.splice(waits.indexOf(label), 1);
  refresh();
}

/** Like `attempt`, for work that needs an open session. */
function withSession(work, label) {
  return attempt(() => session.open().then(work), label);
}

/** Take the checkpoint that the next step can be undone to. */
async function checkpoint() {
  feed.checkpointProblem = await session.checkpoint(feed.live.map((step) => step.checkpoint));
}

function mode() {
  return byId("modes").querySelector(":checked").value;
}

function run(route = mode() === "code" ? "/cells" : "/questions") {
  const { text } = editor;
  const body = { "/cells": { code: text, changes: true }, "/preview": { code: text } }[route] ?? { question: text, mode: mode() };
  if (!text.trim() || byId("run").disabled) return;
  followsEnd = true;
  withSession(async () => {
    if (route !== "/preview") await checkpoint();
    await session.send(route, body);
    if (editor.text === text) editor.text = "";
    editor.view.focus();
  });
}

async function forcePreview(code) {
  const text = "The code's network connections and tool calls will really happen. Discarding the preview will not undo them.";
  if (!(await confirmed("Run it anyway?", text, "Run it")) || byId("run").disabled) return;
  followsEnd = true;
  withSession(() => session.send("/preview", { code, force: true }));
}

/** A preview becomes a step only if it is kept, so its checkpoint is taken then. */
function closePreview(commit) {
  if (waits.length) return;
  withSession(async () => {
    if (!commit) return session.request("DELETE", "/preview");
    await checkpoint();
    await session.send("/preview/commit");
  });
}

function stop() {
  withSession(() => session.send("/stop"));
}

function undoLast() {
  const preview = feed.openPreview;
  if (!preview) return undo(feed.live.at(-1));
  if (preview.hasRun) closePreview(false);
  else feed.closePreview(false);
  if (!editor.text) edit(preview.text, preview.mode);
  refresh();
}

function undo(step) {
  withSession(async () => {
    await session.send(`/checkpoints/${step.checkpoint}/restore`);
    if (step.checkpointProblem) feed.warn([`Files were not put back. ${step.checkpointProblem}`]);
    if (step.text && !editor.text) edit(step.text, step.mode);
  });
}

async function restart() {
  const text = "This clears the variables and the agent's conversation. Your files are kept, and you can undo the restart.";
  if (!(await confirmed("Restart the kernel?", text, "Restart"))) return;
  withSession(async () => {
    await session.send("/stop");
    while (feed.running && !session.connectionProblem) await new Promise(requestAnimationFrame);
    await checkpoint();
    await session.send("/restart");
  });
}

/** On a narrow screen, the side panel lies over the feed, and only while it is asked for. */
function showSide(isShown) {
  byId("show-side").ariaExpanded = document.body.classList.toggle("shows-side", isShown);
}

function setMode(name) {
  byId("modes").querySelector(`[value=${name}]`).checked = true;
  byId("preview").hidden = name !== "code";
  editor.setKind(name === "code", PLACEHOLDERS[name]);
}

function edit(text, name) {
  setMode(name);
  editor.text = text;
  editor.view.focus();
}

function nameOfDraft() {
  return session.id ? `draft:${session.id}` : "draft";
}

function keepDraft() {
  remember("mode", mode());
  if (draftName !== nameOfDraft()) remember(draftName, "");
  remember((draftName = nameOfDraft()), editor.text.length > DRAFT_CHARS ? "" : editor.text);
}

/**
 * Store any token in the address, remove it from there, and connect to the server.
 * The token is after #, which is never sent to a server.
 */
function connect() {
  if (location.hash.startsWith("#token=")) {
    remember("token", location.hash.slice("#token=".length));
    history.replaceState(null, "", location.pathname + location.search);
    byId("login").close();
  }
  // The list is shown even if this tab's session cannot be opened, so that the user can open or delete another.
  attempt(() => session.connect().finally(() => [filePanel, sessionList].forEach((each) => each.refresh())), "Starting");
}

byId("run").addEventListener("click", () => run());
byId("preview").addEventListener("click", () => run("/preview"));
// Ignore the second click of a double click. It would stop the cell that the first had just run, or undo a second step.
byId("stop").addEventListener("click", ({ detail }) => detail < 2 && stop());
byId("undo").addEventListener("click", ({ detail }) => detail < 2 && undoLast());
byId("restart").addEventListener("click", restart);
byId("show-side").addEventListener("click", () => showSide(byId("show-side").ariaExpanded !== "true"));
for (const part of document.querySelectorAll("main, .dock")) part.addEventListener("pointerdown", () => showSide(false));
byId("notebook").addEventListener("click", () => {
  withSession(async () => save(await (await session.request("GET", "/notebook")).blob(), "session.ipynb"));
});
byId("modes").addEventListener("change", ({ target }) => {
  setMode(target.value);
  keepDraft();
});
byId("login").addEventListener("submit", ({ target }) => {
  // The user may paste the whole address that the server printed.
  remember("token", target.elements.token.value.trim().replace(/^.*#token=/, ""));
  target.reset();
  connect();
});
addEventListener("hashchange", connect);
addEventListener("keydown", ({ key, ctrlKey, metaKey }) => {
  if (key === "." && (ctrlKey || metaKey) && feed.running) stop();
});
document.addEventListener("visibilitychange", () => (document.hidden ? session.pause() : session.listen()));
// Another tab may have added, renamed or deleted a session.
addEventListener("focus", () => session.server && sessionList.refresh());

const scroller = byId("scroller");
let lastTop = 0;
// Stop following the end when the user scrolls up. Removing old output also scrolls the view up, so a scroll counts only
// if the user has just used the mouse, the keyboard or the touch screen.
let touchedAt = -Infinity;
const noteTouch = () => { touchedAt = performance.now(); };
for (const kind of ["wheel", "touchmove", "pointerdown", "focusin"]) scroller.addEventListener(kind, noteTouch, { passive: true });
addEventListener("keydown", ({ key }) => ["PageUp", "ArrowUp", "Home", " "].includes(key) && noteTouch());
scroller.addEventListener("scroll", () => {
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  followsEnd = isAtEnd || (followsEnd && (scroller.scrollTop >= lastTop || performance.now() - touchedAt > 2000));
  lastTop = scroller.scrollTop;
});
// A user who unfolds something wants to read it, so do not scroll away from it.
byId("feed").addEventListener("click", ({ target }) => {
  if (target.closest("summary")) followsEnd = false;
});
const follower = new ResizeObserver(() => {
  if (followsEnd && byId("welcome").hidden) scroller.scrollTop = scroller.scrollHeight;
});
follower.observe(byId("feed"));
follower.observe(scroller);

for (const { title, about, text, mode: name } of EXAMPLES) {
  const example = button("example", make("b", "", title), () => (text ? edit(text, name) : byId("chooser").click()));
  example.append(make("span", "", about));
  byId("examples").append(example);
}
edit(recall(draftName) ?? "", recall("mode") ?? "code");
connect();

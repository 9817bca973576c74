// The controls.

import { Connection } from "./connection.js";
import { button, make } from "./dom.js";
import { Editor } from "./editor.js";
import { EXAMPLES } from "./examples.js";
import { Feed } from "./feed.js";

const PLACEHOLDERS = {
  code: "Python to run",
  run: "What should the code do?",
  chat: "What would you like to know?",
};

const byId = (id) => document.getElementById(id);
const editor = new Editor(byId("editor"), run);
const feed = new Feed(byId("feed"), { edit, undo });
const connection = new Connection((event) => {
  feed.add(event);
  if (event.type !== "execution_event" && event.type !== "model_text") refresh();
}, refresh);
let isWaiting = false;
let whyNoUndo;
let followsEnd = true;

function refresh() {
  const isBusy = isWaiting || feed.running !== null;
  const [state, label] = connection.isLost ? ["lost", "Reconnecting"]
    : feed.running ? ["running", "Running"]
    : connection.state ? ["ready", "Ready"]
    : isWaiting ? ["waiting", "Starting"] : ["waiting", "No session"];
  byId("status").dataset.state = state;
  byId("status").textContent = label;
  byId("welcome").hidden = byId("feed").hasChildNodes();
  byId("stop").hidden = !feed.running;
  byId("run").hidden = Boolean(feed.running);
  byId("run").disabled = isBusy;
  byId("restart").disabled = isWaiting || !connection.state;
  feed.offerUndo(isBusy ? [] : connection.state?.checkpoints ?? []);
  byId("undo").disabled = feed.live.at(-1)?.rewind.hidden ?? true;
  byId("undo").title = (byId("undo").disabled && whyNoUndo) || "Put the kernel back as it was before the last step";
}

async function attempt(work) {
  isWaiting = true;
  byId("problem").hidden = true;
  refresh();
  try {
    await connection.open();
    await work?.();
  } catch (error) {
    if (error.status === 401) byId("login").showModal();
    else Object.assign(byId("problem"), { hidden: false, textContent: error.message });
  }
  isWaiting = false;
  refresh();
}

function run() {
  const { text } = editor;
  const mode = byId("modes").querySelector(":checked").value;
  if (!text.trim() || isWaiting || feed.running) return;
  followsEnd = true;
  attempt(async () => {
    whyNoUndo = await connection.checkpoint();
    await (mode === "code" ? connection.send("cells", { code: text }) : connection.send("questions", { question: text, mode }));
    if (editor.text === text) editor.text = "";
    editor.input.focus();
  });
}

function stop() {
  attempt(() => connection.send("stop"));
}

function undo(card) {
  attempt(async () => {
    await connection.send(`checkpoints/${card.checkpoint}/restore`);
    if (!editor.text) edit(card.text, card.mode);
  });
}

function setMode(mode) {
  byId("modes").querySelector(`[value=${mode}]`).checked = true;
  editor.setKind(mode === "code", PLACEHOLDERS[mode]);
}

function edit(text, mode) {
  setMode(mode);
  editor.text = text;
  editor.input.focus();
}

/** The token comes in the fragment, which no server or log sees, and is then taken out of the address. */
function connect() {
  if (location.hash.startsWith("#token=")) {
    connection.token = location.hash.slice("#token=".length);
    history.replaceState(null, "", location.pathname + location.search);
    byId("login").close();
  }
  if (connection.hasToken) attempt();
  else byId("login").showModal();
}

byId("run").addEventListener("click", run);
byId("stop").addEventListener("click", stop);
byId("undo").addEventListener("click", () => undo(feed.live.at(-1)));
byId("restart").addEventListener("click", () => attempt(() => connection.send("restart")));
byId("modes").addEventListener("change", ({ target }) => setMode(target.value));
byId("login").addEventListener("submit", ({ target }) => {
  connection.token = target.elements.token.value.trim();
  target.reset();
  connect();
});
addEventListener("hashchange", connect);
addEventListener("keydown", ({ key }) => {
  if (key !== "Escape") return;
  if (feed.running) stop();
  else if (document.activeElement === editor.input) byId("modes").querySelector(":checked").focus();
});
document.addEventListener("visibilitychange", () => (document.hidden ? connection.pause() : connection.listen()));

const scroller = byId("scroller");
let lastTop = 0;
scroller.addEventListener("scroll", () => {
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  followsEnd = isAtEnd || (followsEnd && scroller.scrollTop >= lastTop);
  lastTop = scroller.scrollTop;
});
// Someone who unfolds an attempt wants to read it, and not to be carried to the end.
byId("feed").addEventListener("click", ({ target }) => {
  if (target.closest("summary")) followsEnd = false;
});
new ResizeObserver(() => {
  if (followsEnd) scroller.scrollTop = scroller.scrollHeight;
}).observe(byId("feed"));

for (const { title, about, text, mode } of EXAMPLES) {
  const example = button("example", make("b", "", title), () => edit(text, mode));
  example.append(make("span", "", about));
  byId("examples").append(example);
}
setMode("code");
connect();

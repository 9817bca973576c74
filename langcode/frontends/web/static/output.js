// One cell's output. A kernel's markup and scripts go only into sandboxed frames, and its pictures into <img>.

import { count, make } from "./dom.js";
import { Terminal } from "./terminal.js";

const MAX_BLOCKS = 200;
const MAX_CHARS = 100_000;
const MAX_FRAME_PIXELS = 20_000;
const IN_SIGHT_MS = 80;

/** What shows each display id, in any cell. */
const displays = new Map();

addEventListener("message", ({ source, data }) => {
  const frame = [...document.querySelectorAll("iframe")].find((each) => each.contentWindow === source);
  if (!frame || !Number.isFinite(data?.height)) return;
  frame.style.height = `${Math.min(Math.ceil(data.height), MAX_FRAME_PIXELS)}px`;
  frame.parentNode.style.flexBasis = Number.isFinite(data.width) ? `${Math.ceil(data.width)}px` : "";
});

/** What each block's frame is to show. */
const contents = new WeakMap();
const timers = new WeakMap();

// A frame is costly, so a block gets one only once it has stayed in sight. Those of a flood never do.
const sightings = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    clearTimeout(timers.get(target));
    if (isIntersecting) timers.set(target, setTimeout(() => addFrame(target), IN_SIGHT_MS));
  }
}, { root: document.querySelector("main"), rootMargin: "300px" });

function addFrame(block) {
  sightings.unobserve(block);
  if (!block.isConnected || !block.matches(".framed:empty")) return;
  const frame = Object.assign(make("iframe"), { sandbox: "allow-scripts", src: "static/frame.html", title: "HTML output" });
  frame.onload = () => frame.contentWindow.postMessage(contents.get(block), "*");
  block.append(frame);
}

function fillFrame(block, content) {
  contents.set(block, content);
  block.classList.add("framed");
  const frame = block.querySelector("iframe");
  if (frame) return frame.contentWindow?.postMessage(content, "*");
  block.replaceChildren();
  sightings.observe(block);
}

function picture({ content_type, content_format, content, data, metadata }) {
  const type = content_type === "image" ? content_format.replace("base64.", "image/") : "image/svg+xml";
  const src = content_type === "image" ? `data:${type};base64,${content}` : `data:${type},${encodeURIComponent(data[type])}`;
  const image = Object.assign(make("img"), { src, alt: String(data["text/plain"] ?? "Image") });
  if (metadata[type]?.width) image.width = metadata[type].width;
  return image;
}

function clipped(text) {
  return text.length > MAX_CHARS ? `${text.slice(0, MAX_CHARS)}\n[the rest is not shown]` : text;
}

function fill(block, event) {
  block.className = "block";
  if (event.content_format === "html") return fillFrame(block, { html: event.content });
  if (event.content_format === "javascript") return fillFrame(block, { script: event.content });
  block.style.flexBasis = "";
  const isPicture = event.content_type === "image" || typeof event.data["image/svg+xml"] === "string";
  block.classList.toggle("picture", isPicture);
  block.replaceChildren(isPicture ? picture(event) : make("pre", "value", clipped(event.content)));
}

export class Output {
  element = make("div", "output");
  #terminal = null;
  #isClearDue = false;
  #note = make("div", "omitted");
  #dropped = 0;

  add(event) {
    const earlier = (displays.get(event.display_id) ?? []).filter((block) => block.isConnected);
    for (const block of earlier) fill(block, event);
    if (event.msg_type === "update_display_data") return;
    if (event.msg_type === "clear_output" && event.metadata.wait) {
      this.#isClearDue = true;
      return;
    }
    if (event.msg_type === "clear_output" || this.#isClearDue) this.#clear();
    if (event.metadata.note) {
      this.#append(make("p", "remark", event.content.trim().slice(1, -1)));
    } else if (event.msg_type === "stream") {
      const terminal = this.#terminal ?? new Terminal();
      if (!this.#terminal) this.#append(terminal.element);
      this.#terminal = terminal;
      terminal.write(event.content, event.stream);
    } else if (event.msg_type === "error") {
      this.#append(make("pre", "traceback", clipped(event.content)));
    } else if (event.msg_type !== "clear_output") {
      const block = make("div");
      fill(block, event);
      this.#append(block);
      if (event.display_id) displays.set(event.display_id, [...earlier, block]);
    }
  }

  #clear() {
    this.element.replaceChildren();
    this.#terminal = null;
    this.#isClearDue = false;
    this.#dropped = 0;
  }

  #append(block) {
    this.#terminal = null;
    this.element.append(block);
    if (this.element.childElementCount <= MAX_BLOCKS) return;
    this.element.prepend(this.#note);
    this.#note.nextSibling.remove();
    this.#note.textContent = `${count(++this.#dropped, "earlier output")} not shown`;
  }
}

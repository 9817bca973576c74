// Sandboxed frames, where a kernel's HTML, scripts and charts are shown. frame.html is their other half.

import { request } from "./api.js";
import { make } from "./dom.js";

const MAX_FRAME_PIXELS = 20_000;
const IN_SIGHT_MS = 80;

/** What each block's frame is to show. */
const contents = new WeakMap();
const timers = new WeakMap();
/** For each frame that has been asked for a picture of its chart, what takes the answer. */
const takers = new WeakMap();
/** A frame can fetch nothing, so it is sent the source of its chart library. */
const libraries = new Map();

addEventListener("message", ({ source, data }) => {
  const frame = [...document.querySelectorAll("iframe")].find((each) => each.contentWindow === source);
  if (!frame) return;
  if (typeof data?.picture === "string") {
    takers.get(frame)?.(data.picture);
    takers.delete(frame);
  } else if (Number.isFinite(data?.height)) {
    frame.style.height = `${Math.min(Math.ceil(data.height), MAX_FRAME_PIXELS)}px`;
    frame.parentNode.style.flexBasis = Number.isFinite(data.width) ? `${Math.ceil(data.width)}px` : "";
  }
});

// A frame is costly, so a block gets one only once it has stayed in sight. Those of a flood never do.
const sightings = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    clearTimeout(timers.get(target));
    if (isIntersecting) timers.set(target, setTimeout(() => addFrame(target), IN_SIGHT_MS));
  }
}, { root: document.querySelector("main"), rootMargin: "300px" });

function addFrame(block) {
  sightings.unobserve(block);
  if (!block.isConnected || !block.matches(".framed") || block.querySelector("iframe")) return;
  const frame = Object.assign(make("iframe"), { sandbox: "allow-scripts", src: "static/frame.html", title: "Output" });
  frame.onload = () => send(frame);
  block.prepend(frame);
}

async function send(frame) {
  const content = contents.get(frame.parentNode);
  const { library } = content;
  try {
    if (library && !libraries.has(library)) {
      frame.contentWindow?.postMessage({ html: "Drawing the chart…" }, "*");
      libraries.set(library, request("GET", `static/vendor/${library}.js`).then((response) => response.text()));
    }
    frame.contentWindow?.postMessage({ ...content, source: await libraries.get(library) }, "*");
  } catch (error) {
    libraries.delete(library);
    frame.contentWindow?.postMessage({ problem: `This chart cannot be drawn. ${error.message}` }, "*");
  }
}

/** `content` has `html`, or `script`, or a chart's `library` and `spec`. */
export function showInFrame(block, content) {
  contents.set(block, content);
  block.classList.add("framed");
  const frame = block.querySelector("iframe");
  for (const child of [...block.childNodes]) if (child !== frame) child.remove();
  if (frame) send(frame);
  else sightings.observe(block);
}

/** Resolves to a PNG of the block's chart, in base64. */
export function pictureOfChart(block) {
  const frame = block.querySelector("iframe");
  return new Promise((resolve) => {
    takers.set(frame, (url) => resolve(url.slice(url.indexOf(",") + 1)));
    frame.contentWindow.postMessage({ wantsPicture: true }, "*");
  });
}

// Shows a kernel's HTML, scripts and charts in sandboxed frames. Each frame loads frame.html, and is sent its content.
// A block is the element, in a cell's output, that holds one frame.

import { request } from "./api.js";
import { make } from "./dom.js";

const MAX_FRAME_PIXELS = 20_000;
const IN_SIGHT_MS = 80;

/** For each block, the content that its frame should show. */
const contents = new WeakMap();
const timers = new WeakMap();
/** For each frame that has been asked for a PNG of its chart, the function to call with the answer. */
const pictureCallbacks = new WeakMap();
/** The source of each chart library, as a promise. A frame has no network, so the page fetches it and sends it in. */
const libraries = new Map();

addEventListener("message", ({ source, data }) => {
  const frame = [...document.querySelectorAll("iframe")].find((each) => each.contentWindow === source);
  if (!frame) return;
  if (typeof data?.picture === "string") {
    pictureCallbacks.get(frame)?.(data.picture);
    pictureCallbacks.delete(frame);
  } else if (Number.isFinite(data?.height)) {
    frame.style.height = `${Math.min(Math.ceil(data.height), MAX_FRAME_PIXELS)}px`;
    frame.parentNode.style.flexBasis = Number.isFinite(data.width) ? `${Math.ceil(data.width)}px` : "";
  }
});

// A frame is costly, so a block gets one only after it has been on screen for a moment. When a cell displays hundreds of
// outputs, most scroll past too quickly to get one.
const visibility = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    clearTimeout(timers.get(target));
    if (isIntersecting) timers.set(target, setTimeout(() => addFrame(target), IN_SIGHT_MS));
  }
}, { root: document.querySelector("main"), rootMargin: "300px" });

function addFrame(block) {
  visibility.unobserve(block);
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

/** Show `content` in the block's frame. It is `{html}`, `{script}`, or for a chart `{library, spec}`. */
export function showInFrame(block, content) {
  contents.set(block, content);
  block.classList.add("framed");
  const frame = block.querySelector("iframe");
  for (const child of [...block.childNodes]) if (child !== frame) child.remove();
  if (frame) send(frame);
  else visibility.observe(block);
}

/** Resolves to a PNG of the block's chart, in base64. */
export function pictureOfChart(block) {
  const frame = block.querySelector("iframe");
  return new Promise((resolve) => {
    pictureCallbacks.set(frame, (url) => resolve(url.slice(url.indexOf(",") + 1)));
    frame.contentWindow.postMessage({ wantsPicture: true }, "*");
  });
}

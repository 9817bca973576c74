// Helpers for making elements, dialogs and downloads, and for formatting numbers.

export const byId = (id) => document.getElementById(id);

/** Make an element. Strings among the children become text nodes, and are never parsed as markup. */
export function make(tag, className = "", ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

export function button(className, label, onClick) {
  const element = make("button", className, label);
  element.addEventListener("click", onClick);
  return element;
}

export function copyButton(text) {
  const element = button("quiet", "Copy", () => {
    // navigator.clipboard does not exist on a page that is served over plain HTTP.
    addEventListener("copy", (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    }, { once: true });
    element.textContent = document.execCommand("copy") ? "Copied" : "Not copied";
    setTimeout(() => (element.textContent = "Copy"), 1500);
  });
  return element;
}

/** Make a warning box with a line for each sentence. Returns "" if there are no sentences. */
export function warning(sentences = []) {
  return sentences.length ? make("p", "warning", sentences.join("\n")) : "";
}

/** Hand a blob to the browser as a download. */
export function save(blob, name) {
  const href = URL.createObjectURL(new Blob([blob], { type: "application/octet-stream" }));
  Object.assign(make("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Ask a question in a dialog. Resolves to true if the user pressed the button labelled `action`. */
export function confirmed(title, text, action) {
  const dialog = byId("confirm");
  dialog.querySelector("h2").textContent = title;
  dialog.querySelector("p").textContent = text;
  dialog.querySelector("[value=yes]").textContent = action;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}

/** Format a count, such as "1 file" or "1,200 files". */
export function count(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}

export function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log10(bytes || 1) / 3));
  return `${Number((bytes / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB"][power]}`;
}

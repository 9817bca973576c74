// A browser drops the focus when the focused control is removed, hidden or disabled, and a keyboard user then has to
// start again from the top of the page. This module puts the focus back.

/** The button or link that the keyboard is on. It is null for a mouse or a finger, which would not want the editor opened. */
let control = null;

addEventListener("focusin", ({ target }) => (control = target.matches(":is(button, a):focus-visible") ? target : null));
addEventListener("pointerdown", () => (control = null));

/** Return a dropped focus to its control, or else to the editor. While `isBusy`, wait for a disabled control to come back. */
export function restoreFocus({ isBusy = false } = {}) {
  if (!control || !document.hasFocus() || ![document.body, control].includes(document.activeElement)) return;
  if (control.checkVisibility() && !control.disabled) control.focus({ preventScroll: true });
  else if (!isBusy || !control.checkVisibility()) document.querySelector(".cm-content").focus();
}

// Requests to the server, and what this browser remembers between visits.

// Two apps may be mounted on one origin.
const key = (name) => `langcode:${location.pathname}:${name}`;

/** This tab's own value, or in a new tab the one that was stored last. */
export function recall(name) {
  return sessionStorage.getItem(key(name)) ?? localStorage.getItem(key(name));
}

export function remember(name, value) {
  for (const storage of [sessionStorage, localStorage]) storage.setItem(key(name), value);
}

/** `status` is 0 if there was no answer. */
export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** `body` is a blob, or else is sent as JSON. Throws a `Refusal` unless the server agrees. */
export async function request(method, path, body) {
  const headers = { Authorization: `Bearer ${(recall("token") ?? "").replace(/[^!-~]/g, "?")}` };
  if (body && !(body instanceof Blob)) [headers["Content-Type"], body] = ["application/json", JSON.stringify(body)];
  const response = await fetch(path, { method, headers, body }).catch(() => {
    throw new Refusal(0, "The server cannot be reached.");
  });
  if (response.ok) return response;
  const detail = response.status === 413 ? "This is more than the server takes at once."
    : (await response.json().catch(() => ({}))).detail;
  throw new Refusal(response.status, detail ?? `The server answered with status ${response.status}.`);
}

export async function requestJson(method, path, body) {
  return (await request(method, path, body)).json();
}

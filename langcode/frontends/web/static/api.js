// Sends requests to the server, and stores the token and the drafts between visits.

// The key includes the path, because two langcode apps may be mounted on one origin and would share storage.
const key = (name) => `langcode:${location.pathname}:${name}`;

/** Read a value that this tab stored. A new tab gets the value that any tab stored last. */
export function recall(name) {
  return sessionStorage.getItem(key(name)) ?? localStorage.getItem(key(name));
}

/** Store a value. An empty one is removed. */
export function remember(name, value) {
  for (const storage of [sessionStorage, localStorage]) {
    if (value) storage.setItem(key(name), value);
    else storage.removeItem(key(name));
  }
}

/** A request failed. `status` is the HTTP status, or 0 if the server did not answer. */
export class RequestError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** Send a request with the token. A `body` that is not a blob is sent as JSON. Throws a `RequestError` if it fails. */
export async function request(method, path, body) {
  // Without a token, the server may know the user by a cookie.
  const token = recall("token")?.replace(/[^!-~]/g, "?");
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  if (body && !(body instanceof Blob)) {
    headers["Content-Type"] = "application/json";
    body = JSON.stringify(body);
  }
  const response = await fetch(path, { method, headers, body }).catch(() => {
    throw new RequestError(0, "The server cannot be reached.");
  });
  if (response.ok) return response;
  const detail = response.status === 413 ? "This is more than the server takes in one request. Send less at a time."
    : (await response.json().catch(() => ({}))).detail;
  throw new RequestError(response.status, detail ?? `The server answered with status ${response.status}.`);
}

export async function requestJson(method, path, body) {
  return (await request(method, path, body)).json();
}

// Requests to the service, with the access token.

const TOKEN_KEY = "crowd-yolo-token";
const TIMEOUT_MS = 3000;

export class HttpError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export function getToken() {
  return localStorage.getItem(TOKEN_KEY);
}

export function setToken(token) {
  localStorage.setItem(TOKEN_KEY, token);
}

/** Resolves to the response, or rejects with an HttpError, a network error or a timeout. */
export async function sendRequest(path, { method = "GET", body, timeoutMs = TIMEOUT_MS } = {}) {
  const headers = {};
  if (getToken()) headers.Authorization = `Bearer ${getToken()}`;
  if (body) headers["Content-Type"] = "application/json";
  const signal = Number.isFinite(timeoutMs) ? AbortSignal.timeout(timeoutMs) : null;
  const response = await fetch(path, { method, headers, body: body && JSON.stringify(body), signal });
  if (response.ok) return response;
  const details = await response.json().catch(() => ({}));
  throw new HttpError(response.status, details.error ?? response.statusText);
}

export async function fetchJson(path, options) {
  return (await sendRequest(path, options)).json();
}

/** A link cannot carry the token, so files are fetched and then used through an object URL. */
export async function fetchObjectUrl(path, timeoutMs) {
  const response = await sendRequest(path, { timeoutMs });
  return { url: URL.createObjectURL(await response.blob()), headers: response.headers };
}

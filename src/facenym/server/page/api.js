// Requests to the service, and the messages of their failures.

export const session = { roles: [] };

// An error whose message is written for the user. `status` is that of the response, or 0 if there was none.
export class UserError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
    this.isTransient = [0, 429, 502, 503, 504].includes(status);
  }
}

const UNREACHABLE_MESSAGE = "facenym cannot be reached; check that it is still running, then try again";
const STATUS_MESSAGES = { 401: "this key is no longer valid; sign in again", 413: "the files are too large for this service" };

// Return a sentence for `error`. The text of a browser's own exception goes to the console only.
export function describeError(error) {
  if (!(error instanceof UserError)) console.error(error);
  const message = error instanceof UserError ? error.message : "something went wrong in this page; reload it and try again";
  const text = message.replace(/^upload(\.\w+)?: /, "").replace("set allow_no_face", "allow files in which no face is found");
  return text.replace(/^(?!facenym|\S+\.\w+:)./, (letter) => letter.toUpperCase()).replace(/(?<![.?])$/, ".");
}

function createResponseError(status, text) {
  let detail;
  try {
    ({ detail } = JSON.parse(text));
  } catch {} // a proxy answers with a page of its own
  if (status === 401 || typeof detail !== "string") detail = STATUS_MESSAGES[status];
  return new UserError(detail ?? UNREACHABLE_MESSAGE, status);
}

const getAuthorization = () => `Bearer ${sessionStorage.apiKey}`;

// A plain object is sent as JSON. Images and videos are returned as blobs.
export async function callApi(method, path, body) {
  const headers = { Authorization: getAuthorization() };
  if (body && !(body instanceof FormData)) {
    [headers["Content-Type"], body] = ["application/json", JSON.stringify(body)];
  }
  try {
    const response = await fetch(`v1/${path}`, { method, headers, body });
    if (!response.ok) throw createResponseError(response.status, await response.text());
    const isJson = response.status !== 204 && response.headers.get("Content-Type")?.includes("json");
    return await (isJson ? response.json() : response.blob());
  } catch (error) {
    throw error instanceof UserError ? error : new UserError(UNREACHABLE_MESSAGE, 0);
  }
}

// Post `formData`, and call `onProgress` with the fraction that has been sent, which fetch does not report.
export function uploadForm(path, formData, onProgress) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("POST", `v1/${path}`);
    request.setRequestHeader("Authorization", getAuthorization());
    request.upload.onprogress = ({ loaded, total }) => onProgress(loaded / total);
    request.onerror = () => reject(new UserError(`the upload failed; it may be too large, or ${UNREACHABLE_MESSAGE}`, 0));
    request.onload = () => {
      const { status, responseText } = request;
      status < 300 ? resolve(JSON.parse(responseText)) : reject(createResponseError(status, responseText));
    };
    request.send(formData);
  });
}

// Empty values are left out, and a list gives a field for each of its items.
export function createFormData(fields) {
  const data = new FormData();
  for (const [name, value] of Object.entries(fields)) {
    for (const item of [value].flat()) if (item && item.name !== "") data.append(name, item);
  }
  return data;
}

export const decodeImage = ({ image, media_type }) =>
  new Blob([Uint8Array.from(atob(image), (item) => item.charCodeAt(0))], { type: media_type });

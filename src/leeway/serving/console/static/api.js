// Calls the service. The credentials stay in this tab's session storage, which belongs to one
// origin, and are sent only with changes.

const TIMEOUT_MS = 5000;
const STORAGE_KEY = "leeway-credentials";

export class RefusedError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export const getCredentials = () => JSON.parse(sessionStorage.getItem(STORAGE_KEY));
export const signOut = () => sessionStorage.removeItem(STORAGE_KEY);
export const getControllerPath = (name) => `controllers/${encodeURIComponent(name)}`;

export async function fetchJson(path, options = {}) {
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  const response = await fetch(`api/${path}`, { ...options, signal, redirect: "error" });
  if (!response.ok) throw new RefusedError(await response.text(), response.status);
  return response.json();
}

export async function postCommand(path, body, { operator, token } = getCredentials() ?? {}) {
  try {
    return await fetchJson(path, {
      method: "POST",
      headers: { Authorization: `Bearer ${token}`, "Content-Type": "application/json" },
      body: JSON.stringify({ ...body, operator }),
    });
  } catch (error) {
    if (error.status === 401) signOut();
    throw error;
  }
}

export async function signIn(operator, token) {
  if (!/^[!-~]+$/.test(token)) throw new RefusedError("The token is not correct.", 401);
  await postCommand("sign-in", {}, { operator, token });
  sessionStorage.setItem(STORAGE_KEY, JSON.stringify({ operator, token }));
}

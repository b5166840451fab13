// Requests to the monitor. The owner's key leaves the address bar at once, and lives only as long as this tab.
function takeKey() {
  const key = new URLSearchParams(location.hash.slice(1)).get("key");
  if (!key) return;
  sessionStorage.setItem("key", key);
  history.replaceState(null, "", location.pathname + location.search);
}

takeKey();
addEventListener("hashchange", takeKey);

export const hasKey = () => sessionStorage.getItem("key") !== null;

/** Returns undefined if the monitor has no answer. */
export async function get(path, query = {}) {
  try {
    const response = await fetch(`${path}?${new URLSearchParams(query)}`, { signal: AbortSignal.timeout(10_000) });
    return response.ok ? await response.json() : undefined;
  } catch {
    return undefined;
  }
}

/** The answer has an `error` if it has failed. */
export async function act(runId, request) {
  const headers = { Authorization: `Bearer ${sessionStorage.getItem("key")}`, "Content-Type": "application/json" };
  try {
    const query = new URLSearchParams(runId === undefined ? {} : { run: runId });
    const response = await fetch(`act?${query}`, { method: "POST", headers, body: JSON.stringify(request) });
    if (response.status === 403) sessionStorage.removeItem("key");
    return await response.json();
  } catch {
    return { error: "The monitor did not answer. Look at the events to see whether that was done." };
  }
}

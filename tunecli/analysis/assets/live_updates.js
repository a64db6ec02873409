// Polls report_server.py for new data.

import { setText } from "report/dom.js";

const POLL_INTERVAL_MS = 1000;

/** Calls `onData(data)` whenever the server's data differs from that of the ETag `version`. */
export async function pollForUpdates(version, onData) {
  const status = document.getElementById("live-status");
  const liveText = "Live: this page updates as results arrive.";
  let currentVersion = version;
  setText(status, liveText);
  while (true) {
    await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
    if (document.hidden) continue;
    try {
      const response = await fetch("data.json", { headers: { "If-None-Match": currentVersion } });
      if (response.ok) {
        onData(await response.json());
        currentVersion = response.headers.get("ETag");
      } else if (response.status !== 304) {
        throw new Error(await response.text());
      }
      setText(status, liveText);
      status.classList.remove("failed");
    } catch (error) {
      setText(status, `Not updating: ${error.message}`);
      status.classList.add("failed");
    }
  }
}

// The upstream slows to a third of its capacity. Heavy clients give way, and latency holds.

import { upstreamBecomes, usualClients } from "./common.js";

export { changeUpstream, changeUpstream as teardown, request } from "./common.js";

/** @type {import("k6/options").Options} */
export const options = {
  scenarios: {
    ...usualClients("calm", 0, 5),
    ...upstreamBecomes(5, { service_ms: 60 }),
    // Requests admitted just before the change are already queued, so the first second is not judged.
    ...usualClients("onset", 5, 6),
    ...usualClients("slow", 6, 20),
  },
  thresholds: {
    "served_in_time{who:quiet,phase:slow}": ["rate>0.97"],
    // At best 30%: what the quiet clients leave of 200 a second.
    "served_in_time{who:heavy,phase:slow}": ["rate>0.22"],
    "admitted_duration{phase:slow}": ["p(95)<300"],
  },
};

// The upstream loses most of its workers, then gets them back. Five seconds later all are served.

import { upstreamBecomes, usualClients } from "./common.js";

export { changeUpstream, changeUpstream as teardown, request } from "./common.js";

/** @type {import("k6/options").Options} */
export const options = {
  scenarios: {
    ...usualClients("calm", 0, 4),
    ...upstreamBecomes(4, { workers: 3 }),
    ...usualClients("unsettled", 4, 19),
    ...upstreamBecomes(14, {}),
    ...usualClients("recovered", 19, 25),
  },
  thresholds: {
    "served_in_time{phase:recovered}": ["rate>0.95"],
    "admitted_duration{phase:recovered}": ["p(95)<100"],
  },
};

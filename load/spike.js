// Every client is within its quota, but together they ask for twice the upstream's capacity.

import { clients, usualClients } from "./common.js";

export { request } from "./common.js";

/** @type {import("k6/options").Options} */
export const options = {
  scenarios: {
    ...usualClients("calm", 0, 5),
    ...clients({ who: "heavy", count: 24, rate: 45 }, "spike", 5, 20),
    ...clients({ who: "quiet", count: 30, rate: 4 }, "spike", 5, 20),
  },
  thresholds: {
    "served_in_time{who:quiet,phase:spike}": ["rate>0.97"],
    // At best 44%: what the quiet clients leave of 600 a second.
    "served_in_time{who:heavy,phase:spike}": ["rate>0.35"],
    "admitted_duration{phase:spike}": ["p(95)<300"],
  },
};

// One client sends 16 times its quota. It is held to that quota, and nobody else notices.

import { clients, usualClients } from "./common.js";

export { request } from "./common.js";

/** @type {import("k6/options").Options} */
export const options = {
  scenarios: {
    ...usualClients("throughout", 0, 20),
    ...clients({ who: "noisy", count: 1, rate: 800 }, "flood", 4, 20),
  },
  thresholds: {
    "served_in_time{who:quiet}": ["rate>0.99"],
    "served_in_time{who:heavy}": ["rate>0.98"],
    // Its burst of 100 and 50 a second come to 7% of what it sends.
    "rejected{who:noisy}": ["rate>0.9", "rate<0.95"],
    "informed{who:noisy}": ["rate>0.99"],
  },
};

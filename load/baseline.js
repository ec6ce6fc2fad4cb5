// Ordinary load: nobody is refused, and everybody is told their quota.

import { usualClients } from "./common.js";

export { request } from "./common.js";

/** @type {import("k6/options").Options} */
export const options = {
  scenarios: usualClients("calm", 0, 15),
  thresholds: {
    served_in_time: ["rate>0.99"],
    rejected: ["rate<0.001"],
    informed: ["rate>0.99"],
  },
};

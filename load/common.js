// What the five scripts share. They expect envoy/envoy.yaml in front of `lab upstream`, which
// serves 600 requests a second when healthy. Each client's quota is 50 a second.

import { scenario, test } from "k6/execution";
import { get, put } from "k6/http";
import { Rate, Trend } from "k6/metrics";

/** @import { Scenario } from "k6/options" */

const PROXY_URL = __ENV.PROXY_URL ?? "http://127.0.0.1:10000";
const CONTROL_URL = __ENV.CONTROL_URL ?? "http://127.0.0.1:8081";
const IN_TIME_MS = 300;

const servedInTime = new Rate("served_in_time");
const rejected = new Rate("rejected");
const admittedDuration = new Trend("admitted_duration", true);
// Whether a response says where the client stands: Retry-After on a 429, otherwise RateLimit.
const informed = new Rate("informed");

/**
 * `count` clients that each send `rate` requests a second, whether or not they are answered.
 * @param {{who: string, count: number, rate: number}} group
 * @param {string} phase A tag for thresholds to select, as `who` is.
 * @param {number} from Seconds.
 * @param {number} to Seconds.
 * @returns {Record<string, Scenario>}
 */
export function clients({ who, count, rate }, phase, from, to) {
  return {
    [`${who}_${phase}`]: {
      executor: "constant-arrival-rate",
      exec: "request",
      startTime: `${from}s`,
      duration: `${to - from}s`,
      rate: count * rate,
      preAllocatedVUs: Math.ceil(count * rate / 4),
      // Enough for every request to wait out its timeout.
      maxVUs: Math.ceil(count * rate * 1.2),
      env: { WHO: who, COUNT: String(count) },
      tags: { who, phase },
    },
  };
}

/**
 * The usual 390 requests a second, from 6 heavy clients and 30 quiet ones.
 * @param {string} phase
 * @param {number} from Seconds.
 * @param {number} to Seconds.
 * @returns {Record<string, Scenario>}
 */
export function usualClients(phase, from, to) {
  return {
    ...clients({ who: "heavy", count: 6, rate: 45 }, phase, from, to),
    ...clients({ who: "quiet", count: 30, rate: 4 }, phase, from, to),
  };
}

/**
 * Changes the upstream at a given second.
 * @param {number} at
 * @param {{workers?: number, service_ms?: number, error_share?: number}} settings `{}` is healthy.
 * @returns {Record<string, Scenario>}
 */
export function upstreamBecomes(at, settings) {
  return {
    [`upstream_at_${at}`]: {
      executor: "shared-iterations",
      exec: "changeUpstream",
      startTime: `${at}s`,
      env: { SETTINGS: JSON.stringify(settings) },
    },
  };
}

/** @returns {void} */
export function request() {
  const id = `${__ENV.WHO}-${scenario.iterationInTest % Number(__ENV.COUNT)}`;
  const { status, headers, timings } = get(`${PROXY_URL}/api`, {
    headers: { "x-client-id": id },
    timeout: "1s",
  });
  servedInTime.add(status === 200 && timings.duration <= IN_TIME_MS);
  rejected.add(status === 429);
  informed.add(headers[status === 429 ? "Retry-After" : "Ratelimit"] !== undefined);
  if (status !== 429) admittedDuration.add(timings.duration);
}

/**
 * Applies the scenario's settings. Outside a scenario, as a teardown, it restores health.
 * @returns {void}
 */
export function changeUpstream() {
  const { status } = put(CONTROL_URL, __ENV.SETTINGS ?? "{}");
  if (status !== 200) {
    test.abort(`the upstream's control endpoint at ${CONTROL_URL} gave ${status}`);
  }
}

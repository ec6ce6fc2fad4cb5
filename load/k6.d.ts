// The part of k6's API that these scripts use, for type-checking without npm.

declare const __ENV: Record<string, string | undefined>;

declare module "k6/options" {
  export interface Scenario {
    executor: "constant-arrival-rate" | "shared-iterations";
    exec: string;
    startTime: string;
    duration?: string;
    rate?: number;
    preAllocatedVUs?: number;
    maxVUs?: number;
    env: Record<string, string>;
    tags?: Record<string, string>;
  }
  export interface Options {
    scenarios: Record<string, Scenario>;
    thresholds: Record<string, string[]>;
  }
}

declare module "k6/http" {
  export interface Response {
    status: number;
    headers: Record<string, string | undefined>;
    timings: { duration: number };
  }
  export function get(
    url: string,
    params: { headers: Record<string, string>; timeout: string },
  ): Response;
  export function put(url: string, body: string): Response;
}

declare module "k6/metrics" {
  export class Rate {
    constructor(name: string);
    add(value: boolean): void;
  }
  export class Trend {
    constructor(name: string, isTime: boolean);
    add(value: number): void;
  }
}

declare module "k6/execution" {
  export const scenario: { iterationInTest: number };
  export const test: { abort(reason: string): void };
}

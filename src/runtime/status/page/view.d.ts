// The parts of view.rs that the page reads.

export type Value = number | null;

export interface Use {
  requests: number;
  rejected: number;
  in_flight: number;
}

export interface Client extends Use {
  source: string;
  digest: string;
  key: string | null;
}

export interface Rankings {
  heaviest: Client[];
  most_rejected: Client[];
  endpoints: (Use & { template: string; cluster: string })[];
}

export interface Upstream {
  cluster: string;
  state: string;
  unrelieved: string | null;
  in_flight: number;
  queued: number;
  changes: { ago: number; from: Value; to: Value; reason: string }[];
  history: Value[][];
}

export interface Limiter extends Rankings {
  name: string;
  shadow: boolean;
  fleet: { replicas: number; problem: string | null } | null;
  upstreams: Upstream[];
  orders: { kind: string; digest: string; limit: string; amount: number; ends_in: number }[];
  last_hour: Rankings;
  last_day: Rankings;
}

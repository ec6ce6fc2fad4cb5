//! A Redis or Valkey Cluster of three primaries, each node with a password.

use super::{CAP_KEY, Kind, Store};
use crate::until;
use anyhow::Result;
use tidegate_lab::Port;

const SLOTS: u32 = 16_384;

pub struct Cluster {
    /// The primary of the limiter's slot, the two other primaries, and a replica of the first.
    pub nodes: Vec<Store>,
    pub slot: u32,
    _bus_ports: Vec<Port>,
}

impl Cluster {
    pub const PASSWORD: &str = "for-the-default-user";

    pub async fn start(kind: Kind) -> Result<Self> {
        let (mut nodes, mut bus_ports) = (Vec::<Store>::new(), Vec::<Port>::new());
        for _ in 0..4 {
            let bus = Port::reserve()?;
            let settings = format!(
                "--cluster-enabled yes --cluster-node-timeout 3000 --cluster-port {} \
                 --cluster-announce-ip 127.0.0.1 --repl-diskless-sync-delay 0",
                bus.address().port()
            );
            let mut node =
                Store::start_with(kind, &settings.split(' ').collect::<Vec<_>>()).await?;
            node.require_password(Self::PASSWORD)?;
            for (other, bus) in nodes.iter().zip(&bus_ports) {
                let ports = [other.address(), bus.address()].map(|address| address.port());
                node.run(&format!("CLUSTER MEET 127.0.0.1 {} {}", ports[0], ports[1]))?;
            }
            nodes.push(node);
            bus_ports.push(bus);
        }
        // The neighbouring slots are elsewhere, so only the very slot reaches the right node.
        let slot: u32 = nodes[0].ask(&format!("CLUSTER KEYSLOT {CAP_KEY}"))?;
        for (node, (first, last)) in
            nodes.iter().zip([(slot, slot), (0, slot - 1), (slot + 1, SLOTS - 1)])
        {
            node.run(&format!("CLUSTER ADDSLOTSRANGE {first} {last}"))?;
        }
        let cluster = Self { nodes, slot, _bus_ports: bus_ports };
        for node in &cluster.nodes {
            let info = async || node.ask::<String>("CLUSTER INFO");
            until("the cluster", info, |info| info.contains("cluster_state:ok")).await?;
        }
        cluster.nodes[3].run(&format!("CLUSTER REPLICATE {}", cluster.id(0)?))?;
        Ok(cluster)
    }

    pub fn id(&self, node: usize) -> Result<String> {
        self.nodes[node].ask("CLUSTER MYID")
    }

    /// Waits until the replica is in step, and those who would elect it know of it.
    pub async fn replicated(&self) -> Result<()> {
        let info = async || self.nodes[3].ask::<String>("INFO replication");
        until("the replica", info, |info| info.contains("master_link_status:up")).await?;
        let command = format!("CLUSTER REPLICAS {}", self.id(0)?);
        for node in &self.nodes[1..3] {
            let replicas = async || node.ask::<Vec<String>>(&command);
            until("news of the replica", replicas, |replicas| !replicas.is_empty()).await?;
        }
        Ok(())
    }

    /// Moves up to `count` of the limiter's keys, and says how many it moved.
    pub fn move_keys(&self, from: usize, to: usize, count: usize) -> Result<usize> {
        let (source, target, slot) = (&self.nodes[from], &self.nodes[to], self.slot);
        target.run(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", self.id(from)?))?;
        source.run(&format!("CLUSTER SETSLOT {slot} MIGRATING {}", self.id(to)?))?;
        let keys: Vec<String> = source.ask(&format!("CLUSTER GETKEYSINSLOT {slot} {count}"))?;
        let (port, password) = (target.address().port(), Self::PASSWORD);
        for key in &keys {
            source
                .run(&format!("MIGRATE 127.0.0.1 {port} {key} 0 5000 REPLACE AUTH {password}"))?;
        }
        Ok(keys.len())
    }

    pub fn finish_move(&self, from: usize, to: usize) -> Result<()> {
        while self.move_keys(from, to, 100)? > 0 {}
        let command = format!("CLUSTER SETSLOT {} NODE {}", self.slot, self.id(to)?);
        self.nodes[to].run(&command)?;
        // The source may have heard already, and become a replica for want of slots.
        self.nodes[from].run(&command).ok();
        Ok(())
    }
}

use anyhow::Result;
use std::net::{Ipv4Addr, SocketAddr};
use tokio::net::TcpSocket;

/// A loopback port that the kernel gives to nobody else while this value lives.
///
/// The socket is bound but never listens, so connections are refused until a server that sets
/// `SO_REUSEADDR`, as Envoy and Valkey do, binds the same port by number.
pub struct Port {
    address: SocketAddr,
    _held: TcpSocket,
}

impl Port {
    pub fn reserve() -> Result<Self> {
        let socket = TcpSocket::new_v4()?;
        socket.set_reuseaddr(true)?;
        socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
        Ok(Self { address: socket.local_addr()?, _held: socket })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

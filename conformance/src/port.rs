//! Loopback ports that stay free while their server is down.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::ops::Range;

/// Below the ports that the kernel hands out, so no outgoing connection takes one during a restart.
const PORTS: Range<u16> = 15_000..32_000;

/// A TCP port on 127.0.0.1 that no other user of this kit, in any process, will pick.
#[derive(Debug)]
pub struct Port {
    address: SocketAddr,
    /// Holding the UDP port of the same number is the claim.
    _claim: UdpSocket,
}

impl Port {
    pub fn claim() -> Self {
        let claim = |_| {
            let address = SocketAddr::from((Ipv4Addr::LOCALHOST, fastrand::u16(PORTS)));
            let claim = UdpSocket::bind(address).ok()?;
            is_free(address).then_some(Self { address, _claim: claim })
        };
        (0..1000).find_map(claim).expect("no free loopback port")
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

/// Binds without listening. A child that another thread is spawning briefly keeps a copy of the
/// socket, and a copy that listened would keep the server from binding.
fn is_free(address: SocketAddr) -> bool {
    let socket = tokio::net::TcpSocket::new_v4().expect("cannot open a socket");
    socket.set_reuseaddr(true).and_then(|()| socket.bind(address)).is_ok()
}

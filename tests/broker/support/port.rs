//! A loopback port that stays a test's own while its broker is down.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

/// Bound but not listening: the kernel gives the port to nobody who asks for a free one, while a
/// listener that names it, with `SO_REUSEADDR`, gets it.
pub struct Port {
    pub address: SocketAddr,
    _reservation: OwnedFd,
}

impl Port {
    pub fn reserve() -> Self {
        let (family, kind) = (AddressFamily::INET, SocketType::STREAM);
        let socket = net::socket_with(family, kind, SocketFlags::CLOEXEC, None).unwrap();
        net::sockopt::set_socket_reuseaddr(&socket, true).unwrap();
        net::bind(&socket, &SocketAddr::from((Ipv4Addr::LOCALHOST, 0))).unwrap();
        Self {
            address: net::getsockname(&socket).unwrap().try_into().unwrap(),
            _reservation: socket,
        }
    }
}

impl std::fmt::Display for Port {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.address.fmt(formatter)
    }
}

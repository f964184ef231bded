//! Connections through shared memory, between processes of one host and network namespace.
//!
//! A listener is an abstract Unix socket that is named after its qualifier, and each connection has
//! a sealed memfd. Nothing is left behind when a process dies, and its sockets tell its peers.

mod atomics;
mod channel;
mod cma;
mod connection;
mod handshake;
mod region;
mod ring;
mod send_buffer;
mod sleep;
#[cfg(any(test, fuzzing))]
#[path = "../../../../tests/unit/transport/soft/shm/mod.rs"]
pub mod testing;
mod trials;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::process::geteuid;
use socket2::{Domain, SockAddr, Socket, Type};

use self::cma::sentinel::Sentinel;
pub use self::connection::Connection;
use self::connection::Peer;
use self::region::Role;
use crate::error::{Detail, Error, Kind, Result, explain};
use crate::os::fork::Private;
use crate::os::interfaces::is_this_host;
use crate::settings;
use crate::transport::DisconnectReason;
use crate::transport::soft::link::{
    Call, ConnectFailure, Connector, Disconnect, Link, LinkResult, PortName,
};

/// What the kernel is to hold of the datagrams for one peer, as far as `wmem_max` allows.
const STREAM_BYTES: usize = 2 << 20;

#[derive(Debug, PartialEq, Eq)]
enum Users {
    All,
    /// Besides our own.
    Listed(Vec<libc::uid_t>),
}

impl Users {
    fn parse(text: &str) -> Self {
        if text.trim() == "*" {
            return Self::All;
        }
        let words = text.split([',', ' ']).filter(|word| !word.is_empty());
        let parse = |word: &str| {
            let name = settings::SHM_USERS.name;
            word.parse()
                .inspect_err(|_| log::warn!("ignoring {word:?} in {name}: not a numeric user id"))
                .ok()
        };
        Self::Listed(words.filter_map(parse).collect())
    }

    fn allows(&self, user: libc::uid_t) -> bool {
        match self {
            Self::All => true,
            Self::Listed(users) => user == geteuid().as_raw() || users.contains(&user),
        }
    }
}

pub struct SharedMemory {
    users: Users,
    /// There if we allow CMA copies.
    sentinel: Option<Arc<Sentinel>>,
    /// TCP can take the calls that a listener might turn away.
    has_alternative: bool,
}

impl SharedMemory {
    pub fn alone() -> Self {
        let users = Users::parse(&settings::SHM_USERS.text().unwrap_or_default());
        let sentinel = settings::SHM_DIRECT.is_on().then(Sentinel::start);
        if let Some(Err(error)) = &sentinel {
            log::info!("no CMA copies: {error}");
        }
        Self {
            users,
            sentinel: sentinel.and_then(|started| started.ok()),
            has_alternative: false,
        }
    }

    pub fn beside_tcp() -> Self {
        Self {
            has_alternative: true,
            ..Self::alone()
        }
    }

    fn admit(&self, socket: &Socket, trusts_root: bool) -> LinkResult<Peer> {
        // rustix cannot give the process id 0, which stands for another pid namespace.
        let peer = getsockopt(socket, PeerCredentials)
            .map_err(|error| Disconnect::broken(explain("identify the peer", &error.into())))?;
        let (user, process) = (peer.uid(), peer.pid());
        if !(self.users.allows(user) || (trusts_root && user == 0)) {
            let setting = settings::SHM_USERS.name;
            let cause = format!("the peer is user {user}, who is not in {setting}");
            return Err(Disconnect::new(DisconnectReason::NonPeerRejected, cause));
        }
        // A process in another pid namespace has no id here.
        let is_ours = user == geteuid().as_raw() && process > 0;
        let sentinel = self.sentinel.clone().filter(|_| is_ours);
        let process = sentinel.map(|sentinel| (process, sentinel));
        Ok(Peer { process })
    }
}

fn socket_for(qualifier: u64) -> io::Result<(Private<Socket>, SockAddr)> {
    let make = || Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None);
    let name = SockAddr::unix(format!("\0udapl/{qualifier}"))?;
    Ok((Private::open(make)?, name))
}

fn no_socket(error: io::Error) -> Error {
    Error::system("make a socket", error)
}

impl Connector for SharedMemory {
    fn listen(&self, qualifier: u64) -> Result<Vec<Private<Socket>>> {
        let (socket, name) = socket_for(qualifier).map_err(no_socket)?;
        match socket.bind(&name).and_then(|()| socket.listen(i32::MAX)) {
            Ok(()) => Ok(vec![socket]),
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                let cause = format!("another service point on this host has qualifier {qualifier}");
                Err(Error::new(Kind::QualifierInUse, Detail::None, cause))
            }
            Err(error) => Err(Error::system("listen on a Unix socket", error)),
        }
    }

    fn greet(&self, socket: Private<Socket>) -> LinkResult<Box<dyn Link>> {
        let peer = self.admit(&socket, false)?;
        Ok(Box::new(Connection::new(socket, Role::Listener, peer)))
    }

    fn connect(&self, call: &Call) -> std::result::Result<Box<dyn Link>, ConnectFailure> {
        let ended = |reason, cause: String| ConnectFailure::Ended(Disconnect::new(reason, cause));
        if !is_this_host(call.address.ip()) {
            let cause = "shared memory reaches only this host; use a tcp or auto adapter";
            return Err(ended(DisconnectReason::Unreachable, cause.into()));
        }
        // The listener makes the region, but the ranks of a job have the same limits.
        if self.has_alternative
            && let Err(error) = region::allowed_bulk_bytes()
        {
            return Err(ended(DisconnectReason::NonPeerRejected, error.to_string()));
        }
        let (socket, name) = socket_for(call.qualifier)
            .map_err(|error| ConnectFailure::Refused(no_socket(error)))?;
        let refused = |error: io::Error| match error.kind() {
            io::ErrorKind::ConnectionRefused => Disconnect::no_listener(),
            // Its backlog is full, or it took us for a caller that would never speak.
            io::ErrorKind::WouldBlock | io::ErrorKind::BrokenPipe => Disconnect::listener_busy(),
            _ => Disconnect::new(
                DisconnectReason::NonPeerRejected,
                explain("call the listener", &error),
            ),
        };
        let send_request = || {
            // An empty name has the kernel choose one, which serves as our port.
            let any = SockAddr::unix("").map_err(refused)?;
            socket.bind(&any).map_err(refused)?;
            socket.connect(&name).map_err(refused)?;
            // A listener of root's can read our memory anyway.
            let peer = self.admit(&socket, !self.has_alternative)?;
            handshake::send(&socket, handshake::Kind::Request, &call.private_data, None)
                .map_err(refused)?;
            Ok(peer)
        };
        let peer = send_request().map_err(ConnectFailure::Ended)?;
        Ok(Box::new(Connection::new(socket, Role::Caller, peer)))
    }

    /// Root is trusted, since a listener of root's has to call back those who have called it.
    fn admit_stream(&self, socket: Private<Socket>) -> LinkResult<Private<Socket>> {
        self.admit(&socket, true).map(|_| socket)
    }

    fn open_stream(&self, _: SocketAddr, name: PortName) -> io::Result<Private<Socket>> {
        let (socket, name) = socket_for(name.key)?;
        socket.set_send_buffer_size(STREAM_BYTES)?;
        socket.connect(&name)?;
        // A stranger can have the name only if the peer has gone.
        (self.admit_stream(socket)).map_err(|_| io::ErrorKind::ConnectionRefused.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_listed_users_and_our_own_are_allowed() {
        let own = geteuid().as_raw();
        let users = Users::parse("70001, bob,70002");
        let allowed = [own, 70001, 70002, 70003].map(|user| users.allows(user));
        assert_eq!(allowed, [true, true, true, false]);
        assert!(Users::parse(" * ").allows(70003));
        assert!(!Users::parse("").allows(70003));
    }
}

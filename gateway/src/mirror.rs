//! Listens at a pod's address on each port that its sandbox listens on, and on no other, so that a probe of
//! a closed port fails and a sidecar keeps its own.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    os::fd::OwnedFd,
    sync::Arc,
    time::Duration,
};

use rustix::net::{RecvFlags, SendFlags, recv, send};
use tokio::{net::TcpListener, task::JoinHandle, time::sleep};

use crate::{Gateway, SANDBOX_ADDRESS};

const PERIOD: Duration = Duration::from_millis(50);
const MAX_PORTS: usize = 1024;
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const TCP_LISTEN: u32 = 10;
const HEADER_BYTES: usize = 16;
/// With an `inet_diag_req_v2`.
const REQUEST_BYTES: usize = HEADER_BYTES + 56;

impl Gateway {
    /// `lister` is a `NETLINK_SOCK_DIAG` socket of the sandbox's namespace.
    pub fn mirror(self: &Arc<Self>, lister: OwnedFd) {
        let this = self.clone();
        self.runtime.spawn(async move {
            let mut open = BTreeMap::<u16, JoinHandle<()>>::new();
            loop {
                if let Ok(ports) = listening(&lister) {
                    open.extract_if(.., |port, _| !ports.contains(port))
                        .for_each(|it| it.1.abort());
                    for port in ports.into_iter().take(MAX_PORTS) {
                        open.entry(port)
                            .or_insert_with(|| tokio::spawn(this.clone().pass_on(port)));
                    }
                }
                sleep(PERIOD).await;
            }
        });
    }

    async fn pass_on(self: Arc<Self>, port: u16) {
        let places: [SocketAddr; 2] =
            [(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()];
        // The instance that this one replaces has the port until it is gone.
        let listener = loop {
            match TcpListener::bind(&places[..]).await {
                Ok(listener) => break listener,
                Err(cause) => self.note(format!("the pod's port {port}"), cause),
            }
            sleep(PERIOD).await;
        };
        loop {
            match listener.accept().await.and_then(|it| it.0.into_std()) {
                Ok(outside) => self.let_in(outside, port),
                Err(_) => sleep(PERIOD).await,
            }
        }
    }
}

fn listening(lister: &OwnedFd) -> io::Result<BTreeSet<u16>> {
    let (mut ports, mut reply) = (BTreeSet::new(), vec![0; 32 << 10]);
    // A host may have no IPv6.
    for family in [libc::AF_INET, libc::AF_INET6] {
        let flags = (libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16;
        let mut request = [
            &(REQUEST_BYTES as u32).to_ne_bytes()[..],
            &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
            &flags.to_ne_bytes(),
            &[0; 8],
            &[family as u8, libc::IPPROTO_TCP as u8, 0, 0],
            &(1u32 << TCP_LISTEN).to_ne_bytes(),
        ]
        .concat();
        request.resize(REQUEST_BYTES, 0);
        send(lister, &request, SendFlags::empty())?;
        'family: loop {
            let (length, _) = recv(lister, &mut reply[..], RecvFlags::empty())?;
            let mut rest = &reply[..length];
            while let &[a, b, c, d, e, f, ..] = rest {
                let size = (u32::from_ne_bytes([a, b, c, d]) as usize).next_multiple_of(4);
                let body = rest.get(HEADER_BYTES..size).ok_or(io::ErrorKind::InvalidData)?;
                if u16::from_ne_bytes([e, f]) != SOCK_DIAG_BY_FAMILY {
                    break 'family;
                }
                ports.extend(reachable_port(body));
                rest = &rest[size..];
            }
        }
    }
    Ok(ports)
}

/// Of an `inet_diag_msg`.
fn reachable_port(socket: &[u8]) -> Option<u16> {
    let address = socket.get(8..24)?;
    let is_reachable = address == [0; 16] || address.starts_with(&SANDBOX_ADDRESS.octets());
    is_reachable.then(|| u16::from_be_bytes([socket[4], socket[5]]))
}

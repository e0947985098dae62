//! Sets up links, and asks about routes, in the namespace that the calling thread is in.

use std::{
    fs::File,
    io,
    net::Ipv4Addr,
    os::fd::{AsRawFd, OwnedFd},
};

use netlink_packet_core::{NLM_F_ACK, NLM_F_CREATE, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::{
    AddressFamily,
    RouteNetlinkMessage::{self, GetRoute, NewAddress, NewLink, NewRoute, SetLink},
    address::{AddressAttribute, AddressMessage},
    link::{InfoData, InfoKind, InfoVeth, LinkAttribute, LinkFlags, LinkInfo, LinkMessage},
    route::{
        RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteProtocol, RouteScope,
        RouteType,
    },
};
use rustix::net::{self, RecvFlags, SendFlags, SocketFlags, SocketType};

use crate::{GATEWAY_HARDWARE, SANDBOX_HARDWARE};

const LOOPBACK: u32 = 1;
pub const LINK_NAME: &str = "eth0";
const PREFIX_BITS: u8 = 30;

pub struct Netlink(OwnedFd);

/// Whether the address is one of this namespace's own.
pub fn is_local(address: Ipv4Addr) -> io::Result<bool> {
    let mut route =
        route(RouteType::Unspec, RouteAttribute::Destination(RouteAddress::Inet(address)));
    route.header.destination_prefix_length = 32;
    match Netlink::open()?.ask(GetRoute(route), 0) {
        Ok(Some(NewRoute(found))) => Ok(found.header.kind == RouteType::Local),
        // It has no route, so it is not the host's. A connection that is allowed will say so.
        Err(error) if error.kind() == io::ErrorKind::NetworkUnreachable => Ok(false),
        other => other.and(Err(io::ErrorKind::InvalidData.into())),
    }
}

impl Netlink {
    pub fn open() -> io::Result<Self> {
        let family = net::AddressFamily::NETLINK;
        Ok(Self(net::socket_with(family, SocketType::RAW, SocketFlags::CLOEXEC, None)?))
    }

    /// Makes a veth pair, with its other end in `there`.
    pub fn add_link(&self, there: &File) -> io::Result<()> {
        let end = |hardware: [u8; 6], more| {
            let mut link = LinkMessage::default();
            link.attributes = vec![
                LinkAttribute::IfName(LINK_NAME.into()),
                LinkAttribute::Address(hardware.into()),
                more,
            ];
            link
        };
        let peer = InfoData::Veth(InfoVeth::Peer(end(
            SANDBOX_HARDWARE,
            LinkAttribute::NetNsFd(there.as_raw_fd()),
        )));
        let kind = vec![LinkInfo::Kind(InfoKind::Veth), LinkInfo::Data(peer)];
        self.change(NewLink(end(GATEWAY_HARDWARE, LinkAttribute::LinkInfo(kind))))
    }

    /// Gives a tap device the hardware address that a veth pair has at the gateway's end.
    pub fn adopt_link(&self) -> io::Result<()> {
        self.set_on_link(LinkAttribute::Address(GATEWAY_HARDWARE.into()))
    }

    pub fn move_link(&self, there: &File) -> io::Result<()> {
        self.set_on_link(LinkAttribute::NetNsFd(there.as_raw_fd()))
    }

    fn set_on_link(&self, attribute: LinkAttribute) -> io::Result<()> {
        let mut link = LinkMessage::default();
        link.header.index = net::netdevice::name_to_index(&self.0, LINK_NAME)?;
        link.attributes.push(attribute);
        self.change(SetLink(link))
    }

    pub fn raise_loopback(&self) -> io::Result<()> {
        self.raise(LOOPBACK)
    }

    pub fn raise_link(&self, own: Ipv4Addr) -> io::Result<()> {
        let mut address = AddressMessage::default();
        address.header.index = net::netdevice::name_to_index(&self.0, LINK_NAME)?;
        (address.header.family, address.header.prefix_len) = (AddressFamily::Inet, PREFIX_BITS);
        address.attributes.push(AddressAttribute::Local(own.into()));
        self.raise(address.header.index)?;
        self.change(NewAddress(address))
    }

    pub fn route_all_through(&self, gateway: Ipv4Addr) -> io::Result<()> {
        let through = RouteAttribute::Gateway(RouteAddress::Inet(gateway));
        self.change(NewRoute(route(RouteType::Unicast, through)))
    }

    /// In the main table, where the link's own route is longer and so comes first.
    pub fn take_every_address(&self) -> io::Result<()> {
        let mut route = route(RouteType::Local, RouteAttribute::Oif(LOOPBACK));
        route.header.scope = RouteScope::Host;
        self.change(NewRoute(route))
    }

    fn raise(&self, index: u32) -> io::Result<()> {
        let mut link = LinkMessage::default();
        link.header.index = index;
        (link.header.flags, link.header.change_mask) = (LinkFlags::Up, LinkFlags::Up);
        self.change(SetLink(link))
    }

    fn change(&self, request: RouteNetlinkMessage) -> io::Result<()> {
        self.ask(request, NLM_F_ACK | NLM_F_CREATE).map(drop)
    }

    fn ask(
        &self,
        request: RouteNetlinkMessage,
        flags: u16,
    ) -> io::Result<Option<RouteNetlinkMessage>> {
        let (mut request, mut bytes) = (NetlinkMessage::from(request), [0; 4096]);
        request.header.flags = NLM_F_REQUEST | flags;
        request.finalize();
        request.serialize(&mut bytes[..request.buffer_len()]);
        net::send(&self.0, &bytes[..request.buffer_len()], SendFlags::empty())?;
        let (length, _) = net::recv(&self.0, &mut bytes, RecvFlags::empty())?;
        match NetlinkMessage::deserialize(&bytes[..length]).map_err(io::Error::other)?.payload {
            NetlinkPayload::InnerMessage(reply) => Ok(Some(reply)),
            NetlinkPayload::Error(error) if error.code.is_some() => Err(error.to_io()),
            _ => Ok(None),
        }
    }
}

fn route(kind: RouteType, attribute: RouteAttribute) -> RouteMessage {
    let mut route = RouteMessage::default();
    (route.header.address_family, route.header.kind) = (AddressFamily::Inet, kind);
    (route.header.table, route.header.protocol) =
        (RouteHeader::RT_TABLE_MAIN, RouteProtocol::Static);
    route.attributes.push(attribute);
    route
}

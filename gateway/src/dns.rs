//! Answers the sandbox's DNS questions, whichever server it sends them to.

use std::{
    io::{self, IoSlice, IoSliceMut},
    os::fd::AsRawFd,
    sync::Arc,
    time::{Duration, Instant},
};

use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrIn, recvmsg, sendmsg,
};
use simple_dns::{CLASS, Name, OPCODE, Packet, PacketFlag, Question, RCODE, TYPE, rdata::RData};
use tokio::{
    io::Interest,
    net::{TcpStream, UdpSocket},
    sync::Semaphore,
    task::JoinSet,
};
use turnpoint_model::excerpt;

use crate::{
    Gateway, lock,
    resolver::{self, Transport},
    rules::is_label,
};

const MAX_QUESTIONS_AT_ONCE: usize = 256;
const REFRESH_PERIOD: Duration = Duration::from_secs(10);

impl Gateway {
    pub(crate) async fn answer_datagrams(self: Arc<Self>, socket: UdpSocket) {
        let (socket, room) = (Arc::new(socket), Arc::new(Semaphore::new(MAX_QUESTIONS_AT_ONCE)));
        while let Ok(room) = room.clone().acquire_owned().await {
            let received = socket.async_io(Interest::READABLE, || receive(&socket)).await;
            let Ok((query, from, route)) = received else { continue };
            let (this, socket) = (self.clone(), socket.clone());
            tokio::spawn(async move {
                let _room = room;
                let Some(reply) = this.answer(&query, Transport::Datagram).await else { return };
                // It has to come from the address that was asked. If it is lost, it is asked again.
                let route = libc::in_pktinfo { ipi_spec_dst: route.ipi_addr, ..route };
                let (reply, route) =
                    ([IoSlice::new(&reply)], [ControlMessage::Ipv4PacketInfo(&route)]);
                let _ = sendmsg(socket.as_raw_fd(), &reply, &route, MsgFlags::empty(), Some(&from));
            });
        }
    }

    pub(crate) async fn answer_stream(&self, mut stream: TcpStream) {
        while let Ok(query) = resolver::read_message(&mut stream).await
            && let Some(reply) = self.answer(&query, Transport::Stream).await
            && resolver::write_message(&mut stream, &reply).await.is_ok()
        {}
    }

    pub(crate) async fn look_up_ruled_names(self: &Arc<Self>) {
        let mut refreshed = self.refreshed.lock().await;
        if refreshed.is_some_and(|then| then.elapsed() < REFRESH_PERIOD) {
            return;
        }
        let mut lookups = JoinSet::new();
        let names = self
            .rules
            .allowed_names()
            .chain(self.guards.names())
            .filter(|name| self.rules.may_look_up(name).is_ok());
        for name in names.take(MAX_QUESTIONS_AT_ONCE).map(str::to_owned) {
            let this = self.clone();
            lookups.spawn(async move {
                let (asked, kind) = (Name::new_unchecked(&name), TYPE::A.into());
                let question = Question::new(asked, kind, CLASS::IN.into(), false);
                this.look_up(&name, question, Transport::Datagram).await.is_ok()
            });
        }
        lookups.join_all().await;
        *refreshed = Some(Instant::now());
    }

    async fn answer(&self, query: &[u8], transport: Transport) -> Option<Vec<u8>> {
        let query = Packet::parse(query).ok().filter(|it| !it.has_flags(PacketFlag::RESPONSE))?;
        let ([question], OPCODE::StandardQuery) = (&query.questions[..], query.opcode()) else {
            return empty_reply(&query, RCODE::NotImplemented);
        };
        let labels = Vec::from_iter(question.qname.as_bytes());
        let name = excerpt(&labels.join(&b'.').to_ascii_lowercase(), 255);
        // A dot inside a label would make one name look like another.
        if !labels.iter().all(|label| is_label(label)) {
            return empty_reply(&query, RCODE::NameError);
        }
        if let Err(denial) = self.rules.may_look_up(&name) {
            self.note(name, denial);
            return empty_reply(&query, RCODE::NameError);
        }
        // The link has no IPv6, so such an address would only be tried in vain.
        if question.qtype == TYPE::AAAA.into() {
            return empty_reply(&query, RCODE::NoError);
        }
        match self.look_up(&name, question.clone(), transport).await {
            Ok(reply) => Some([&query.id().to_be_bytes(), &reply[2..]].concat()),
            Err(why) => {
                self.note(name, why);
                empty_reply(&query, RCODE::ServerFailure)
            }
        }
    }

    async fn look_up(
        &self,
        name: &str,
        question: Question<'_>,
        transport: Transport,
    ) -> io::Result<Vec<u8>> {
        self.log.leased().await?;
        let reply = self.resolver.ask(question, transport).await?;
        for record in Packet::parse(&reply).map(|packet| packet.answers).unwrap_or_default() {
            if let RData::A(found) = record.rdata {
                lock(&self.names).learn(found.address.into(), name);
            }
        }
        Ok(reply)
    }
}

fn empty_reply(query: &Packet, code: RCODE) -> Option<Vec<u8>> {
    let mut reply = Packet::new_reply(query.id());
    reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
    *reply.rcode_mut() = code;
    reply.questions.extend(query.questions.first().cloned());
    reply.build_bytes_vec().ok()
}

fn receive(socket: &UdpSocket) -> io::Result<(Vec<u8>, SockaddrIn, libc::in_pktinfo)> {
    let (mut query, mut control) = (vec![0; 2048], nix::cmsg_space!(libc::in_pktinfo));
    let mut parts = [IoSliceMut::new(&mut query)];
    let message = recvmsg(socket.as_raw_fd(), &mut parts, Some(&mut control), MsgFlags::empty())?;
    let (length, from) = (message.bytes, message.address);
    let (Some(from), Some(ControlMessageOwned::Ipv4PacketInfo(route))) =
        (from, message.cmsgs()?.next())
    else {
        return Err(io::ErrorKind::InvalidData.into());
    };
    query.truncate(length);
    Ok((query, from, route))
}

//! Asks the host's name servers.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use simple_dns::{Packet, PacketFlag, Question};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpStream, UdpSocket},
    time::timeout,
};

use crate::DNS_PORT;

const HEADER_BYTES: usize = 12;
/// For each server but the last. A client of glibc waits five seconds in all.
const PATIENCE: Duration = Duration::from_secs(2);

/// The servers that were chosen, if any were.
pub struct Resolver(pub Vec<SocketAddr>);

#[derive(Clone, Copy)]
pub enum Transport {
    Datagram,
    Stream,
}

impl Resolver {
    /// Of what the sandbox sent, only the question is passed on.
    pub async fn ask(&self, question: Question<'_>, transport: Transport) -> io::Result<Vec<u8>> {
        let mut id = [0; 2];
        rustix::rand::getrandom(&mut id, rustix::rand::GetRandomFlags::empty())?;
        let mut query = Packet::new_query(u16::from_be_bytes(id));
        query.set_flags(PacketFlag::RECURSION_DESIRED);
        query.questions.push(question);
        let query = query.build_bytes_vec().map_err(io::Error::other)?;

        // Read each time, since it changes when the host moves to another network.
        let servers = match self.0.is_empty() {
            true => listed_in(&std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default()),
            false => self.0.clone(),
        };
        let mut outcome = Err(io::ErrorKind::NotFound.into());
        for &server in &servers {
            let patience = if Some(&server) == servers.last() { 5 * PATIENCE } else { PATIENCE };
            let reply = timeout(patience, exchange(server, &query, transport)).await;
            outcome = reply.unwrap_or(Err(io::ErrorKind::TimedOut.into())).map_err(|cause| {
                io::Error::other(format!("the name server {server} gave no answer: {cause}"))
            });
            if outcome.as_ref().is_ok_and(|reply| is_final(reply)) {
                break;
            }
        }
        outcome
    }
}

/// Whether it has the name's records, or says that there is no such name.
fn is_final(reply: &[u8]) -> bool {
    matches!(reply[3] & 0xf, 0 | 3)
}

async fn exchange(server: SocketAddr, query: &[u8], transport: Transport) -> io::Result<Vec<u8>> {
    let reply = match transport {
        Transport::Stream => {
            let mut stream = TcpStream::connect(server).await?;
            write_message(&mut stream, query).await?;
            read_message(&mut stream).await?
        }
        Transport::Datagram => {
            let any: IpAddr = if server.is_ipv4() {
                Ipv4Addr::UNSPECIFIED.into()
            } else {
                Ipv6Addr::UNSPECIFIED.into()
            };
            let (socket, mut reply) = (UdpSocket::bind((any, 0)).await?, Vec::with_capacity(4096));
            socket.connect(server).await?;
            socket.send(query).await?;
            socket.recv_buf(&mut reply).await?;
            reply
        }
    };
    let is_its_reply = reply.len() >= HEADER_BYTES && reply[..2] == query[..2];
    is_its_reply.then_some(reply).ok_or(io::ErrorKind::InvalidData.into())
}

pub async fn read_message(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await.map(|_| message)
}

pub async fn write_message(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    stream.write_all(&[&(message.len() as u16).to_be_bytes(), message].concat()).await
}

fn listed_in(settings: &str) -> Vec<SocketAddr> {
    let addresses = settings.trim_start_matches('\u{feff}').lines().filter_map(|line| {
        let mut words = line.split(['#', ';']).next()?.split_whitespace();
        words.next().filter(|word| *word == "nameserver").and(words.next())?.parse::<IpAddr>().ok()
    });
    let servers = Vec::from_iter(addresses.map(|address| (address, DNS_PORT).into()));
    if servers.is_empty() { vec![(Ipv4Addr::LOCALHOST, DNS_PORT).into()] } else { servers }
}

#[cfg(test)]
mod tests {
    #[test]
    fn servers_are_read_as_libc_reads_them() {
        let listed = |text| format!("{:?}", super::listed_in(text));
        let saved =
            "\u{feff}nameserver 10.0.0.2\r\n\n#nameserver 1.1.1.1\nsearch a\nnameserver\t::1 # x\n";
        assert_eq!(listed(saved), "[10.0.0.2:53, [::1]:53]");
        assert_eq!(listed("nameserver\n"), "[127.0.0.1:53]");
    }
}

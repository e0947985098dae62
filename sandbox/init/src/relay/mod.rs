//! Ends an agent's connections to its model on loopback. It keeps each request until its reply is whole,
//! so a restored copy can ask again, and the agent goes on waiting.

mod request;

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufReader, Write},
    net::{Shutdown, TcpListener, TcpStream},
    os::fd::AsFd,
    sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc},
    thread,
    time::Duration,
};

use turnpoint_wire::{
    frame,
    relay::{ADDRESS, FromRelay, ToRelay},
};

const STACK_BYTES: usize = 128 << 10;

struct Relay {
    daemon: File,
    calls: BTreeMap<u64, Open>,
}

struct Open {
    /// An `Asked`.
    asked: FromRelay,
    /// To the thread that writes to the agent, so that a slow reader holds up no other.
    reply: mpsc::Sender<Vec<u8>>,
}

type Shared = Arc<Mutex<Relay>>;

pub fn run() -> io::Result<()> {
    let listener = TcpListener::bind(ADDRESS)?;
    let daemon = io::stdout().as_fd().try_clone_to_owned()?.into();
    let relay = Arc::new(Mutex::new(Relay { daemon, calls: BTreeMap::new() }));
    let shared = relay.clone();
    spawn(move || {
        for (number, agent) in (0..).zip(listener.incoming()) {
            let relay = shared.clone();
            if agent.and_then(|agent| spawn(move || drop(serve(&relay, number, agent)))).is_err() {
                thread::sleep(Duration::from_millis(100));
            }
        }
    })?;
    loop {
        let order = frame::read(io::stdin().lock())?;
        lock(&relay).obey(order)?;
    }
}

impl Relay {
    fn obey(&mut self, order: ToRelay) -> io::Result<()> {
        match order {
            ToRelay::Resume { mark } => {
                self.daemon.write_all(&mark)?;
                return self
                    .calls
                    .values()
                    .try_for_each(|it| frame::write(&self.daemon, &it.asked));
            }
            ToRelay::Head { number, call, head } => {
                self.pass(number, head.into_vec(), |progress| progress.replace((call, 0)).is_none())
            }
            ToRelay::Body { number, offset, data } => {
                let chunk = [format!("{:x}\r\n", data.len()).as_bytes(), &data, b"\r\n"].concat();
                self.pass(number, chunk, |progress| {
                    let passed = progress.as_mut().filter(|it| it.1 == offset);
                    passed.map(|it| it.1 += data.len() as u64).is_some()
                });
            }
            ToRelay::End { number, is_whole } => {
                self.pass(number, b"0\r\n\r\n".into(), |_| is_whole);
                self.calls.remove(&number);
            }
        }
        Ok(())
    }

    /// Bytes that do not follow on from the last end the connection.
    fn pass(
        &mut self,
        number: u64,
        bytes: Vec<u8>,
        follows: impl FnOnce(&mut Option<(String, u64)>) -> bool,
    ) {
        if let Some(Open { asked: FromRelay::Asked { progress, .. }, reply }) =
            self.calls.get_mut(&number)
            && !(follows(progress) && reply.send(bytes).is_ok())
        {
            self.calls.remove(&number);
        }
    }
}

/// Each connection has one request.
fn serve(relay: &Shared, number: u64, agent: TcpStream) -> io::Result<()> {
    agent.set_nodelay(true)?;
    let mut from_agent = BufReader::new(&agent);
    let (head, body) = match request::read(&mut from_agent, &agent) {
        Ok((head, body)) => (head.into(), body.into()),
        Err(error) => return request::refuse(&agent, &error),
    };
    let ((reply, pieces), mut to_agent) = (mpsc::channel::<Vec<u8>>(), agent.try_clone()?);
    spawn(move || {
        let _ = pieces.iter().try_for_each(|piece| to_agent.write_all(&piece));
        let _ = to_agent.shutdown(Shutdown::Write);
    })?;
    let (asked, mut locked) =
        (FromRelay::Asked { number, head, body, progress: None }, lock(relay));
    frame::write(&locked.daemon, &asked)?;
    locked.calls.insert(number, Open { asked, reply });
    drop(locked);

    let _ = io::copy(&mut from_agent, &mut io::sink());
    let mut locked = lock(relay);
    match locked.calls.remove(&number) {
        Some(_) => frame::write(&locked.daemon, &FromRelay::HungUp { number }),
        None => Ok(()),
    }
}

fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().stack_size(STACK_BYTES).spawn(work).map(drop)
}

fn lock(relay: &Shared) -> MutexGuard<'_, Relay> {
    relay.lock().unwrap_or_else(PoisonError::into_inner)
}

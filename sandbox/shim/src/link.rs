//! The connection to init. Orders keep their sequence across the gaps in which it is parked.

use std::{
    cell::{Cell, RefCell},
    io,
    time::Duration,
};

use tokio::{
    io::BufReader,
    net::{UnixStream, unix::OwnedReadHalf},
    sync::{mpsc, oneshot},
    time::timeout,
};
use turnpoint_wire::{
    frame,
    init::{FromInit, ToInit, VERSION},
};

use crate::{Context, Error, Result, jobs::Book};

/// For a container's init.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// The queue is bounded by the book's limits on jobs and pending input.
#[derive(Clone)]
pub struct Link(mpsc::UnboundedSender<Order>);

pub struct Orders(mpsc::UnboundedReceiver<Order>);

enum Order {
    Send(Box<ToInit>),
    Park(oneshot::Sender<Parked>),
}

/// Init has hung up, and has nothing left to say. Dropping this connects again.
pub struct Parked {
    resume: oneshot::Sender<()>,
    connected: oneshot::Receiver<()>,
}

/// The link's own end of a [`Parked`].
pub struct Parking {
    resume: oneshot::Receiver<()>,
    connected: oneshot::Sender<()>,
}

pub fn parked() -> (Parked, Parking) {
    let (resume, connected) = (oneshot::channel(), oneshot::channel());
    (
        Parked { resume: resume.0, connected: connected.1 },
        Parking { resume: resume.1, connected: connected.0 },
    )
}

impl Parked {
    /// Returns once init has answered.
    pub async fn resume(self, patience: Duration) -> Result<()> {
        drop(self.resume);
        answered(self.connected, patience).await
    }
}

impl Orders {
    /// For a link that is never parked.
    pub async fn next(&mut self) -> Option<ToInit> {
        match self.0.recv().await? {
            Order::Send(message) => Some(*message),
            Order::Park(_) => None,
        }
    }

    pub fn clear(&mut self) {
        while self.0.try_recv().is_ok() {}
    }
}

impl Link {
    pub fn new() -> (Self, Orders) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (Self(sender), Orders(receiver))
    }

    pub fn send(&self, order: ToInit) {
        let _ = self.0.send(Order::Send(order.into()));
    }

    pub async fn park(&self, patience: Duration) -> Result<Parked> {
        let (sender, receiver) = oneshot::channel();
        let _ = self.0.send(Order::Park(sender));
        answered(receiver, patience).await
    }

    /// Runs until init cannot be reached.
    pub async fn run(
        &self,
        orders: &mut Orders,
        mut parking: Parking,
        connect: impl AsyncFn() -> io::Result<UnixStream>,
        book: &RefCell<Book>,
    ) -> Result<()> {
        loop {
            let _ = parking.resume.await;
            let (reader, mut writer) = connect().await.context("reach init")?.into_split();
            let mut reader = BufReader::with_capacity(128 << 10, reader);
            match frame::receive(&mut reader).await.context("hear from init")? {
                FromInit::Hello { version: ..=VERSION } => book.borrow_mut().reconnected(),
                _ => return Err(Error::new("talk to init", "it is from a newer Turnpoint")),
            }
            let _ = parking.connected.send(());

            let is_parking = Cell::new(false);
            let speak = async {
                while let Some(order) = orders.0.recv().await {
                    match order {
                        Order::Send(message) => frame::send(&mut writer, &*message).await?,
                        Order::Park(waiter) => {
                            is_parking.set(true);
                            return frame::send(&mut writer, &ToInit::Park).await.map(|()| waiter);
                        }
                    }
                }
                Err(io::ErrorKind::BrokenPipe.into())
            };
            let hear = async {
                self.listen(reader, book).await?;
                is_parking.get().then_some(()).ok_or(io::ErrorKind::UnexpectedEof.into())
            };
            let (waiter, ()) = tokio::try_join!(speak, hear).context("talk to init")?;
            drop(writer);
            let ticket;
            (ticket, parking) = parked();
            let _ = waiter.send(ticket);
        }
    }

    pub async fn listen(
        &self,
        mut init: BufReader<OwnedReadHalf>,
        book: &RefCell<Book>,
    ) -> io::Result<()> {
        loop {
            let news = match frame::receive(&mut init).await {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(()),
                other => other?,
            };
            if let Some(answer) = book.borrow_mut().hear(news) {
                self.send(answer);
            }
        }
    }
}

async fn answered<T>(answer: oneshot::Receiver<T>, patience: Duration) -> Result<T> {
    timeout(patience, answer).await.context("hear from init")?.context("hear from init")
}

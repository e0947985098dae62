//! The daemon's requests about commands.

use std::{cell::RefCell, io, rc::Rc};

use tokio::{io::AsyncReadExt, net::UnixStream, sync::watch, task::spawn_local, time::sleep_until};
use turnpoint_wire::{
    ByteBuf, frame,
    init::{Command, ToInit},
    shim::{JobOptions, Reply},
};

use crate::{
    jobs::{Book, Job},
    link::Link,
};

#[derive(Clone)]
pub struct Commands {
    pub book: Rc<RefCell<Book>>,
    pub link: Link,
    deputy: Link,
}

/// Holds a job in the book, and holds its command back while it lags.
struct Reader<'a> {
    commands: &'a Commands,
    command: u64,
    id: u64,
    changed: watch::Receiver<()>,
}

impl Commands {
    /// Takes up the jobs that a restore gave back.
    pub fn new(book: Rc<RefCell<Book>>, link: Link, deputy: Link) -> Self {
        let commands = Self { book, link, deputy };
        let restored: Vec<_> = commands.book.borrow().jobs.keys().copied().collect();
        for command in restored {
            commands.end_transfer(command);
            spawn_local(commands.clone().enforce_timeout(command));
        }
        commands
    }

    pub async fn start(
        &self,
        command: u64,
        spec: Command,
        options: JobOptions,
        daemon: &mut UnixStream,
    ) -> io::Result<Reply> {
        let background = options.background;
        let started = self.book.borrow_mut().start(command, spec, options);
        match started {
            Ok(order) => self.send(command, order),
            Err(limit) => return Ok(Reply::Refused(limit)),
        }
        spawn_local(self.clone().enforce_timeout(command));
        let Some(mut reader) = self.reader(command, 0).filter(|_| !background) else {
            return Ok(Reply::Admitted);
        };
        let last = match frame::send(daemon, &Reply::Admitted).await {
            Ok(()) => reader.stream(0, true, daemon).await,
            Err(error) => Err(error),
        };
        self.end_transfer(command);
        last
    }

    pub async fn attach(
        &self,
        command: u64,
        offset: u64,
        follow: bool,
        daemon: &mut UnixStream,
    ) -> io::Result<Reply> {
        let Some(mut reader) = self.reader(command, offset) else {
            return Ok(Reply::NoSuchCommand);
        };
        frame::send(daemon, &Reply::Admitted).await?;
        reader.stream(offset, follow, daemon).await
    }

    pub async fn wait(&self, command: u64) -> Reply {
        let Some(mut changed) = self.with(command, |job| job.changed.subscribe()) else {
            return Reply::NoSuchCommand;
        };
        loop {
            if let Some(exit) = self.with(command, |job| job.record.exit).flatten() {
                return Reply::Exit(exit);
            }
            if changed.changed().await.is_err() {
                return Reply::NoSuchCommand;
            }
        }
    }

    pub async fn input(
        &self,
        command: u64,
        data: ByteBuf,
        close: bool,
        daemon: &mut UnixStream,
    ) -> io::Result<Reply> {
        let taken = match self.with(command, |job| job.is_running()) {
            None => return Ok(Reply::NoSuchCommand),
            Some(false) => None,
            Some(true) => {
                let Some((token, taken)) = self.book.borrow_mut().expect_input() else {
                    return Ok(Reply::Refused("too much input is waiting to be read".into()));
                };
                self.with(command, |job| job.record.input_bytes += data.len() as u64);
                self.order(command, ToInit::Input { command, token, data, close });
                Some(taken)
            }
        };
        frame::send(daemon, &Reply::Admitted).await?;
        let accepted = match taken {
            Some(taken) => taken.await.unwrap_or(false),
            None => false,
        };
        Ok(Reply::InputTaken { accepted })
    }

    /// Passes on an order about a command. One for a command that is over has no effect.
    pub fn order(&self, command: u64, order: ToInit) -> Reply {
        if self.book.borrow_mut().touch_open(command).is_some() {
            self.send(command, order);
        }
        self.with(command, |_| Reply::Admitted).unwrap_or(Reply::NoSuchCommand)
    }

    pub fn relaunch(&self) -> Reply {
        let book = self.book.borrow();
        let starts = book.jobs.values().filter(|job| job.open).flat_map(|job| &job.record.start);
        starts.for_each(|order| self.deputy.send(order.clone()));
        Reply::Done
    }

    fn send(&self, command: u64, order: ToInit) {
        let is_restartable = self.with(command, |job| job.record.options.restartable) == Some(true);
        if is_restartable { self.deputy.send(order) } else { self.link.send(order) }
    }

    pub fn list(&self) -> Reply {
        let book = self.book.borrow();
        let listed =
            book.jobs.iter().filter(|(_, job)| job.is_running() || job.record.options.background);
        Reply::Jobs(listed.map(|(&command, job)| job.status(command)).collect())
    }

    fn with<T>(&self, command: u64, act: impl FnOnce(&mut Job) -> T) -> Option<T> {
        self.book.borrow_mut().jobs.get_mut(&command).map(act)
    }

    fn kill(&self, command: u64) {
        self.order(command, ToInit::Signal { command, signal: libc::SIGKILL });
    }

    fn end_transfer(&self, command: u64) {
        if self.with(command, |job| job.record.transfer && job.is_running()) == Some(true) {
            self.kill(command);
        }
    }

    async fn enforce_timeout(self, command: u64) {
        let Some(deadline) = self.with(command, |job| job.deadline).flatten() else { return };
        tokio::select! {
            biased;
            _ = self.wait(command) => {}
            () = sleep_until(deadline) => {
                self.with(command, |job| job.record.timed_out = true);
                self.kill(command);
            }
        }
    }

    fn reader(&self, command: u64, offset: u64) -> Option<Reader<'_>> {
        self.with(command, |job| {
            let id = job.readers.last_key_value().map_or(0, |(last, _)| last + 1);
            job.readers.insert(id, offset);
            Reader { commands: self, command, id, changed: job.changed.subscribe() }
        })
    }
}

impl Reader<'_> {
    /// Sends output, and returns the reply that ends it.
    async fn stream(
        &mut self,
        mut offset: u64,
        follow: bool,
        daemon: &mut UnixStream,
    ) -> io::Result<Reply> {
        // Children may write on after the command has exited, and are not waited for.
        let mut last = None;
        loop {
            let seen = self.commands.with(self.command, |job| {
                (job.record.output.at(offset), job.record.exit, job.record.output.end())
            });
            let Some((chunk, exit, end)) = seen else { return Ok(Reply::NoSuchCommand) };
            if exit.is_some() || !follow {
                last.get_or_insert((end, exit.map_or(Reply::Done, Reply::Exit)));
            }
            if let Some((_, reply)) = last.take_if(|(end, _)| offset >= *end || chunk.is_none()) {
                return Ok(reply);
            }
            if let Some(chunk) = chunk {
                offset = chunk.end();
                let (stream, data) = (chunk.stream, chunk.data);
                frame::send(daemon, &Reply::Output { stream, offset: chunk.offset, data }).await?;
                self.advance(Some(offset));
                continue;
            }
            tokio::select! {
                _ = self.changed.changed() => {}
                hung_up = daemon.read_u8() => return hung_up.map(|_| Reply::Done),
            }
        }
    }

    /// `None` leaves.
    fn advance(&self, offset: Option<u64>) {
        let pause = self.commands.with(self.command, |job| {
            match offset {
                Some(offset) => job.readers.insert(self.id, offset),
                None => job.readers.remove(&self.id),
            };
            job.regulate()
        });
        if let Some(paused) = pause.flatten() {
            self.commands.send(self.command, ToInit::Pause { command: self.command, paused });
        }
    }
}

impl Drop for Reader<'_> {
    fn drop(&mut self) {
        self.advance(None);
    }
}

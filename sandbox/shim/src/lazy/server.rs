//! Fills every address space, oldest first, since a child often ends or runs another program soon.

use std::io;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use turnpoint_chunks::OpenImage;

use super::{guard::Guard, space::Space};

pub struct Server {
    image: OpenImage,
    spaces: Vec<Space>,
    guard: Guard,
}

impl Server {
    pub fn new(image: OpenImage, spaces: Vec<Space>, guard: Guard) -> Self {
        Self { image, spaces, guard }
    }

    /// Returns once no page is missing.
    pub fn run(&mut self) -> io::Result<()> {
        let mut buffer = Vec::new();
        loop {
            let next = self.spaces.iter().position(|space| !space.is_whole());
            let mut polled =
                Vec::from_iter(self.spaces.iter().map(|space| PollFd::new(space, PollFlags::IN)));
            rustix::io::retry_on_intr(|| poll(&mut polled, Some(&Timespec::default())))?;
            let has_news = Vec::from_iter(polled.iter().map(|it| !it.revents().is_empty()));
            for (at, has_news) in has_news.into_iter().enumerate() {
                // At the end, a fork that is under way may still have a child that lacks pages.
                if has_news || next.is_none_or(|next| next == at) {
                    let children = self.spaces[at].listen(&self.guard)?;
                    self.spaces[at].answer(&mut self.image, &mut buffer)?;
                    self.spaces.extend(children);
                }
            }
            match next {
                Some(next) => self.spaces[next].step(&mut self.image, &mut buffer)?,
                None if self.spaces.iter().all(Space::is_whole) => return Ok(()),
                None => {}
            }
        }
    }

    /// From now on the kernel serves their faults.
    pub fn dismiss(self) {
        self.guard.dismiss();
    }
}

//! The connection to the deputy: a second init, which runs the restartable jobs.

use std::{cell::RefCell, rc::Rc};

use tokio::{io::BufReader, net::UnixStream, task::spawn_blocking};
use turnpoint_wire::{frame, init::ToInit};

use crate::{
    Context, Result,
    freeze::Freezer,
    jobs::Book,
    link::{Link, Orders},
};

/// Starts a deputy whenever there is a job for one. Unlike init, it can be killed.
pub async fn run(link: Link, mut orders: Orders, freezer: Rc<Freezer>, book: Rc<RefCell<Book>>) {
    while let Some(first) = orders.next().await {
        if !matches!(first, ToInit::Start { .. }) {
            continue;
        }
        let served = serve(first, &link, &mut orders, &freezer, &book).await;
        // Its orphans would pass to init, and so into the next image.
        let cgroup = freezer.container.cgroup.restartable();
        let killed =
            spawn_blocking(move || cgroup.kill()).await.context("end the restartable jobs");
        if let Err(error) = served.and(killed.flatten()) {
            tracing::warn!(%error, "the restartable jobs are over");
        }
        orders.clear();
        book.borrow_mut().close_restartable();
    }
}

async fn serve(
    first: ToInit,
    link: &Link,
    orders: &mut Orders,
    freezer: &Freezer,
    book: &RefCell<Book>,
) -> Result<()> {
    let (container, between_cuts) = (freezer.container.clone(), freezer.parked.lock().await);
    let stream =
        spawn_blocking(move || container.start_deputy()).await.context("start a job")??;
    drop(between_cuts);
    let (reader, mut writer) = UnixStream::from_std(stream).context("start a job")?.into_split();
    let speak = async {
        let mut next = Some(first);
        while let Some(order) = next {
            frame::send(&mut writer, &order).await?;
            next = orders.next().await;
        }
        Ok(())
    };
    let ended = tokio::select! {
        ended = speak => ended,
        ended = link.listen(BufReader::new(reader), book) => ended,
    };
    ended.context("talk to the deputy")
}

//! Connections to one daemon, or to several of a fleet.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll},
};

use hyper::{Request, Response};
use tonic::{
    body::Body,
    transport::{Channel, Error},
};
use tower::{Service, ServiceExt};

use crate::REASON_KEY;

/// Calls go to one of them until one fails there, and then to the next.
#[derive(Clone)]
pub struct Roster {
    channels: Arc<[Channel]>,
    present: Arc<AtomicUsize>,
}

impl Roster {
    pub fn new(first: Channel, others: impl IntoIterator<Item = Channel>) -> Self {
        Self { channels: [first].into_iter().chain(others).collect(), present: Arc::default() }
    }
}

impl Service<Request<Body>> for Roster {
    type Response = Response<Body>;
    type Error = Error;
    type Future = Pin<Box<dyn Future<Output = Result<Response<Body>, Error>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let Self { channels, present } = self.clone();
        Box::pin(async move {
            let place = present.load(Relaxed);
            let answer = channels[place].clone().oneshot(request).await;
            let is_unwell = |it: &Response<Body>| {
                it.headers()
                    .get(REASON_KEY)
                    .is_some_and(|it| it == "UNAVAILABLE" || it == "DRAINED")
            };
            if answer.as_ref().map_or(true, is_unwell) {
                let _ =
                    present.compare_exchange(place, (place + 1) % channels.len(), Relaxed, Relaxed);
            }
            answer
        })
    }
}

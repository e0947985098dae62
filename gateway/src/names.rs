//! Which names led the sandbox to each address, so that a rule about a name can judge a connection.

use std::{collections::VecDeque, net::Ipv4Addr};

const MAX_PAIRS: usize = 8192;

#[derive(Default)]
pub struct Names {
    /// Oldest first.
    pairs: VecDeque<(Ipv4Addr, String)>,
}

impl Names {
    pub fn learn(&mut self, address: Ipv4Addr, name: &str) {
        self.pairs.retain(|pair| (pair.0, &*pair.1) != (address, name));
        if self.pairs.len() == MAX_PAIRS {
            self.pairs.pop_front();
        }
        self.pairs.push_back((address, name.into()));
    }

    pub fn of(&self, address: Ipv4Addr) -> Vec<String> {
        self.pairs.iter().filter(|pair| pair.0 == address).map(|pair| pair.1.clone()).collect()
    }
}

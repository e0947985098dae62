//! Which hosts can run a sandbox, and in which order they try.

use std::{collections::BTreeSet, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{Digest, HostId, Name, RuntimeKind, SandboxId, Spec};

/// What a process image may depend on, of the host that saved it. Versions are major and minor.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Traits {
    pub vendor: String,
    pub features: BTreeSet<String>,
    pub kernel: [u32; 2],
    pub criu: [u32; 2],
    /// Of its snapshots' format.
    pub firecracker: Option<[u32; 2]>,
    pub filesystem: String,
}

#[derive(Clone, Debug)]
pub struct Host {
    pub id: HostId,
    pub name: Name,
    /// Where other hosts call it. Empty if they cannot.
    pub url: String,
    /// What they call it with.
    pub secret: String,
    pub traits: Traits,
    pub is_drained: bool,
    /// On the catalog's clock. It is negative once the lease has lapsed.
    pub lease_left_ms: i64,
    pub renewed_ms_ago: i64,
    /// How long it has renewed its lease on time.
    pub steady_ms: i64,
}

impl Traits {
    /// Why this host cannot run a sandbox. `saved_on` is given if there are processes to bring back.
    pub fn objection(&self, runtime: RuntimeKind, saved_on: Option<&Self>) -> Option<String> {
        let is_microvm = runtime == RuntimeKind::Microvm;
        if is_microvm && self.firecracker.is_none() {
            return Some("it has no Firecracker".into());
        }
        let old = saved_on?;
        let lacking = Vec::from_iter(old.features.difference(&self.features).cloned());
        let older = |what: &str, [a, b]: [u32; 2], [c, d]: [u32; 2]| {
            ([a, b] < [c, d])
                .then(|| format!("it has {what} {a}.{b}, and they were saved by {c}.{d}"))
        };
        if self.vendor != old.vendor {
            Some(format!("its processor is an {}, and they ran on an {}", self.vendor, old.vendor))
        } else if !lacking.is_empty() {
            Some(format!("its processor lacks {}", lacking.join(", ")))
        } else if is_microvm {
            let (ours, theirs) = self.firecracker.zip(old.firecracker)?;
            (ours[0] != theirs[0] || ours < theirs)
                .then(|| "its Firecracker cannot load their snapshot".into())
        } else if self.filesystem != old.filesystem {
            Some(format!("it has {}, and they ran on {}", self.filesystem, old.filesystem))
        } else {
            older("Linux", self.kernel, old.kernel).or(older("CRIU", self.criu, old.criu))
        }
        .map(|why| format!("the processes do not fit: {why}"))
    }
}

impl Host {
    pub fn is_live(&self) -> bool {
        self.lease_left_ms > 0
    }

    /// Whether it is its turn to try for a sandbox of a host whose lease has lapsed. It first waits out a
    /// lease of its own: after an outage of the catalog every lease has lapsed, and most hosts are well.
    pub fn is_due(&self, owner: &Self, place: usize, lease: Duration) -> bool {
        let lease_ms = lease.as_millis() as i64;
        (-owner.lease_left_ms).min(self.steady_ms - lease_ms) > place as i64 * lease_ms
    }
}

/// The hosts that could take a sandbox, best first. Every host comes to the same order, and sandboxes
/// spread evenly. Only its standby is trusted to have the same files in its mounts.
pub fn heirs<'a>(
    sandbox: SandboxId,
    spec: &Spec,
    saved_on: Option<&Traits>,
    hosts: impl IntoIterator<Item = &'a Host>,
) -> Vec<&'a Host> {
    let is_standby = |it: &Host| spec.standby_host.as_ref() == Some(&it.name);
    let fits = |it: &&Host| {
        (spec.shares.is_empty() || is_standby(it))
            && it.is_live()
            && !it.is_drained
            && it.traits.objection(spec.runtime, saved_on).is_none()
    };
    let mut heirs = Vec::from_iter(hosts.into_iter().filter(fits));
    heirs.sort_by_cached_key(|it| {
        let lot = Digest::of(format!("{sandbox}{}", it.id).as_bytes());
        (!is_standby(it), lot)
    });
    heirs
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::RuntimeKind::{Container, Microvm};

    fn host(number: u8) -> Host {
        let traits = Traits {
            vendor: "AuthenticAMD".into(),
            features: ["aes".into(), "avx2".into()].into(),
            kernel: [6, 12],
            criu: [4, 2],
            firecracker: Some([10, 1]),
            filesystem: "btrfs".into(),
        };
        Host {
            id: [number; 12].into(),
            name: format!("h{number}").parse().unwrap(),
            url: String::new(),
            secret: String::new(),
            traits,
            is_drained: false,
            lease_left_ms: 1,
            renewed_ms_ago: 0,
            steady_ms: 0,
        }
    }

    #[test]
    fn a_host_fits_if_it_has_all_that_the_processes_had() {
        type Case = (fn(&mut Traits), [&'static str; 2]);
        let cases: [Case; 10] = [
            (
                |it| (it.kernel, it.criu, it.firecracker) = ([7, 0], [4, 10], Some([10, 2])),
                ["", ""],
            ),
            (|it| _ = it.features.insert("sha".into()), ["", ""]),
            (|it| _ = it.features.remove("avx2"), ["lacks avx2"; 2]),
            (|it| it.vendor = "GenuineIntel".into(), ["an AuthenticAMD"; 2]),
            (|it| it.kernel = [6, 9], ["Linux 6.9", ""]),
            (|it| it.criu = [4, 1], ["CRIU 4.1", ""]),
            (|it| it.filesystem = "ZFS".into(), ["it has ZFS", ""]),
            (|it| it.firecracker = Some([10, 0]), ["", "cannot load"]),
            (|it| it.firecracker = Some([11, 1]), ["", "cannot load"]),
            (|it| it.firecracker = None, ["", "no Firecracker"]),
        ];
        for (change, expected) in cases {
            let (old, mut new) = (host(0).traits, host(0).traits);
            change(&mut new);
            for (runtime, expected) in [Container, Microvm].into_iter().zip(expected) {
                let why = new.objection(runtime, Some(&old)).unwrap_or_default();
                assert!(why.contains(expected) && why.is_empty() == expected.is_empty(), "{why}");
            }
            assert_eq!(new.objection(Container, None), None);
        }
    }

    #[test]
    fn the_standby_comes_first_and_the_rest_share_evenly() {
        let mut hosts = [0, 1, 2, 3, 4, 5].map(host);
        (hosts[3].lease_left_ms, hosts[4].is_drained, hosts[5].traits.kernel) = (0, true, [5, 0]);
        let named = Spec { standby_host: Some(hosts[1].name.clone()), ..Spec::default() };
        let (mut firsts, old) = ([0; 3], host(0).traits);
        for sandbox in (0..=255).map(|byte| SandboxId::from([byte; 12])) {
            let order = heirs(sandbox, &Spec::default(), Some(&old), &hosts);
            assert_eq!(order.len(), 3);
            firsts[hosts.iter().position(|it| it.id == order[0].id).unwrap()] += 1;
            assert_eq!(heirs(sandbox, &named, Some(&old), &hosts)[0].id, hosts[1].id);
        }
        assert!(firsts.iter().all(|&count| count > 60), "{firsts:?}");

        let shares = vec![crate::Share { host: "/a".into(), path: "/a".into(), read_only: true }];
        let count = |spec| {
            heirs([0; 12].into(), &Spec { shares: shares.clone(), ..spec }, None, &hosts).len()
        };
        assert_eq!([count(Spec::default()), count(named)], [0, 1]);
    }

    #[test]
    fn a_host_waits_for_those_before_it_and_for_others_to_come_back() {
        for (lease_left_ms, steady_ms, place, expected) in [
            (1, 9000, 0, false),
            (-1, 9000, 0, true),
            (-999, 9000, 1, false),
            (-1001, 9000, 1, true),
            (-9000, 999, 0, false),
            (-9000, 1001, 0, true),
            (-9000, 1001, 1, false),
        ] {
            let (owner, heir) = (Host { lease_left_ms, ..host(0) }, Host { steady_ms, ..host(1) });
            assert_eq!(heir.is_due(&owner, place, Duration::from_secs(1)), expected);
        }
    }
}
